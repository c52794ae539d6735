"""A batched simulator's processes as one Gymnasium vector env."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector.utils import batch_space, create_empty_array

from simd_client.batched.rows import BatchRows
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.journal import Entry
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.session import Session, delivers
from simd_client.core.vector_view import VectorView
from simd_client.making.recipe import Recipe


class BatchedVectorEnv(VectorView):
    """It has RemoteVectorEnv's methods. Its results are the simulator's own, and so is its autoreset mode."""

    def __init__(self, session: Session, description: Description, autoreset_mode: AutoresetMode | None = None) -> None:
        self._rows = BatchRows(session, description)
        self._begin_view(session, description, self._rows.count, self._rows.mode)
        if autoreset_mode not in (None, self.autoreset_mode):
            session.close()
            raise ValueError(
                f"{session.recipe.env} is batched, and resets its envs itself: its autoreset mode is "
                f"{_spelled(self.autoreset_mode)}, and it lacks {_spelled(autoreset_mode)}. Leave autoreset_mode out."
            )
        self.single_observation_space = description.observation_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    @property
    def instance_ids(self) -> list[str | None]:
        """For each env, its process's."""
        return self._rows.for_each_env([[env.instance_id] for env in self._simd_session.envs])

    @delivers
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        session = self._simd_session
        call = session.run(self._resets(seed, options, session.rows))
        found = self._rows.results(call, session.rows)
        self._rows.raise_first_error(call, found and (found[0], found[4]))
        return found[0], found[4]

    def _resets(self, seed: Any, options: Any, processes: Sequence[int]) -> Any:
        blocks = self._rows.resets(seed, options, processes)
        self._first_ready.discard(block.rows[0] for block in blocks)
        return blocks

    @delivers
    def step(self, actions: Any) -> Any:
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way, or reset()", "send")
        session = self._simd_session
        return self._results(session.run(self._rows.steps(actions, session.rows)), session.rows)

    def _results(self, call: Call, processes: Sequence[int]) -> Any:
        found = self._rows.results(call, processes)
        if call.errors:
            self._rows.raise_first_error(call, found)
        return found

    def _processes(self, ids: Any, what: str) -> Sequence[int]:
        return self._simd_session.rows if ids is None else self._rows.processes_of(ids, what)

    @delivers
    def async_reset(self, seed: Any = None, options: Any = None, ids: Any = None) -> None:
        if blocks := self._resets(seed, options, self._processes(ids, "async_reset")):
            self._first_ready.send(blocks)

    @delivers
    def send(self, actions: Any, ids: Any = None) -> None:
        processes = self._processes(ids, "send")
        if any(process in self._first_ready.awaited for process in processes):
            raise AlreadyPendingCallError("some of those envs have results that recv() has not returned", "send")
        if processes:
            self._first_ready.send(self._rows.steps(actions, processes))

    @delivers
    def recv(self, count: int | None = None, timeout: float | None = None, batched: bool = True) -> Any:
        """The first processes to be ready. `count` is of envs, and must come to whole processes."""
        sizes = [self._rows.sizes[process] for process in self._first_ready.awaited]
        count = sum(sizes) if count is None else count
        if not 0 < count <= sum(sizes):
            raise NoAsyncCallError(f"recv({count}) with {sum(sizes)} envs under way", "send")
        name = self._simd_session.recipe.env
        if not batched:
            raise ValueError(f"{name} is batched, so its envs have no results of their own for recv(batched=False)")
        if count < sum(sizes) and (count % sizes[0] or len(set(sizes)) > 1):
            raise ValueError(
                f"{name} is batched, so a process's envs are ready together, and recv({count}) cannot be made of "
                f"whichever come first among processes of {sizes} envs. envs_per_process makes smaller batches."
            )
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        processes, call = self._first_ready.take(len(sizes) if count == sum(sizes) else count // sizes[0], deadline)
        nothing: Any = (np.zeros(0), np.zeros(0, bool), np.zeros(0, bool), {})
        found = self._results(call, processes) or (create_empty_array(self.single_observation_space, 0), *nothing)
        return (*found, self._rows.envs_of(processes))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A result for each env. It is its process's, unless the simulator has a `call` of its own."""
        return tuple(self._rows.call(name, args, kwargs))

    def set_attr(self, name: str, values: Any) -> None:
        self._rows.write(name, self._one_for_each_env(values), self._simd_session.rows)

    def __reduce__(self) -> Any:
        """The recipe, never the connection: a copy gets instances of its own at its first reset."""
        session = self._simd_session
        return _copy, (session.recipe, self._description, [env.journal.lasting() for env in session.envs])


def _copy(recipe: Recipe, description: Description, journals: list[list[Entry]]) -> BatchedVectorEnv:
    return BatchedVectorEnv(Session(recipe, len(journals), journals), description)


def _spelled(mode: Any) -> str:
    return f'"{mode.name.lower()}"'
