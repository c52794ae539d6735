"""Many remote envs as one Gymnasium vector env, in lockstep or first-ready."""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Dict, Tuple, TypeVar

from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import utils

from simd_client.batched.rows import BatchRows, lease
from simd_client.core import results
from simd_client.core.call_log import Entry
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import HAS_MODES, OWN_MODE, VectorEnv
from simd_client.core.old_gymnasium import AutoresetMode as AutoresetMode
from simd_client.core.rows import Rows
from simd_client.core.session import INTERRUPTED, Session, delivers
from simd_client.errors import SimdError
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, select

Results = Tuple[Any, Any, Any, Any, Dict[str, Any]]
_View = TypeVar("_View", bound="RemoteVectorEnv")


def make_vec(
    env: Any,
    num_envs: int | None = None,
    autoreset_mode: str | AutoresetMode | None = None,
    **keywords: Any,
) -> RemoteVectorEnv:
    """Starts `num_envs` instances of `env`, all or none. Keywords are as for `make`.

    `env` and `kwargs` may be lists, with an entry for each env. `num_envs` is by default their length, or else 1.
    `autoreset_mode` is by default Gymnasium's, or a batched simulator's own; if that declares none, this does.
    """
    mode = None if autoreset_mode is None else parse_mode(autoreset_mode)
    lengths = (len(given) for given in (env, keywords.get("kwargs") or None) if isinstance(given, (list, tuple)))
    count = next(lengths, 1) if num_envs is None else num_envs
    return RemoteVectorEnv(*lease(Recipe.from_keywords(env, keywords, count), count, mode), mode)


def parse_mode(mode: str | AutoresetMode) -> AutoresetMode:
    for known in AutoresetMode:
        if mode is known or str(mode).lower() in (known.name.lower(), known.value.lower()):
            return known
    raise ValueError(f"autoreset_mode must be one of {[known.value for known in AutoresetMode]}, not {mode!r}")


def _observation_spaces(session: Session, description: Description, count: int) -> tuple[Any, Any]:
    """The batch's, and a single env's."""
    mode, single = session.recipe.observation_mode, description.observation_space
    if isinstance(mode, tuple):
        return mode
    if mode == "same":
        return utils.batch_space(single, count), single
    if description.observation_spaces is None:  # Kept there for copies, which have no instances to ask.
        found = filter(None, map(session.description_of, session.rows))
        description.observation_spaces = [own.observation_space for own in found]
    return utils.batch_differing_spaces(description.observation_spaces), single


class RemoteVectorEnv(VectorEnv):
    """For a batched simulator the results are its own, and `ids` and counts must come to whole processes."""

    _may_step_ended_envs = False

    def __init__(self, session: Session, description: Description, autoreset_mode: AutoresetMode | None) -> None:
        self._simd_session, self._description, self._first_ready = session, description, FirstReady(session)
        self.num_envs = session.recipe.batch.total if session.recipe.batch else len(session.rows)
        self.observation_mode, self.render_mode = session.recipe.observation_mode, description.render_mode
        self.observation_space, self.single_observation_space = _observation_spaces(session, description, self.num_envs)
        mode, spaces = autoreset_mode or OWN_MODE, (self.single_observation_space, description.action_space)
        rows = BatchRows(session, description) if session.recipe.batch else Rows(session, self.num_envs, mode, spaces)
        self.action_space, self.single_action_space = rows.batched_action_space, rows.action_space
        self._rows, self.autoreset_mode = rows, rows.mode
        self.metadata = {**description.metadata, **({"autoreset_mode": rows.mode} if HAS_MODES else {})}
        session.instances.description = description

    @property
    def instance_ids(self) -> list[str | None]:
        """For each env. Those of a batch share one."""
        return self._rows.instance_ids

    @property
    def simd_transport(self) -> str | None:
        """Either "local" or "grpc"; None before first use."""
        return self._simd_session.instances.transport_name

    @delivers
    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._reset_results(self._simd_session.run(self._resets(seed, options)))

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
        if blocks := self._resets(seed, options, None if ids is None else self._rows.rows_of(ids)):
            self._first_ready.send(blocks)

    @delivers
    def send(self, actions: Any, ids: Any = None) -> None:
        """Starts a step in each of the envs `ids`, by default in all."""
        rows = self._simd_session.rows if ids is None else self._rows.rows_of(ids)
        if busy := [row for row in rows if row in self._first_ready.awaited]:
            envs = self._rows.envs_in(busy).tolist()
            raise AlreadyPendingCallError(f"envs {envs} have results that recv() has not returned", "send")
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
        if self._rows.is_batched and not batched:
            raise ValueError("a batched simulator's envs have no results of their own for recv(batched=False)")
        wanted = self._rows.rows_to_take(count, self._first_ready.awaited)
        rows, call = self._first_ready.take(wanted, math.inf if timeout is None else time.monotonic() + timeout)
        if batched:
            return (*self._results(call, rows), self._rows.envs_in(rows))
        found = results.Results(self._simd_session, call.results, rows).unbatched()
        call.raise_first_error(found)
        return (*found, self._rows.envs_in(rows))

    def _resets(self, seed: Any, options: Any, rows: Sequence[int] | None = None) -> list[Block]:
        blocks = self._rows.resets(seed, options, self._simd_session.rows if rows is None else rows)
        self._first_ready.discard(block.rows[0] for block in blocks)
        return blocks

    def _reset_results(self, call: Call) -> tuple[Any, dict[str, Any]]:
        found: tuple[Any, dict[str, Any]] = self._rows.reset_results(call)
        self._rows.raise_first_error(call, found)
        return found

    def _steps(self, rows: tuple[int, ...], actions: Any) -> list[Block]:
        must_be_reset = self._rows.op == ops.STEP and not self._may_step_ended_envs
        if must_be_reset and (unreset := [row for row in rows if self._simd_session.envs[row].over]):
            envs = self._rows.envs_in(unreset).tolist()
            raise _EpisodeOver(f"envs {envs} have ended; reset them with options={{'reset_mask': ...}}")
        return self._rows.steps(actions, rows)

    def _results(self, call: Call, rows: Sequence[int] | None = None) -> Results:
        found: Results = self._rows.results(call, rows)
        if call.errors:
            self._rows.raise_first_error(call, found)
        return found

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of calling `name`, or the attribute itself if it is not callable."""
        return tuple(self._rows.call(name, args, kwargs, range(self.num_envs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets `name` in every env: to one value each if `values` is a list or tuple, else all to it."""
        values = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{len(values)} values were given for {self.num_envs} envs")
        self._rows.write(name, values, range(self.num_envs))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self._simd_session.close()

    def __enter__(self: _View) -> _View:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The session ends the instances when it goes."""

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
        made_of = session.recipe, len(journals), self._description, self.autoreset_mode
        return _copy, (*made_of, journals, self._simd_kind())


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


class FirstReady:
    """Calls whose results are taken later: row by row as they finish, or all together."""

    def __init__(self, session: Session, most: int | None = None) -> None:
        """With `most`, only so many envs run at a time, and the others' turns come while the caller waits."""
        self._session, self._most = session, most if most and most < len(session.rows) else None
        self.awaited: dict[int, Call] = {}
        """The rows that were sent, and not taken yet."""
        self._ready: dict[int, None] = {}
        self._held_back: deque[Block] = deque()
        self._interrupts = session.interrupts

    def send(self, blocks: list[Block], one_by_one: bool = True) -> None:
        """Without `one_by_one`, the results can only be taken together, which costs fewer wake-ups."""
        if self._most:
            self._held_back += (block.only(row) for block in blocks for row in block.rows)
            self._send_held_back()
        else:
            self._send(blocks, one_by_one)

    def _send(self, blocks: list[Block], one_by_one: bool) -> None:
        call = self._session.send(blocks, one_by_one)
        if self._interrupts != call.interrupts:
            self._give_up()
        for block in blocks:
            self.awaited.update(dict.fromkeys(block.rows, call))

    def _send_held_back(self) -> None:
        while self._held_back and sum(bool(call.unanswered) for call in self.awaited.values()) < (self._most or 0):
            self._send([self._held_back.popleft()], True)

    def _give_up(self) -> None:
        """After Ctrl-C, an awaited row may be anywhere between its request and its caller, or in neither."""
        lost = Call(0)
        lost.errors = {row: SimdError(INTERRUPTED) for row in self.awaited}
        self.awaited, self._ready = dict.fromkeys(self.awaited, lost), dict.fromkeys(self.awaited)
        self._interrupts = self._session.interrupts

    def discard(self, rows: Iterable[int]) -> None:
        if self.awaited:
            self._session.uses += 1
            for row in rows:
                self.awaited.pop(row, None)
                self._ready.pop(row, None)

    def take(self, count: int, deadline: float = math.inf) -> tuple[list[int], Call]:
        """The first `count` rows, or fewer at the deadline, or one that has failed; and their part of their calls."""
        self._wait(lambda: bool(self._failed_rows()) or len(self._ready) >= count, deadline)
        rows, taken = self._failed_rows()[:1] or list(self._ready)[:count], Call(0)
        for call in dict.fromkeys(self.awaited[row] for row in rows):
            own = {row for row in rows if self.awaited[row] is call}
            taken.results += select(call.results, own)
            taken.errors.update((row, call.errors[row]) for row in own if row in call.errors)
            call.results = select(call.results, {row for block in call.results for row in block.rows} - own)
        self.discard(rows)
        return rows, taken

    def take_all(self, deadline: float = math.inf) -> Call | None:
        if not self._wait(lambda: not any(call.unanswered for call in set(self.awaited.values())), deadline):
            return None
        taken = Call(0)
        for call in set(self.awaited.values()):
            taken.results += call.results
            taken.errors.update(call.errors)
        self.awaited, self._ready = {}, {}
        return taken

    def _failed_rows(self) -> list[int]:
        """Of those that are ready."""
        for call in dict.fromkeys(self.awaited.values()):
            while call.arrivals:
                if self.awaited.get(row := call.arrivals.pop(0)) is call:
                    self._ready[row] = None
        return [row for row in self._ready if row in self.awaited[row].errors]

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """False if the deadline, by `time.monotonic`, came first. Replies that are here count, however late it is."""
        session = self._session
        session.recover()
        if self._interrupts != session.interrupts:
            self._give_up()
        session.uses += 1
        while True:
            self._send_held_back()
            if is_done():
                return True
            left = max(deadline - time.monotonic(), 0.0)
            if not session.pump(left) and not left:
                return False
