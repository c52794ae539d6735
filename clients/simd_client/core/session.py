"""The one path from a call to its envs and back. Every kind of env is a view of this.

`send` hands a call to `dispatch`, and `wait` feeds that the replies. What a session adds is the waiting, and with it
Ctrl-C and forks.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable, TypeVar, cast

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from simd_client.core.call_log import CallLog, Entry
from simd_client.core.calls import Call, Request
from simd_client.core.copy_watch import CopyWatch
from simd_client.core.description import Description
from simd_client.core.dispatch import Dispatcher
from simd_client.core.env_state import Envs, EnvState
from simd_client.core.instances import Instances
from simd_client.core.journal import Journal
from simd_client.core.notices import Notices
from simd_client.core.recovery import begin_replay
from simd_client.daemons import terminal
from simd_client.errors import RemoteError, ReplayFailed, SimdError, SimdWarning
from simd_client.making.options import refuse_unknown
from simd_client.making.recipe import Recipe
from simd_client.transport import forks
from simd_client.wire import ops
from simd_client.wire.columns import Block, pack_blocks
from simd_client.wire.objects import Permission
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Loss
from simd_client.wire.space_watch import NAMES, SpaceWatch

INTERRUPTED = "a call was interrupted, and its result is lost"
_QUICK_SECONDS = _RETRY_SECONDS = 10.0
_Preparation = Callable[["Session", Call], None]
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
        self.has_tried_a_save = self.has_proven_the_shortcut = False
        self.interrupts = 0
        """How often the calls that were under way have been given up."""
        self._space_watch: SpaceWatch | None = None
        self._spaces_owner: Callable[[], Any] = lambda: None
        """A weak reference to a single env, whose spaces are the env's own."""
        self.copies = CopyWatch()
        self._before_calls: tuple[_Preparation, ...] = ()
        self._begin(journals or [()] * count, is_copy=journals is not None)
        forks.sessions.add(self)

    @staticmethod
    def check_count(count: object) -> None:
        if not isinstance(count, (int, np.integer)):
            raise TypeError(f"the number of envs must be a whole number, not {count!r}")
        if count < 1:
            raise ValueError(f"the number of envs must be at least 1, not {count}")

    def _begin(self, journals: Iterable[Iterable[Entry]], is_copy: bool) -> None:
        permission = Permission(dump=self.recipe.is_callable)
        log = CallLog(len(self.rows)) if self.recipe.replays else None
        self.envs = Envs((Journal(entries, log, row) for row, entries in enumerate(journals)), permission, log)
        self.lock = threading.RLock()
        self.instances = Instances(self.recipe, self.envs)
        # With no cycle through it, a session ends its instances as soon as its view is dropped.
        hear = functools.partial(Session._hear, weakref.proxy(self))
        self._dispatcher = Dispatcher(self.recipe, self.instances, hear)
        self._next_try_to_move = 0.0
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
        if not text:
            return self.instances.description
        return Description.shared_by([text], self.recipe.env, permission=self.permission)

    def watch_spaces(self, owner: Any) -> SpaceWatch:
        self._spaces_owner, self._space_watch = weakref.ref(owner), SpaceWatch(owner, self.permission)
        self.begin_calls_with(Session._equip_single_call)
        return self._space_watch

    def begin_calls_with(self, prepare: _Preparation, is_wanted: bool = True) -> None:
        """It runs before each call, and before those that were added earlier."""
        others = tuple(one for one in self._before_calls if one is not prepare)
        self._before_calls = (prepare, *others) if is_wanted else others

    def note_spaces(self, closely: bool) -> None:
        """Has what the trainer changed in a single env's spaces go with the next call."""
        owner = self._spaces_owner()
        for change in self._space_watch.changes(owner, closely) if self._space_watch and owner is not None else ():
            write = Block.of(ops.QUIET_SET, 0, change, True, self.permission)
            self._space_changes.append(write)
            if change[0] in NAMES or self.recipe.replays:
                as_a_call = Block(ops.SET, (0,), write.layout, write.data)
                self._dispatcher.recorder.record(as_a_call, Block.of(ops.VALUE, 0, None))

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
        if self.envs.unready:
            self._dispatcher.recovery.refuse_unready(blocks)
        call = Call(blocks[0].code if blocks else 0, self.interrupts)
        for prepare in self._before_calls:
            prepare(self, call)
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

    def replay(self, failure: Callable[[int], str]) -> None:
        """Runs journals that it was given. An env that fails then has a `loss`, whose text begins with `failure`."""
        for env in self.envs:
            begin_replay(self.recipe, env, Loss(reason=Reason.REFRESHED.value, message=failure(env.index)))
        if not (self.recipe.truncates or all(env.problem.plan for env in self.envs)):
            return
        with self.lock:  # Any call has the journals run first.
            errors = self.run([Block.of(ops.GET, row, "render_mode") for row in self.rows]).errors
        # A restricted env refuses that call, and was restored all the same.
        for row, error in errors.items():
            if isinstance(error, ReplayFailed):  # It is for the user's first call, or else no load could succeed.
                self.envs[row].untold = error
            elif not isinstance(error, RemoteError):
                raise error

    def try_in_a_spare_process(self, row: int, is_asked_for: bool = False) -> EnvState | None:
        """What a load would make of the envs in that one's process: one that fails, if any. None if that is not known.

        Unless the user asks for it, the process runs only where the kernel denies it writes, and never for long.
        """
        if self.instances.borrowed:
            return None
        own = [env for env in self.envs if env.worker is self.envs[row].worker and not env.loss]
        is_long = sum(env.journal.about_state("seconds", 0) for env in own if env.journal.history) > _QUICK_SECONDS
        recipe = dataclasses.replace(
            self.recipe.of(row),
            members=tuple(self.recipe.of(env.index).members[0] for env in own),
            limits={**self.recipe.limits, "wait": 0.0, **({"envs_per_process": len(own)} if len(own) > 1 else {})},
            earlier_files="put_back" if is_asked_for else "leave",
            env_output="hide",
        )
        spare, is_cut_short = Session(recipe, len(own)), is_long and not is_asked_for
        spare.notices.is_silent, spare.envs.noise = True, self.envs.noise
        for env, tried in zip(own, spare.envs):
            tried.journal = copy.copy(env.journal)
            tried.journal.history = None if is_cut_short else env.journal.history
        try:
            spare.lease()
            spare.replay(lambda _: "")
        except SimdError:
            if is_asked_for:
                raise
            return None
        finally:
            with warnings.catch_warnings(), contextlib.suppress(SimdError):
                warnings.simplefilter("ignore", SimdWarning)
                spare.close()
        for env, tried in zip(own, spare.envs):
            env.journal.needs_history |= tried.journal.needs_history or bool(is_cut_short and tried.loss)
            self.has_proven_the_shortcut |= not tried.loss and tried.journal.history is not env.journal.history
        found = next((tried for tried in spare.envs if tried.loss), spare.envs[0])
        # An env that may not write can fail for that alone.
        is_doubtful = is_cut_short or not found.problem.difference or "exception" in found.problem.difference
        return None if found.loss and is_doubtful and not is_asked_for else found

    def _hear(self, kind: str, news: Any) -> None:
        if kind in ("may_move", "cannot_move"):
            self._hear_about_moving(kind, news)
        elif kind != "space":
            self.notices.hear(kind, news)
        elif self._space_watch and (owner := self._spaces_owner()) is not None:
            self._space_watch.apply(owner, *news)

    def _hear_about_moving(self, kind: str, news: Any) -> None:
        """Recycling a shared process moves some envs in mid-episode, which takes a replay.

        That is allowed once an episode has been replayed in a spare process, and never again after a replay has failed.
        """
        if kind == "may_move":
            if not self.instances.flags & ops.ASK_TO_MOVE or time.monotonic() < self._next_try_to_move:
                return
            tried = self.try_in_a_spare_process(news)
            self._next_try_to_move = time.monotonic() + _RETRY_SECONDS
            if tried and not tried.loss:
                self.instances.flags &= ~ops.ASK_TO_MOVE
                return
            news = tried.loss.cause.strip() if tried and tried.loss else "No spare process could try a replay."
            self._next_try_to_move = math.inf if tried else self._next_try_to_move
        else:
            self._next_try_to_move = math.inf
        self.instances.flags |= ops.ASK_TO_MOVE
        if news:
            self.notices.warn_once(f"{news} So a shared process is recycled only when all its envs are reset together.")

    def close(self, wait: bool = True, kill: bool = False) -> None:
        self.closed = True
        self.instances.close(wait, kill)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.close(wait=False)
        except Exception:  # The interpreter may be half gone, contextlib included.
            pass

    def before_fork(self) -> bool:
        """Ends idle gRPC streams, and says whether none is left."""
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
        if self._space_watch:
            self._space_watch.forget_generators()


def start_session(recipe: Recipe, count: int) -> tuple[Session, Description]:
    session = Session(recipe, count)
    return session, session.lease()


def start_callables(env_fns: Any, keywords: dict[str, Any], observation_mode: Any) -> tuple[Session, Description]:
    """For another library's vector class, which gives its envs no keywords."""
    refuse_unknown(keywords)
    callables = list(env_fns)
    recipe = Recipe.from_keywords(callables, keywords, len(callables))
    recipe.observation_mode = observation_mode
    return start_session(recipe, len(callables))
