"""An env's place in its run as bytes, and back again in a new process."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from simd_client.core.call_log import CallLog
from simd_client.core.description import Description, space_text
from simd_client.core.env_state import Condition
from simd_client.core.restoring import not_carried
from simd_client.core.saving import Saved, damaged
from simd_client.core.session import Session
from simd_client.env import RemoteEnv
from simd_client.errors import ReplayFailed, SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block

_LONG_BYTES = 32 * 10**6
"""A history of more is left out of a save, once the carried state has been seen to do without it."""
_VIEWS = {
    "env": "env:RemoteEnv",
    "vector": "vector:RemoteVectorEnv",
    "async": "drop_in:AsyncVectorEnv",
    "sb3": "sb3:RemoteVecEnv",
    "subproc": "sb3:SubprocVecEnv",
}


def save(env: Any, *, check: bool | None = None) -> bytes:
    """Takes an env, a vector env or an SB3 env that was made with on_crash="replay". The bytes hold no token.

    The first save past a first episode is tried in a spare process, where the kernel can deny that process writes.
    `check=True` tries this one on any kernel, and `check=False` none. If the data would not load, it raises.
    """
    with _saving(env) as (session, view):
        if check or (check is None and not session.has_tried_a_save):
            _try_one_env(session, bool(check))
        envs, log = session.envs, session.envs.log
        is_doubtful = any(env.journal.routes()[:1] == [env.journal.history] and env.journal.states > 1 for env in envs)
        is_needless = session.has_proven_the_shortcut and not is_doubtful and log and log.stored_bytes > _LONG_BYTES
        saved = Saved.with_the_log(session.recipe, envs, view, with_history=not is_needless)
        saved.run["code"] = session.notices.code
        return saved.to_bytes()


def save_episode(env: Any) -> bytes:
    """As `save`, with only the present episode and the state that was carried into it. No process is started."""
    with _saving(env) as (session, view):
        routes = [(env.journal, env.journal.shortcut or env.journal.history) for env in session.envs]
        calls = [[entry for _, entry in journal.read(route)] if route else [] for journal, route in routes]
        return Saved.of(session.recipe, session.envs, view, calls).to_bytes()


@contextlib.contextmanager
def _saving(env: Any) -> Iterator[tuple[Session, dict[str, Any]]]:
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
            if state.condition is Condition.NEEDS_RESET:
                raise ReplayFailed(
                    f"env {state.index} cannot be saved before its next reset: {state.problem.why_reset}"
                )
            if state.loss:
                _refuse(session, f"env {state.index} cannot be saved before its next reset: its episode was lost.")
            elif not state.journal.routes():
                _refuse(session, f"env {state.index} cannot be saved: {state.journal.why_no_route}.")
        yield session, {**view, "spaces": _spaces(session.instances.description)}


def _refuse(session: Session, why: str, difference: str = "") -> None:
    """Unless the user would rather lose an episode."""
    if not session.recipe.truncates:
        error = ReplayFailed(why)
        error.difference = difference or None
        raise error
    warnings.warn(f"{why} That episode will be truncated.", SimdWarning, stacklevel=4)


def _try_one_env(session: Session, is_asked_for: bool) -> None:
    able = (env for env in session.envs if not env.loss and env.journal.routes())
    env = next((env for env in able if env.journal.states > 1 or is_asked_for), None)
    if env is None:
        return
    tried, name = session.try_in_a_spare_process(env.index, is_asked_for), f"env {env.index} of {session.recipe.env}"
    if tried and tried.loss:
        _refuse(session, f"{name} would not load. {tried.loss.cause.strip()}", tried.problem.difference)
    elif tried and tried.left_out:
        warnings.warn(f"{name} was saved, and loads, but {not_carried(tried.left_out)}", SimdWarning, stacklevel=3)
    session.has_tried_a_save = True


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
        with damaged():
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
        saved.require_no_code()
    recipe = Recipe.from_keywords(saved.env, {**saved.keywords, "kwargs": None, **keywords})
    recipe.earlier_files = "keep"
    with damaged():
        saved.complete(recipe, environment or {})
        session = Session(recipe.of(0) if len(saved.journals) == 1 else recipe, len(saved.journals))
    session.notices.code.update(saved.run.get("code", {}))
    return session


def _replay(session: Session, saved: Saved) -> None:
    envs, latest = session.envs, saved.run.get("latest") or [None] * len(saved.states)
    envs.noise.update(saved.run.get("noise", ()))
    for env, journal, (over, seed, reseeds) in zip(envs, saved.open_journals(envs.log or CallLog()), saved.states):
        env.journal, env.seed, env.reseeds = journal, seed, reseeds
        if observed := latest[env.index]:
            envs.latest[env.index] = Block(ops.STEPPED, (env.index,), *observed)
        if over:
            env.end_episode()
    with damaged():
        session.replay(lambda row: f"env {row} of {saved.env} cannot be loaded.")
    for env in envs:
        if env.loss and session.recipe.truncates and (env.observed or env.over):
            warnings.warn(f"{env.loss.cause} Its episode will be truncated.", SimdWarning, stacklevel=3)
        elif env.loss:
            error = ReplayFailed(env.loss.cause or env.loss.message)
            error.difference = env.problem.difference or None
            raise error
        if not session.recipe.replays:
            env.journal.log = env.journal.history = None


def _spaces(description: Description | None) -> str:
    return (
        f"{space_text(description.observation_space)} and {space_text(description.action_space)}" if description else ""
    )
