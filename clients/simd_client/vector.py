"""Many remote envs as one Gymnasium vector env, in lockstep or first-ready."""

from __future__ import annotations

import math
import numbers
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Dict, Tuple

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import utils
from gymnasium.vector.utils import batch_space, iterate

from simd_client.batched import starting
from simd_client.batched.vector import BatchedVectorEnv
from simd_client.core import attributes, old_gymnasium, results
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.journal import Entry
from simd_client.core.old_gymnasium import OWN_MODE
from simd_client.core.old_gymnasium import AutoresetMode as AutoresetMode
from simd_client.core.session import Session, delivers
from simd_client.core.vector_view import VectorView
from simd_client.errors import SimdError
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, action_blocks

Results = Tuple[Any, Any, Any, Any, Dict[str, Any]]

_STEP_OPS = {
    AutoresetMode.NEXT_STEP: ops.STEP_OR_RESET,
    AutoresetMode.SAME_STEP: ops.STEP_AND_RESET,
    AutoresetMode.DISABLED: ops.STEP,
}


def make_vec(
    env: Any,
    num_envs: int | None = None,
    autoreset_mode: str | AutoresetMode | None = None,
    **keywords: Any,
) -> RemoteVectorEnv | BatchedVectorEnv:
    """Starts `num_envs` instances of `env`, all or none. Keywords are as for `make`.

    `env` and `kwargs` may be lists, with an entry for each env. `num_envs` is by default their length, or else 1.
    `autoreset_mode` is by default Gymnasium's, or a batched simulator's own.
    """
    mode = None if autoreset_mode is None else parse_mode(autoreset_mode)
    count = _count(env, keywords) if num_envs is None else num_envs
    session, description = starting.lease(Recipe.from_keywords(env, keywords, count), count, mode and mode.value)
    if session.recipe.batch:
        return BatchedVectorEnv(session, description, mode)
    return RemoteVectorEnv(session, description, mode or OWN_MODE)


def _count(env: Any, keywords: dict[str, Any]) -> int:
    return next((len(given) for given in (env, keywords.get("kwargs") or None) if isinstance(given, (list, tuple))), 1)


def start(env: Any, count: int | None, keywords: dict[str, Any]) -> tuple[Session, Description]:
    """An instance for each env, which a batched simulator refuses."""
    count = _count(env, keywords) if count is None else count
    session = Session(Recipe.from_keywords(env, keywords, count), count)
    return session, session.lease()


def parse_mode(mode: str | AutoresetMode) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise ValueError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, not {mode!r}")


def _observation_spaces(session: Session, description: Description) -> tuple[Any, Any]:
    """The batch's, and a single env's."""
    mode, single = session.recipe.observation_mode, description.observation_space
    if isinstance(mode, tuple):
        return mode
    if mode == "same":
        return batch_space(single, len(session.rows)), single
    if description.observation_spaces is None:  # Kept there for copies, which have no instances to ask.
        found = filter(None, map(session.description_of, session.rows))
        description.observation_spaces = [own.observation_space for own in found]
    return utils.batch_differing_spaces(description.observation_spaces), single


class RemoteVectorEnv(VectorView):
    _may_step_ended_envs = False

    def __init__(self, session: Session, description: Description, autoreset_mode: AutoresetMode) -> None:
        self._begin_view(session, description, len(session.rows), autoreset_mode)
        self.observation_mode = session.recipe.observation_mode
        self.observation_space, self.single_observation_space = _observation_spaces(session, description)
        session.instances.description = description
        self._op = _STEP_OPS[autoreset_mode]
        self._even_steps = old_gymnasium.EvenSteps(self.single_observation_space, session.rows)

    @property
    def instance_ids(self) -> list[str | None]:
        return [env.instance_id for env in self._simd_session.envs]

    @delivers
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_results(self._simd_session.run(self._resets(seed, options)))

    def _reset_results(self, call: Call) -> tuple[Any, dict[str, Any]]:
        batch = old_gymnasium.Results(self._simd_session, call.results)
        observations, infos = batch.observations(self.single_observation_space), batch.infos()
        call.raise_first_error(None if observations is None else (observations, infos))
        return observations, infos

    @delivers
    def step(self, actions: Any) -> Results:
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way, or reset()", "send")
        return self._results(self._simd_session.run(self._steps(self._simd_session.rows, actions)))

    @delivers
    def async_reset(self, seed: Any = None, options: Any = None, ids: Any = None) -> None:
        """Starts resets in the envs `ids`, by default in all. `recv` returns each first observation with reward 0.

        `seed` and `options` may be lists, with an entry for each of those envs.
        """
        if blocks := self._resets(seed, options, None if ids is None else self._rows(ids)):
            self._first_ready.send(blocks)

    @delivers
    def send(self, actions: Any, ids: Any = None) -> None:
        """Starts a step in each of the envs `ids`, by default in all."""
        rows = self._simd_session.rows if ids is None else self._rows(ids)
        busy = [row for row in rows if row in self._first_ready.awaited]
        if busy:
            raise AlreadyPendingCallError(f"envs {busy} have results that recv() has not returned", "send")
        if rows:
            self._first_ready.send(self._steps(rows, actions))

    @delivers
    def recv(
        self, count: int | None = None, timeout: float | None = None, batched: bool = True
    ) -> tuple[Any, Any, Any, Any, Any, Any]:
        """The results of the first `count` envs to be ready, by default of all that are under way, and their ids.

        After `timeout` seconds it returns those that are ready, which may be none. Without `batched`, each of the five
        is a list of the envs' own values. An env's error is raised by itself: the other results stay for the next call.
        """
        under_way = len(self._first_ready.awaited)
        count = under_way if count is None else count
        if not 0 < count <= under_way:
            raise NoAsyncCallError(f"recv({count}) with {under_way} envs under way", "send")
        rows, call = self._first_ready.take(count, math.inf if timeout is None else time.monotonic() + timeout)
        if batched:
            return (*self._results(call, rows), np.array(rows, int))
        found = results.Results(self._simd_session, call.results, rows).unbatched()
        call.raise_first_error(found)
        return (*found, np.array(rows, int))

    def _rows(self, ids: Any) -> tuple[int, ...]:
        indices: list[int] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not all(type(index) is int or isinstance(index, np.integer) for index in indices):
            raise TypeError(f"ids must be whole numbers, not {indices}; for a mask, pass np.flatnonzero(mask)")
        if len(set(indices)) != len(indices) or not all(0 <= index < self.num_envs for index in indices):
            raise ValueError(f"ids must be distinct, and from 0 to {self.num_envs - 1}: {indices}")
        return tuple(map(int, indices))

    def _resets(self, seed: Any, options: Any, ids: Sequence[int] | None = None) -> list[Block]:
        rows = self._simd_session.rows if ids is None else ids
        if seed is None or isinstance(seed, numbers.Integral):
            seed = [None if seed is None else int(seed) + row for row in rows]
        mask = None
        if ids is None and isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)
            mask = self._masked(options.pop("reset_mask"))
        each = options if isinstance(options, list) else [options] * len(rows)
        for name, given in (("seeds", seed), ("options", each)):
            if len(given) != len(rows):
                raise ValueError(f"{len(given)} {name} were given for {len(rows)} envs")
        by_row: list[Any] = [dict(zip(rows, seed)), dict(zip(rows, each))]
        blocks = self._simd_session.resets(mask or rows, *by_row)
        self._first_ready.discard(mask or rows)
        return blocks

    def _masked(self, mask: Any) -> list[int]:
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of bool, not {mask!r}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.num_envs},) and at least one True, not {mask}")
        if any(env.observed is None for env in self._simd_session.envs if not mask[env.index]):
            raise ResetNeeded("reset every env once before using reset_mask")
        return np.flatnonzero(mask).tolist()

    def _steps(self, rows: tuple[int, ...], actions: Any) -> list[Block]:
        must_be_reset = self._op == ops.STEP and not self._may_step_ended_envs
        if must_be_reset and (unreset := [row for row in rows if self._simd_session.envs[row].over]):
            raise _EpisodeOver(f"envs {unreset} have ended; reset them with options={{'reset_mask': ...}}")
        # For a Tuple space, an array's row is one member of every action.
        if type(actions) is not np.ndarray or not isinstance(self.action_space, results.ARRAY_SPACES):
            actions = list(iterate(self.action_space, actions))
        return action_blocks(self._op, rows, actions, self._simd_session.envs.permission)

    def _results(self, call: Call, rows: Sequence[int] | None = None) -> Results:
        if rows is None and not call.errors and (even := self._even_steps.read(call.results)):
            return even  # type: ignore[no-any-return]
        batch = old_gymnasium.Results(self._simd_session, call.results, rows)
        found = (
            batch.observations(self.single_observation_space),
            batch.scalars(results.REWARD, np.float64),
            batch.scalars(results.TERMINATED, bool),
            batch.scalars(results.TRUNCATED, bool),
            batch.infos(),
        )
        call.raise_first_error(None if found[0] is None else found)
        return found

    def render(self) -> tuple[Any, ...]:
        return tuple(attributes.render(self._simd_session, self._simd_session.rows))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling `name`, or the attribute itself if it is not callable."""
        return tuple(attributes.call(self._simd_session, self._simd_session.rows, name, args, kwargs))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets `name` in every env: to one value each if `values` is a list or tuple, else all to it."""
        attributes.write(self._simd_session, self._simd_session.rows, name, self._one_for_each_env(values))

    def _simd_saved_view(self) -> dict[str, Any]:
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way before saving", "send")
        return {"kind": "vector", "autoreset_mode": self.autoreset_mode.value}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteVectorEnv:
        envs = cls.__new__(cls)  # A subclass's own constructor would start instances.
        RemoteVectorEnv.__init__(envs, session, description, parse_mode(view["autoreset_mode"]))
        return envs

    def _simd_kind(self) -> Any:
        """The nearest class that pickle can find by its name."""
        kinds = type(self).__mro__
        return next(kind for kind in kinds if getattr(sys.modules[kind.__module__], kind.__name__, None) is kind)

    def __reduce__(self) -> Any:
        """The recipe, never the connection: a copy gets instances of its own at its first reset."""
        session = self._simd_session
        journals = [list(map(tuple, env.journal.lasting())) for env in session.envs]
        return _copy, (
            session.recipe,
            self.num_envs,
            self._description,
            self.autoreset_mode,
            journals,
            self._simd_kind(),
        )


def _copy(
    recipe: Recipe,
    count: int,
    description: Description,
    mode: AutoresetMode,
    journals: list[Any] | None = None,
    kind: type[RemoteVectorEnv] = RemoteVectorEnv,
) -> RemoteVectorEnv:
    entries = [[Entry(*entry) for entry in journal] for journal in journals or [[]] * count]
    return kind._simd_from_view(Session(recipe, count, entries), description, {"autoreset_mode": mode})


class _EpisodeOver(SimdError, ResetNeeded, AssertionError):
    """An AssertionError too, because that is what SyncVectorEnv raises."""
