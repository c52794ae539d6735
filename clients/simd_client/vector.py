"""Many remote envs as one Gymnasium vector env, in lockstep or first-ready."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

try:
    from gymnasium.vector import AutoresetMode, VectorEnv
except ImportError:
    raise ImportError("simd's vector env needs Gymnasium 1.1 or later; make() works from 0.29 on") from None
from gymnasium.vector.utils import batch_space

from simd_client.core import attributes
from simd_client.core.batching import Batcher, Infos, action_rows, check_count, split_actions, table_of
from simd_client.core.description import Description
from simd_client.core.lockstep import Steps
from simd_client.core.outcomes import outcomes_of, raise_first_error, tickets_of
from simd_client.core.session import Session
from simd_client.core.slots import Slot, Ticket
from simd_client.errors import SimdError
from simd_client.recipe import Recipe
from simd_client.wire.link import Table
from simd_client.wire.simd_pb2 import RESET, STEP, STEP_AND_RESET

Results = tuple[Any, Any, Any, Any, dict[str, Any]]


def make_vec(
    env: str,
    num_envs: int = 1,
    autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    **keywords: Any,
) -> RemoteVectorEnv:
    """Starts `num_envs` instances of `env`, all or none. Keywords are as for `make`."""
    mode = _parse_mode(autoreset_mode)
    session = Session(Recipe.from_keywords(env, keywords), num_envs)
    return RemoteVectorEnv(session, session.lease(), mode)


def _parse_mode(mode: str | AutoresetMode) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise ValueError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, not {mode!r}")


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    def __init__(self, session: Session, description: Description, autoreset_mode: AutoresetMode) -> None:
        self.num_envs = len(session.slots)
        self.autoreset_mode = autoreset_mode
        self.metadata = {**description.metadata, "autoreset_mode": autoreset_mode}
        self.render_mode = description.render_mode
        self.single_observation_space = description.observation_space
        self.single_action_space = description.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._session, self._description = session, description
        self._batcher = Batcher(self.single_observation_space)
        self._step_op = STEP_AND_RESET if autoreset_mode == AutoresetMode.SAME_STEP else STEP
        self._episode_over = [False] * self.num_envs
        self._awaited: dict[int, Ticket] = {}

    @property
    def instance_ids(self) -> list[str | None]:
        return [slot.instance_id for slot in self._session.slots]

    @property
    def simd_transport(self) -> str | None:
        """Either "local" or "grpc"; None before first use."""
        return self._session.holdings.transport

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with self._session.lock:
            tickets = self._reset_tickets(seed, options)
            self._session.run(tickets)
            outcomes, infos = outcomes_of(self._session, tickets), Infos(self.num_envs)
            for ticket, outcome in zip(tickets, outcomes):
                self._episode_over[ticket.slot.index] = outcome.error is not None
                infos.add(outcome.info, ticket.slot.index)
            observations = self._observations(self._session.slots)
            raise_first_error(tickets, outcomes, None if observations is None else (observations, infos.batch))
            return observations, infos.batch

    def step(self, actions: Any) -> Results:
        with self._session.lock:
            if self._awaited:
                raise AlreadyPendingCallError("recv() the results that are on their way, or reset()", "send")
            encoded = None if any(self._episode_over) else action_rows(self.action_space, actions)
            if encoded is None:
                tickets = self._step_tickets(self._session.slots, actions)
                self._session.run(tickets)
                return self._results(tickets)
            done = Steps(self._session, self._step_op, encoded[0], check_count(encoded[1], self.num_envs)).finish()
            if not isinstance(done, Table):
                return self._results(done)
            results: Any = self._batcher.columns(done)
            return tuple(results) if results else self._join(tickets_of(self._session, done))

    def async_reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Starts resets. `recv` returns each first observation with reward 0."""
        with self._session.lock:
            self._start(self._reset_tickets(seed, options))

    def send(self, actions: Any, ids: Any = None) -> None:
        """Starts a step in each of the envs `ids`, by default in all."""
        indices = list(range(self.num_envs)) if ids is None else self._indices(ids)
        with self._session.lock:
            busy = [index for index in indices if index in self._awaited]
            if busy:
                raise AlreadyPendingCallError(f"envs {busy} have results that recv() has not returned", "send")
            if indices:
                self._start(self._step_tickets([self._session.slots[index] for index in indices], actions))

    def recv(self, count: int | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any], Any]:
        """The results of the first `count` envs to be ready, by default of all that are under way, and their ids.

        An env's error is raised by itself: the other results stay for the next call.
        """
        session = self._session
        with session.lock:
            count = len(self._awaited) if count is None else count
            if not 0 < count <= len(self._awaited) or session.finished is None:
                raise NoAsyncCallError(f"recv({count}) with {len(self._awaited)} envs under way", "send")
            session.recover()
            while True:
                ready = session.finished = [t for t in session.finished if self._awaited.get(t.slot.index) is t]
                failed = [ticket for ticket in ready if ticket.error and not session.will_truncate(ticket)]
                if failed or len(ready) >= count:
                    break
                session.pump()
            tickets = failed[:1] or ready[:count]
            for ticket in tickets:
                del self._awaited[ticket.slot.index]
            if not self._awaited:
                session.finished = None
            return (*self._results(tickets), np.array([ticket.slot.index for ticket in tickets]))

    def _indices(self, ids: Any) -> list[int]:
        indices: list[int] = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not all(type(index) is int or isinstance(index, np.integer) for index in indices):
            raise TypeError(f"ids must be whole numbers, not {indices}; for a mask, pass np.flatnonzero(mask)")
        if len(set(indices)) != len(indices) or not all(0 <= index < self.num_envs for index in indices):
            raise ValueError(f"ids must be distinct, and from 0 to {self.num_envs - 1}: {indices}")
        return indices

    def _start(self, tickets: list[Ticket]) -> None:
        if self._session.finished is None:
            self._session.finished = []
        self._awaited.update((ticket.slot.index, ticket) for ticket in tickets)
        self._session.submit(tickets)

    def _reset_tickets(self, seed: Any, options: dict[str, Any] | None) -> list[Ticket]:
        if seed is None or isinstance(seed, numbers.Integral):
            seed = [None if seed is None else int(seed) + index for index in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise ValueError(f"{len(seed)} seeds were given for {self.num_envs} envs")
        slots = self._session.slots
        if options is not None and "reset_mask" in options:
            options = dict(options)
            slots = self._masked(options.pop("reset_mask"))
        for slot in slots:
            self._awaited.pop(slot.index, None)
        if not self._awaited:
            self._session.finished = None
        return [Ticket(slot, RESET, argument={"seed": seed[slot.index], "options": options}) for slot in slots]

    def _masked(self, mask: Any) -> list[Slot]:
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of bool, not {mask!r}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.num_envs},) and at least one True, not {mask}")
        if any(slot.observed is None for slot in self._session.slots if not mask[slot.index]):
            raise ResetNeeded("reset every env once before using reset_mask")
        return [slot for slot in self._session.slots if mask[slot.index]]

    def _step_tickets(self, slots: Sequence[Slot], actions: Any) -> list[Ticket]:
        over, op = self._episode_over, self._step_op
        if self.autoreset_mode == AutoresetMode.DISABLED:
            unreset = [slot.index for slot in slots if over[slot.index]]
            if unreset:
                raise _EpisodeOver(f"envs {unreset} have ended; reset them with options={{'reset_mask': ...}}")
        encoded = action_rows(self.action_space, actions)
        if encoded:
            payloads = [(encoded[0], row) for row in check_count(encoded[1], len(slots))]
        else:
            payloads = split_actions(self.action_space, actions, len(slots))
        return [
            Ticket(slot, RESET) if over[slot.index] else Ticket(slot, op, layout, data)
            for slot, (layout, data) in zip(slots, payloads)
        ]

    def _results(self, tickets: list[Ticket]) -> Results:
        table = table_of(tickets)
        results = table and self._batcher.columns(table)
        if not results:
            return self._join(tickets)
        for ticket, over in zip(tickets, (results[2] | results[3]).tolist()):
            self._episode_over[ticket.slot.index] = over
        return tuple(results)

    def _join(self, tickets: list[Ticket]) -> Results:
        outcomes, rows = outcomes_of(self._session, tickets), len(tickets)
        rewards, terminated, truncated = np.zeros(rows), np.zeros(rows, bool), np.zeros(rows, bool)
        infos = Infos(rows)
        for row, (ticket, outcome) in enumerate(zip(tickets, outcomes)):
            rewards[row], terminated[row], truncated[row] = (
                outcome.reward,
                outcome.terminated,
                outcome.truncated,
            )
            if outcome.final:
                infos.add({"final_obs": outcome.final[0], "final_info": outcome.final[1]}, row)
            infos.add(outcome.info, row)
            ended = bool(terminated[row] or truncated[row]) and not outcome.final
            self._episode_over[ticket.slot.index] = ended or (ticket.op == RESET and ticket.error is not None)
        observations = self._observations([ticket.slot for ticket in tickets])
        results = (observations, rewards, terminated, truncated, infos.batch)
        raise_first_error(tickets, outcomes, None if observations is None else results)
        return results

    def _observations(self, slots: Sequence[Slot]) -> Any:
        if any(slot.observed is None for slot in slots):
            return None
        return self._batcher.stack(slots)

    def render(self) -> tuple[Any, ...]:
        return tuple(attributes.render(self._session, self._session.slots))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling `name`, or the attribute itself if it is not callable."""
        return tuple(attributes.call(self._session, self._session.slots, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets `name` in every env: to one value each if `values` is a list or tuple, else all to it."""
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{len(values)} values were given for {self.num_envs} envs")
        attributes.write(self._session, self._session.slots, name, values)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self._session.close()

    def __enter__(self) -> RemoteVectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        """The recipe, never the connection: a copy gets instances of its own at its first reset."""
        return _copy, (self._session.recipe, self.num_envs, self._description, self.autoreset_mode)


def _copy(recipe: Recipe, count: int, description: Description, mode: AutoresetMode) -> RemoteVectorEnv:
    return RemoteVectorEnv(Session(recipe, count), description, mode)


class _EpisodeOver(SimdError, ResetNeeded, AssertionError):
    """An AssertionError too, because that is what SyncVectorEnv raises."""
