"""The one path from a call to its envs and back. Every kind of env is a view of this.

`send` gives each worker its rows of a call, and `wait` takes the replies in. What follows a loss is `recovery`'s.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable, TypeVar, cast

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded

from simd_client.core.calls import Call, Request, remote_error
from simd_client.core.code_check import CodeCheck
from simd_client.core.description import Description
from simd_client.core.env_state import EnvState, Worker
from simd_client.core.instances import Instances
from simd_client.core.journal import LIMIT_BYTES, Entry, Journal, SharedSteps
from simd_client.core.recovery import Recovery
from simd_client.daemons import terminal
from simd_client.errors import SimdError, SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.transport import Reply, Transport, forks
from simd_client.wire import objects, ops
from simd_client.wire.columns import REQUEST, Block, pack_blocks
from simd_client.wire.decoding import plan_for
from simd_client.wire.encoding import encode
from simd_client.wire.limits import too_large
from simd_client.wire.ops import ENDED, STEPPED
from simd_client.wire.space_watch import NAMES, SpaceWatch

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
        if not isinstance(count, (int, np.integer)):
            raise TypeError(f"the number of envs must be a whole number, not {count!r}")
        if count < 1:
            raise ValueError(f"the number of envs must be at least 1, not {count}")
        self.recipe, self.rows = recipe, tuple(range(count))
        self.envs = [EnvState(row, Journal(recipe.replays, journals[row] if journals else ())) for row in self.rows]
        self.closed, self._replays = False, recipe.replays
        self._code_check = CodeCheck(recipe.env)
        self._watched: tuple[weakref.ref[Any], SpaceWatch] | None = None
        self._begin(is_copy=journals is not None)
        forks.watch(self)

    def _begin(self, is_copy: bool) -> None:
        # A named env that is used inside a worker must not inherit that worker's permission.
        needs_gate = self.recipe.is_callable or any(objects.current.permission)
        gate = objects.Gate(objects.Permission(dump=self.recipe.is_callable)) if needs_gate else None
        self.lock = gate or threading.RLock()
        """Held to encode and decode, too: it says whether objects cross whole."""
        self.instances = Instances(self.recipe, self.envs, gate)
        self.recovery = Recovery(self.recipe, self.envs, self.instances)
        if is_copy:
            self.recovery.require_reset("a forked or copied env starts afresh")
        self.uses = 0
        """Goes up whenever a request is sent or a reply is taken."""
        self.interrupted = self._eager = False
        self._numbers = itertools.count(secrets.randbits(62) + 1)  # No two clients of a worker may share one.
        self._warned_of: set[str] = set()
        self._space_changes: list[Block] = []
        if self._watched:
            self._watched[1].forget_generators()

    def lease(self) -> Description:
        try:
            with self.lock:
                description = self.instances.fill(self.envs)
            if description.code:
                self._hear("code", description.code)
            return description
        except BaseException:
            self.instances.close(wait=False)
            raise

    def description_of(self, row: int) -> Description | None:
        """That env's own, once it has had an instance."""
        text = self.envs[row].description
        with self.lock:
            return Description.shared_by([text], self.recipe.env) if text else self.instances.description

    def watch_spaces(self, owner: Any, watch: SpaceWatch) -> None:
        """For a single env, whose spaces are the env's own."""
        self._watched = weakref.ref(owner), watch

    def note_spaces(self, closely: bool) -> None:
        """Has what changed in them go with the next request."""
        owner = self._watched and self._watched[0]()
        for change in self._watched[1].changes(owner, closely) if self._watched and owner is not None else ():
            layout, data = encode(change, lenient=True)
            self._space_changes.append(Block(ops.QUIET_SET, (0,), layout, data))
            if change[0] in NAMES or self.recipe.replays:
                self.envs[0].journal.record(ops.SET, layout, data, ops.VALUE, *encode(None))

    def resets(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any]) -> list[Block]:
        blocks = [Block.of(ops.RESET, row, {"seed": seeds[row], "options": options[row]}) for row in rows]
        for row in rows:
            self.envs[row].note_seed(seeds[row])
        return blocks

    def run(self, blocks: list[Block]) -> Call:
        call = self.send(blocks)
        self.wait(call)
        return call

    def send(self, blocks: list[Block], arrivals: list[int] | None = None) -> Call:
        """Starts a call. `blocks` have one op, and at most one row for each env."""
        self._check_open()
        if self.interrupted:
            self.recover()
        if self.recovery.unfit_rows:
            self.recovery.refuse_unready(blocks)
        if self._watched and blocks:
            self.note_spaces(closely=blocks[0].code not in ops.NEED_AN_EPISODE)
        call = Call(bool(blocks) and blocks[0].code in ops.OBSERVING, arrivals, self.recovery.interrupts)
        self._eager = arrivals is not None or (self._eager and self.instances.is_busy)
        self.uses += 1
        try:
            self._dispatch(Request(call, blocks))
            self.instances.flush(self._eager)
        except BaseException:
            self.interrupted = True
            raise
        return call

    def wait(self, call: Call) -> None:
        if self.interrupted or call.interrupts != self.recovery.interrupts:
            raise ResetNeeded("call reset() first: a call was interrupted, and its result is lost")
        while call.unanswered:
            self.pump()
        self.uses += 1

    def pump(self, seconds: float = math.inf) -> bool:
        """Takes in the replies that come within about a second, or within `seconds`. Says whether any did."""
        self.uses += 1
        try:
            self._check_open()
            replies = self.instances.transport().collect(seconds)
            if not replies:
                terminal.debuggers.attend()
            for request in self._take(replies):
                self._dispatch(request)
            self.instances.flush(self._eager)
        except BaseException:
            self.interrupted = True
            if self.closed:
                raise ClosedEnvironmentError("this env was closed during the call") from None
            raise
        return bool(replies)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this env is closed")

    def recover(self) -> None:
        """After Ctrl-C no bookkeeping can be trusted. A fresh transport cannot yield a stale reply."""
        if self.interrupted:
            self.instances.disconnect()
            self.recovery.give_up_calls()
            self.interrupted = False

    def _dispatch(self, request: Request) -> None:
        """Splits a call, or what is left of one, among the workers."""
        call = request.call
        assert call
        if self.recovery.unfit_rows:
            request = Request(call, self.recovery.screen(call, request.blocks), request.attempts, request.deaths)
        if not request.blocks:
            return
        parts, transport = self.instances.split(request.blocks), self.instances.transport()
        request.header = self._header(ops.WATCH_SPACES if self._watched else 0, request)
        call.unanswered += len(parts)
        for worker, part in parts.items():
            worker.queue.append((request, part))
            if len(worker.queue) == 1:
                self._transmit(worker, transport)

    def _header(self, flags: int, request: Request) -> bytes:
        instances, op = self.instances, request.blocks[-1].code
        timeout = instances.timeout_for(op) if instances.borrowed else 0.0
        return REQUEST.pack(next(self._numbers), timeout, instances.flags | flags, op)

    def _transmit(self, worker: Worker, transport: Transport) -> None:
        if worker.is_new:
            for request in reversed(self.recovery.restoration(worker)):
                request.header = self._header(ops.REPLAYING, request)
                worker.queue.appendleft((request, pack_blocks(request.blocks)))
        while worker.older_results:
            if block := worker.older_results.pop()():
                block.data = bytes(block.data)
        request, part = worker.queue[0]
        if self._space_changes and request.call:
            part, self._space_changes = pack_blocks(self._space_changes) + part, []
        packed = request.header + part
        if len(packed) <= worker.limit or request.call is None:
            transport.submit(worker.id, worker.generation, worker.rows, packed)
            return
        request.call.errors.update(dict.fromkeys(request.among(worker.rows), too_large(len(packed), worker.limit)))
        self._finish(worker)

    def _take(self, replies: list[Reply]) -> list[Request]:
        """Returns what is to be sent again."""
        again, workers, envs = [], self.instances.workers, self.envs
        for worker_id, generation, head, bulk, loss in replies:
            worker = workers.get(worker_id)
            if worker is None or not worker.queue:  # It went with its daemon.
                continue
            request, results = worker.queue[0][0], worker.replies.read(head, bulk)
            if bulk:
                worker.older_results, worker.latest_results = worker.latest_results, list(map(weakref.ref, results))
            call = request.call
            for block in results:
                if call is None:
                    break
                if (over := block.code == ENDED) or block.code == STEPPED:
                    for row in block.rows:
                        env = envs[row]
                        env.observed = block
                        env.over = over
                    call.results.append(block)
                    if self._replays:
                        self._record_steps(request, block)
                else:
                    self._accept_other(request, call, block)
            if loss is not None:
                again += self.recovery.lose(worker, loss, results)
                continue
            worker.generation = generation
            if call is None:
                again += self.recovery.check(worker, request, results)
            self._finish(worker)
        return again

    def _finish(self, worker: Worker) -> None:
        request = worker.queue.popleft()[0]
        if call := request.call:
            call.unanswered -= 1
            if call.arrivals is not None:
                call.arrivals += request.among(worker.rows)
        if worker.queue:
            self._transmit(worker, self.instances.transport())

    def _accept_other(self, request: Request, call: Call, block: Block) -> None:
        if block.code == ops.BEGAN:
            for row in block.rows:
                env = self.envs[row]
                env.observed, env.over, env.loss, env.unready, env.crash_report = block, False, None, None, None
            call.results.append(block)
            self._record(request, block, ops.RESET)
        elif block.code == ops.VALUE:
            call.results.append(block)
            self._record(request, block, request.block_for(block.rows[0]).code)
        elif block.code == ops.STATE:
            for row in block.rows:
                self.envs[row].journal.add_state(block.layout, bytes(block.data_of(row)))
        elif block.code == ops.NOTICE:
            for kind, news in block.values():
                self._hear(kind, news)
        else:
            for row, serialized in zip(block.rows, block.values()):
                env, op = self.envs[row], request.block_for(row).code
                op = ops.RESET if op in ops.AUTORESETTING and env.over else ops.STEP if op in ops.STEPPING else op
                self._record(request, block.only(row), op)
                self.recovery.fail(call, env, op, remote_error(serialized, env.instance_id))

    def _hear(self, kind: str, news: Any) -> None:
        if kind == "output":
            for row, stream, text in json.loads(news):
                terminal.show(row, stream, text)
        elif kind != "space":
            for text in self._code_check.warnings_for(news) if kind == "code" else [news]:
                self._warn_once(text)
        elif self._watched and (owner := self._watched[0]()) is not None:
            self._watched[1].apply(owner, *news)

    def _record_steps(self, request: Request, result: Block) -> None:
        steps, envs = SharedSteps(request.blocks, result), self.envs
        if not steps.size:
            self._record(request, result, ops.STEP)
            return
        for row in result.rows:
            if not envs[row].journal.share(steps, row):
                self._record(request, result.only(row), ops.STEP)

    def _record(self, request: Request, result: Block, op: int) -> None:
        status, size = result.code, len(result.data) // len(result.rows)
        for index, row in enumerate(result.rows):
            asked = request.block_for(row)
            automatic = op == ops.RESET and asked.code != op
            layout, data = (b"", b"") if automatic else (asked.layout, bytes(asked.data_of(row)))
            answer = result.data[index * size : (index + 1) * size]
            if not self.envs[row].journal.record(op, layout, data, status, result.layout, answer):
                self._warn_once(
                    f"an episode of {self.recipe.env} has outgrown its journal's {LIMIT_BYTES // 10**6} MB, "
                    "so such an episode cannot be replayed or saved"
                )

    def warn_of_placeholders(self, layout: bytes) -> None:
        for name in plan_for(layout).placeholders:
            self._warn_once(f"{self.recipe.env} returned a {name}, which cannot travel; a Placeholder stands for it")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            warnings.warn(text, SimdWarning, stacklevel=2)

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
        self.envs[:] = [EnvState(env.index, Journal(self.recipe.replays, env.journal.lasting())) for env in self.envs]
        self._begin(is_copy=True)
