"""The one path from a call to its envs and back. Every kind of env is a view of this.

`send` hands a call to `dispatch`, and `wait` feeds that the replies. What a session adds is the waiting, and with it
Ctrl-C and forks.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Callable, TypeVar, cast

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from simd_client.core.calls import Call, Request
from simd_client.core.description import Description
from simd_client.core.dispatch import Dispatcher
from simd_client.core.env_state import Envs
from simd_client.core.instances import Instances
from simd_client.core.journal import Answered, Entry, Journal
from simd_client.core.notices import Notices
from simd_client.core.trying import Moves
from simd_client.daemons import terminal
from simd_client.errors import SimdError
from simd_client.making.recipe import Recipe
from simd_client.transport import forks
from simd_client.wire import ops
from simd_client.wire.columns import Block, pack_blocks
from simd_client.wire.objects import Permission
from simd_client.wire.space_watch import NAMES, SpaceWatch

INTERRUPTED = "a call was interrupted, and its result is lost"
_Method = TypeVar("_Method", bound=Callable[..., Any])


def delivers(method: _Method) -> _Method:
    """For each method of a view that takes results from its `_simd_session`, which this also locks.

    A result counts as delivered only once the caller has it. Whatever cuts the method short before that, such as
    Ctrl-C, may have lost the end of an episode, so the envs must then be reset.
    """

    @functools.wraps(method)
    def guarded(view: Any, *args: Any, **kwargs: Any) -> Any:
        session = view._simd_session
        used = session.uses
        try:
            with session.lock:
                return method(view, *args, **kwargs)
        except BaseException as error:
            was_interrupted, session.interrupted = session.interrupted, session.interrupted or session.uses != used
            if isinstance(error, SimdError):  # Raised on purpose, with the results.
                session.interrupted = was_interrupted
            raise

    return cast(_Method, guarded)


class Session:
    def __init__(self, recipe: Recipe, count: int, journals: Sequence[Iterable[Entry]] | None = None) -> None:
        """With `journals` it is a copy, which starts from those."""
        self.check_count(count)
        self.recipe, self.rows = recipe, tuple(range(count))
        self.closed, self.notices = False, Notices(recipe)
        self.has_tried_a_save = False
        self.interrupts = 0
        """How often the calls that were under way have been given up."""
        self._begin(journals or [()] * count, is_copy=journals is not None)
        forks.watch(self)

    @staticmethod
    def check_count(count: object) -> None:
        if not isinstance(count, (int, np.integer)):
            raise TypeError(f"the number of envs must be a whole number, not {count!r}")
        if count < 1:
            raise ValueError(f"the number of envs must be at least 1, not {count}")

    def _begin(self, journals: Iterable[Iterable[Entry]], is_copy: bool) -> None:
        permission = Permission(dump=self.recipe.is_callable)
        self.envs = Envs((Journal(self.recipe.replays, entries) for entries in journals), permission)
        self.lock = threading.RLock()
        self.instances = Instances(self.recipe, self.envs)
        self._dispatcher = Dispatcher(self.recipe, self.instances, self.notices)
        self.notices.moves = Moves(self)
        if is_copy:
            self._dispatcher.recovery.require_reset("a forked or copied env starts afresh")
        self.uses = 0
        """Goes up whenever a request is sent or a reply is taken."""
        self.interrupted = self._eager = False
        self._space_changes: list[Block] = []

    @property
    def permission(self) -> Permission:
        return self.envs.permission

    def lease(self) -> Description:
        try:
            with self.lock:
                description = self.instances.fill(list(self.envs))
            if description.code:
                self.notices.hear("code", description.code)
            return description
        except BaseException:
            self.instances.close(wait=False)
            raise

    def description_of(self, row: int) -> Description | None:
        """That env's own, once it has had an instance."""
        text = self.envs[row].description
        return (
            Description.shared_by([text], self.recipe.env, permission=self.permission)
            if text
            else self.instances.description
        )

    def watch_spaces(self, owner: Any) -> SpaceWatch:
        self.notices.watch_spaces(owner, watch := SpaceWatch(owner, self.permission))
        return watch

    def note_spaces(self, closely: bool) -> None:
        """Has what the trainer changed in a single env's spaces go with the next call."""
        for change in self.notices.space_changes(closely):
            write = Block.of(ops.QUIET_SET, 0, change, True, self.permission)
            self._space_changes.append(write)
            if change[0] in NAMES or self.recipe.replays:
                self.envs[0].journal.record(Answered(ops.SET, write, Block.of(ops.VALUE, 0, None)), 0)

    def resets(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any]) -> list[Block]:
        blocks = [
            Block.of(ops.RESET, row, {"seed": seeds[row], "options": options[row]}, False, self.permission)
            for row in rows
        ]
        for row in rows:
            self.envs[row].note_seed(seeds[row])
        return blocks

    def run(self, blocks: list[Block]) -> Call:
        call = self.send(blocks)
        self.wait(call)
        return call

    def send(self, blocks: list[Block], one_by_one: bool = False) -> Call:
        """Starts a call. `blocks` have one op, and at most one row for each env. `one_by_one` asks for `arrivals`."""
        if self.closed:
            raise ClosedEnvironmentError("this env is closed")
        if self.interrupted:
            self.recover()
        if self.envs.unfit:
            self._dispatcher.recovery.refuse_unready(blocks)
        call = Call(blocks[0].code if blocks else 0, self.interrupts)
        if self.notices.space_watch:
            self._equip_single_call(call)
        if one_by_one:
            call.arrivals = []
        self._eager = one_by_one or (self._eager and self.instances.is_busy)
        self.uses += 1
        try:
            self._dispatcher.send(Request(call, blocks))
            self.instances.flush(self._eager)
        except BaseException:
            self.interrupted = True
            raise
        return call

    def _equip_single_call(self, call: Call) -> None:
        self.note_spaces(call.op not in ops.NEED_AN_EPISODE)
        call.flags = ops.WATCH_SPACES
        if self._space_changes:
            call.preamble, self._space_changes = pack_blocks(self._space_changes), []
        if self.instances.borrowed:  # A leased instance was given its deadlines when it was spawned.
            call.timeout = float(self.recipe.limits.get(f"{'step' if call.op in ops.STEPPING else 'reset'}_timeout", 0))

    def wait(self, call: Call) -> None:
        if self.interrupted or call.interrupts != self.interrupts:
            raise ResetNeeded(f"call reset() first: {INTERRUPTED}")
        while call.unanswered:
            self.pump()
        self.uses += 1

    def pump(self, seconds: float = math.inf) -> bool:
        """Takes in the replies that come within about a second, or within `seconds`. Says whether any did."""
        self.uses += 1
        try:
            if self.closed:
                raise ClosedEnvironmentError
            replies = self.instances.transport().collect(seconds)
            if not replies:
                terminal.debuggers.attend()
            self._dispatcher.take(replies)
            self.instances.flush(self._eager)
        except BaseException:
            self.interrupted = True
            if self.closed:
                raise ClosedEnvironmentError("this env was closed during the call") from None
            raise
        return bool(replies)

    def is_in_a_call(self) -> bool:
        """Whether this very thread is, as when a signal handler asks."""
        return self.lock._is_owned()  # type: ignore[attr-defined, no-any-return]  # As threading.Condition asks.

    def recover(self) -> None:
        """After Ctrl-C no bookkeeping can be trusted. A fresh transport cannot yield a stale reply."""
        if self.interrupted:
            self.interrupts += 1
            self.instances.disconnect()
            self._dispatcher.recovery.require_reset(INTERRUPTED)
            self.interrupted = False

    def warn_of_placeholders(self, layout: bytes) -> None:
        self.notices.warn_of_placeholders(layout)

    def close(self, wait: bool = True) -> None:
        self.closed = True
        self.instances.close(wait)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.close(wait=False)
        except Exception:  # The interpreter may be half gone, contextlib included.
            pass

    def before_fork(self) -> bool:
        if not self.instances.uses_grpc:
            return True
        if self.instances.borrowed or not self.lock.acquire(blocking=False):
            return False
        try:
            self.recover()
            if not self.instances.is_busy:
                self.instances.disconnect()
            return not self.instances.uses_grpc
        finally:
            self.lock.release()

    def after_fork_in_child(self) -> None:
        self.instances.abandon()
        self.interrupts += 1
        self._begin([env.journal.lasting() for env in self.envs], is_copy=True)
        if self.notices.space_watch:
            self.notices.space_watch.forget_generators()
