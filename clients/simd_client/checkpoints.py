"""An env's place in its episode as bytes, and back again in a new process."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

from simd_client.core import consent, trying
from simd_client.core.description import Description, space_text
from simd_client.core.env_state import Condition
from simd_client.core.restoring import not_carried
from simd_client.core.saving import Saved
from simd_client.core.session import Session
from simd_client.env import RemoteEnv
from simd_client.errors import ReplayFailed, SimdWarning
from simd_client.making.recipe import Recipe

_VIEWS = {
    "env": "env:RemoteEnv",
    "vector": "vector:RemoteVectorEnv",
    "async": "drop_in:AsyncVectorEnv",
    "sb3": "sb3:RemoteVecEnv",
    "subproc": "sb3:SubprocVecEnv",
}


def save(env: Any, *, check: bool = True) -> bytes:
    """Takes an env, a vector env or an SB3 env that was made with on_crash="replay". The bytes hold no token.

    With `check`, the first save past a first episode is tried in a spare process, and warns if it would not load.
    """
    session: Session | None = vars(env).get("_simd_session") if hasattr(env, "__dict__") else None
    if session is None:
        raise TypeError(
            f"save() takes one of simd's own envs, not a {type(env).__name__}. A wrapper in this process has state "
            "that simd cannot see: save `env.unwrapped`, and wrap what load() returns."
        )
    if session.recipe.batch:
        raise ReplayFailed(f"{session.recipe.env} is batched, and cannot be saved: a batch keeps no journal to replay")
    if session.is_in_a_call():
        raise ReplayFailed(
            "this env is in the middle of a call, so its envs may be a step apart. In a signal handler, set a flag, "
            "and save once step() has returned."
        )
    with session.lock:
        if not session.recipe.replays:
            raise ReplayFailed('this env keeps no journal of its episodes; make it with on_crash="replay"')
        session.recover()
        view = env._simd_saved_view()
        for state in session.envs:
            if state.loss or state.condition is Condition.NEEDS_RESET or not state.journal.is_whole:
                lost = "its episode was lost" if state.loss else "its episode outgrew the journal"
                cause = state.setback.why_reset or lost
                raise ReplayFailed(f"env {state.index} cannot be saved before its next reset: {cause}")
        view["spaces"] = _spaces(session.instances.description)
        if check and not session.has_tried_a_save:
            _try_one_env(session)
        return Saved.of(session.recipe, list(session.envs), view).to_bytes()


def save_episode(env: Any) -> bytes:
    """As `save`, with only the present episode and the state that was carried into it. No process is started."""
    return save(env, check=False)


def _try_one_env(session: Session) -> None:
    env = next((env for env in session.envs if env.journal.episodes > 1), None)
    if env is None:
        return
    session.has_tried_a_save = True
    outcome = trying.try_in_a_spare_process(session, env.index, list(env.journal.entries))
    name = f"env {env.index} of {session.recipe.env}"
    if outcome and outcome.failure:
        warnings.warn(f"{name} was saved, but would not load. {outcome.failure}", SimdWarning, stacklevel=3)
    elif outcome and outcome.left_out:
        warnings.warn(f"{name} was saved, and loads, but {not_carried(outcome.left_out)}", SimdWarning, stacklevel=3)


def load(
    data: bytes, *, allow_pickle: bool = False, environment: Mapping[str, str] | None = None, **keywords: Any
) -> Any:
    """An env of the kind that was saved, at the same place in the same episode.

    Keywords are as for `make`, and take the place of the saved ones. The address is not among those.
    Data that hold or name code, such as a callable or wrappers, need `allow_pickle=True`.
    The values of a table's variables are not saved: they come from `environment`, or else from this program.
    """
    saved = Saved.from_bytes(data)
    session = session_for(saved, keywords, allow_pickle, environment)
    description = session.lease()
    try:
        if saved.view.get("spaces", _spaces(description)) != _spaces(description):
            raise ReplayFailed(
                f"{saved.env} has changed: its spaces were {saved.view['spaces']}, and are {_spaces(description)}"
            )
        module, name = _VIEWS[saved.view["kind"]].split(":")
        kind: type[RemoteEnv] = getattr(importlib.import_module(f"simd_client.{module}"), name)
        env = kind._simd_from_view(session, description, saved.view)  # First, to hear what becomes of the spaces.
        _replay(session, saved)
        return env
    except BaseException:
        session.close()
        raise


def session_for(
    saved: Saved, keywords: dict[str, Any], allow_pickle: bool = False, environment: Mapping[str, str] | None = None
) -> Session:
    if allow_pickle is not True:
        consent.require_plain(saved)
    recipe = Recipe.from_keywords(saved.env, {**saved.keywords, "kwargs": None, **keywords})
    recipe.earlier_files = "keep"
    try:
        saved.complete(recipe, environment or {})
    except (LookupError, TypeError) as error:
        raise ReplayFailed(f"the saved data is damaged: {error!r} in its recipe") from None
    return Session(recipe.of(0) if len(saved.journals) == 1 else recipe, len(saved.journals))


def _replay(session: Session, saved: Saved) -> None:
    for env, (over, seed, reseeds) in zip(session.envs, saved.states):
        env.seed, env.reseeds = seed, reseeds
        if over:
            env.end_episode()
    journals = [saved.entries(row) for row in session.rows]
    trying.replay(session, journals, lambda row: f"env {row} of {saved.env} cannot be loaded.")
    for env in session.envs:
        if env.loss:
            error = ReplayFailed(env.loss.cause or env.loss.message)
            error.difference = env.setback.difference or None
            raise error
        if not session.recipe.replays:
            env.journal.keeps_episodes = False
            env.journal.forget_episode()


def _spaces(description: Description | None) -> str:
    return (
        f"{space_text(description.observation_space)} and {space_text(description.action_space)}" if description else ""
    )
