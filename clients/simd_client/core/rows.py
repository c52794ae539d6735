"""A vector env's envs as a session's rows: the calls that go to them, and the results that come back.

Gymnasium's view and SB3's are written against this class. Here each row is one env; `batched.rows` has a batch in each.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import NoAsyncCallError, ResetNeeded
from gymnasium.vector.utils import batch_space, iterate

from simd_client.core import attributes
from simd_client.core.calls import Call
from simd_client.core.even_steps import EvenSteps
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.results import ARRAY_SPACES, INFO, OBSERVATION, REWARD, TERMINATED, TRUNCATED, Results
from simd_client.core.session import Session
from simd_client.errors import SimdError
from simd_client.wire import ops
from simd_client.wire.columns import Block, action_blocks

_STEP_OPS = {"NextStep": ops.STEP_OR_RESET, "SameStep": ops.STEP_AND_RESET, "Disabled": ops.STEP}


class Listed(NamedTuple):
    """A step in which each env whose episode ended was also reset, with an info for each env as SB3 has them."""

    observations: Any
    rewards: Any
    terminated: Sequence[Any]
    truncated: Sequence[Any]
    infos: list[Any]
    stepped: Any
    """1 for each env that took a step, and 0 for one that was only reset."""
    last_observations: dict[int, Any]
    first_infos: dict[int, Any]


class Rows:
    size = 1
    """The envs in each row but the last, which may have fewer."""
    is_batched = False

    def __init__(self, session: Session, count: int, mode: AutoresetMode, spaces: tuple[Any, Any]) -> None:
        """`spaces` are one env's, of observations and of actions."""
        self.session, self.count, self.mode, self.op = session, count, mode, _STEP_OPS[mode.value]
        self.observation_space, self.action_space = spaces
        self._even_steps = EvenSteps(self.observation_space, session.rows)
        self._takes_arrays = isinstance(self.action_space, ARRAY_SPACES)

    @functools.cached_property
    def batched_action_space(self) -> Any:
        return batch_space(self.action_space, self.count)

    @property
    def instance_ids(self) -> list[str | None]:
        return [self.session.envs[index // self.size].instance_id for index in range(self.count)]

    def envs_in(self, rows: Sequence[int]) -> Any:
        return np.array(rows, int)

    def rows_of(self, ids: Any) -> tuple[int, ...]:
        indices: list[int] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not all(type(index) is int or isinstance(index, np.integer) for index in indices):
            raise TypeError(f"ids must be whole numbers, not {indices}; for a mask, pass np.flatnonzero(mask)")
        if len(set(indices)) != len(indices) or not all(0 <= index < self.count for index in indices):
            raise ValueError(f"ids must be distinct, and from 0 to {self.count - 1}: {indices}")
        return tuple(map(int, indices))

    def rows_to_take(self, count: int | None, awaited: Collection[int]) -> int:
        """How many of those rows, whichever come first, hold `count` envs, or by default all."""
        if not 0 < (count := len(awaited) if count is None else count) <= len(awaited):
            raise NoAsyncCallError(f"recv({count}) asks for none, or for more envs than are under way", "send")
        return count

    def steps(self, actions: Any, rows: tuple[int, ...]) -> list[Block]:
        # For a Tuple space, an array's row is one member of every action.
        if type(actions) is not np.ndarray or not self._takes_arrays:
            actions = list(iterate(self.batched_action_space, actions))
        return action_blocks(self.op, rows, actions, self.session.envs.permission)

    def listed_steps(self, actions: Any) -> list[Block]:
        """For SB3, whose actions are indexed by env whatever their space."""
        return action_blocks(self.op, self.session.rows, actions, self.session.permission)

    def resets(self, seed: Any, options: Any, rows: Sequence[int]) -> list[Block]:
        options, mask = self._take_mask(options)
        if seed is None or isinstance(seed, numbers.Integral):
            seed = [None if seed is None else int(seed) + row for row in rows]
        each = options if isinstance(options, list) else [options] * len(rows)
        for name, given in (("seeds", seed), ("options", each)):
            if len(given) != len(rows):
                raise ValueError(f"{len(given)} {name} were given for {len(rows)} envs")
        by_row: list[Any] = [dict(zip(rows, seed)), dict(zip(rows, each))]
        return self.session.resets([row for row in rows if mask is None or mask[row]], *by_row)

    def _take_mask(self, options: Any) -> tuple[Any, Any]:
        """The other options, and the mask or None."""
        if not (isinstance(options, Mapping) and "reset_mask" in options):
            return options, None
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of bool, not {mask!r}")
        if mask.shape != (self.count,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.count},) and at least one True, not {mask}")
        if not mask[self.envs_in([env.index for env in self.session.envs if env.observed is None])].all():
            raise ResetNeeded("reset every env once before using reset_mask")
        return {key: value for key, value in options.items() if key != "reset_mask"}, mask

    def reset_results(self, call: Call) -> Any:
        found = self.results(call)
        return found and (found[0], found[4])

    def results(self, call: Call, rows: Sequence[int] | None = None) -> Any:
        """A step's five results, in which a reset has reward 0. None if an env has never observed anything."""
        if rows is None and not call.errors and (even := self._even_steps.read(call.results)):
            return even
        batch = Results(self.session, call.results, rows)
        found = (
            batch.observations(self.observation_space),
            batch.scalars(REWARD, np.float64),
            batch.scalars(TERMINATED, bool),
            batch.scalars(TRUNCATED, bool),
            batch.infos(),
        )
        return None if found[0] is None else found

    def listed_reset(self, call: Call) -> tuple[Any, list[Any]]:
        batch = Results(self.session, call.results)
        return self._observations(batch), batch.each(batch.resets, INFO)

    def listed_results(self, call: Call) -> Listed | None:
        batch = Results(self.session, call.results)
        if (observations := self._observations(batch)) is None:
            return None
        steps, stepped, lasts, firsts = batch.steps + batch.finals, np.zeros(self.count, int), {}, {}
        for group in steps:
            stepped[group.at] = 1
        terminated, truncated = (batch.each(steps, member, False) for member in (TERMINATED, TRUNCATED))
        if ended := np.flatnonzero(np.logical_or(terminated, truncated)).tolist():
            finals, infos = batch.each(batch.finals, OBSERVATION), batch.each(batch.resets, INFO)
            # An env has none if it was lost, or its reset failed.
            firsts = {row: infos[row] for row in ended if infos[row] is not None}
            lasts = {row: finals[row] if row in firsts else self.session.envs[row].observation() for row in ended}
        infos = batch.each(batch.resets + steps, INFO)
        return Listed(observations, self._rewards(batch), terminated, truncated, infos, stepped, lasts, firsts)

    def _observations(self, batch: Results) -> Any:
        return batch.observations(self.observation_space)

    def _rewards(self, batch: Results) -> Any:
        return batch.scalars(REWARD, np.float64)

    def raise_first_error(self, call: Call, found: Any = None) -> None:
        try:
            call.raise_first_error(found)
        except SimdError as error:
            error.indices = self.envs_in(error.indices).tolist()
            raise

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], ids: Sequence[int]) -> list[Any]:
        return attributes.call(self.session, ids, name, args, kwargs)

    def read(self, name: str, ids: Sequence[int]) -> list[Any]:
        """Unlike `call`, it leaves a method uncalled."""
        return attributes.read(self.session, ids, name)

    def write(self, name: str, values: Sequence[Any], ids: Sequence[int]) -> None:
        attributes.write(self.session, ids, name, values)
