"""Gives each worker its rows of a call, one request at a time, and enters the results in the call and the journals.

It never waits, so a session and the gateway can both run it. Rows that are not ready for a call, and replies that come
with a loss, go to `recovery`.
"""

from __future__ import annotations

import secrets
from itertools import chain, count
from operator import itemgetter
from typing import Any, Callable, List, Tuple

from simd_client.core.call_log import Entry
from simd_client.core.calls import Request, Worker, Workers
from simd_client.core.env_state import Condition, Envs
from simd_client.core.recovery import Recovery
from simd_client.core.restoring import ReplayCall, Restoration
from simd_client.making.recipe import Recipe
from simd_client.transport import Reply
from simd_client.wire import ops
from simd_client.wire.columns import OP_SHIFT, REQUEST, Block, join_alike
from simd_client.wire.limits import too_large

Answer = Tuple[Tuple[int, ...], List[Block]]
"""A worker's rows, and its results."""

Listener = Callable[[str, Any], None]
"""Takes a NOTICE: its kind, and the news."""

_RESULTS = itemgetter(1)
_STEPS = frozenset({ops.STEPPED, ops.ENDED})


class Dispatcher:
    def __init__(self, recipe: Recipe, workers: Workers, listener: Listener, recovers: bool = True) -> None:
        """`recovers` is Recovery's."""
        self._recipe, self._workers, self._envs, self._listener = recipe, workers, workers.envs, listener
        self.recorder = Recorder(recipe, workers.envs, listener)
        self.recovery = Recovery(recipe, workers, recovers)
        self._numbers = count(secrets.randbits(62) + 1)  # No two clients of a worker may share one.

    def send(self, request: Request) -> None:
        if self._envs.unready:
            request = self.recovery.prepare(request)
            self._restore_new_workers(request)
        if request.blocks:
            self._enqueue(request)

    def _restore_new_workers(self, request: Request) -> None:
        for row in request.among(self._envs.unready):
            worker = self._envs[row].worker
            if worker is None or not worker.is_new or worker.queue:
                continue
            if worker.must_be_replaced:
                self._enqueue(Request(ReplayCall(), [Block(ops.REPLACE, worker.rows[:1])]))
                continue
            worker.restoration = worker.restoration or Restoration(self._recipe, self._envs, worker, self._listener)
            if replay := worker.restoration.next_request():
                self._enqueue(replay)

    def _enqueue(self, request: Request) -> None:
        workers, call = self._workers, request.call
        submit = workers.transport().submit
        word = workers.flags | self.recorder.flags | call.flags | request.blocks[-1].code << OP_SHIFT
        numbered = REQUEST.pack(next(self._numbers), call.timeout, word)
        header = request.header = numbered + call.preamble
        parts = request.parts = workers.split(request.blocks)
        if len(header) + max(map(len, parts.values())) > workers.least_limit:
            self._refuse_large_parts(request)
        call.unanswered += len(parts)
        for worker, part in parts.items():
            if not worker.queue:
                submit(worker.id, worker.generation, worker.rows, header + part)
            worker.queue.append(request)

    def _refuse_large_parts(self, request: Request) -> None:
        for worker, part in list(request.parts.items()):
            size = len(request.header) + len(part)
            if size > worker.limit and not isinstance(request.call, ReplayCall):
                del request.parts[worker]
                for row in request.among(worker.rows):
                    request.call.fail(self._envs[row], too_large(size, worker.limit))

    def take(self, replies: list[Reply]) -> None:
        """The replies to one request are taken together, so that most of the work is done once for all."""
        workers = self._workers.by_id
        answered: dict[Request, list[Answer]] = {}
        lost, large, queued, again = [], [], [], []
        for worker_id, generation, head, bulk, loss in replies:
            if worker_id in workers:  # Or else it went with its daemon.
                worker = workers[worker_id]
                results = worker.replies.read(head, bulk)
                if bulk:
                    large.append((worker, results))
                if loss:
                    lost.append((worker, loss, results))
                    continue
                worker.generation = generation
                answered.setdefault(worker.queue.popleft(), []).append((worker.rows, results))
                if worker.queue:
                    queued.append(worker)
        for request, answers in answered.items():
            again += self._accept(request, answers)
        if lost or large or queued or again:
            self._follow_up(lost, large, queued, again)

    def _follow_up(self, lost: list[Any], large: list[Any], queued: list[Worker], again: list[Request]) -> None:
        """In this order: no request may go to a worker before what its reply would overwrite has been copied."""
        for worker, loss, results in lost:
            if worker.id in self._workers.by_id:  # Or else it went with a neighbour's daemon.
                if not isinstance(worker.queue[0].call, ReplayCall):
                    self.recorder.accept(worker.queue[0], results)
                again += self.recovery.lose(worker, loss, results)
        for worker, results in large:
            worker.note_large_results(results)
        for worker in queued:
            if worker.queue:  # Unless it has been withdrawn since.
                message = worker.queue[0].header + worker.queue[0].parts[worker]
                self._workers.transport().submit(worker.id, worker.generation, worker.rows, message)
        for request in again:
            self.send(request)

    def _accept(self, request: Request, answers: list[Answer]) -> list[Request]:
        """Returns what is to be sent again."""
        call, results = request.call, answers[0][1]
        call.unanswered -= len(answers)
        if type(call) is ReplayCall:
            worker: Worker = next(iter(request.parts))
            for notice in (block for block in results if block.code == ops.NOTICE):
                self.recorder.hear(notice)
            worker.restoration.check(call, [block for block in results if block.code != ops.NOTICE])
            return worker.withdraw()  # They wait for the replay's next request, or it has failed, or it is over.
        if len(answers) > 1:
            answers.sort()
            results = join_alike(chain.from_iterable(map(_RESULTS, answers)))
        self.recorder.accept(request, results)
        if call.arrivals is not None:
            for rows, _ in answers:
                call.arrivals += request.among(rows)
        return []


class Recorder:
    """What each result changes: its call, the env's latest result and condition, and the journal."""

    def __init__(self, recipe: Recipe, envs: Envs, listener: Listener) -> None:
        self._name, self._listener, self._envs, self._latest = recipe.env, listener, envs, envs.latest
        self._log = envs.log if recipe.replays else None
        self.flags = ops.CARRYING if recipe.on_crash != "raise" and not recipe.batch else 0
        """For each request."""

    def accept(self, request: Request, results: list[Block]) -> None:
        for block in results:
            if block.code in _STEPS:
                self._latest.update(dict.fromkeys(block.rows, block))
                request.call.results.append(block)
                if self._log and len(request.blocks) > 1:
                    self._record(request, block, ops.STEP)
                elif self._log and self._log.add(request.blocks[0], block):
                    self._tidy()
            else:
                self._accept_other(request, block)

    def _accept_other(self, request: Request, block: Block) -> None:
        if block.code == ops.BEGAN:
            self._latest.update(dict.fromkeys(block.rows, block))
            for row in self._envs.unready.intersection(block.rows):
                self._envs[row].become(Condition.READY)
            request.call.results.append(block)
            self._record(request, block, ops.RESET)
        elif block.code == ops.VALUE:
            request.call.results.append(block)
            self._record(request, block, request.call.op)
        elif block.code == ops.STATE:
            for row in block.rows:
                self._envs[row].journal.add_state(Entry(ops.RESTORE, block.layout, bytes(block.data_of(row))))
        elif block.code == ops.NOTICE:
            self.hear(block)
        else:
            for row in block.rows:
                self._accept_error(request, block.only(row))

    def _accept_error(self, request: Request, block: Block) -> None:
        env = self._envs[block.rows[0]]
        op = ops.as_run(request.block_for(env.index).code, env.over)
        self._record(request, block, op)
        request.call.raised(env, block.values()[0])
        if op == ops.RESET:
            env.end_episode()

    def _record(self, request: Request, results: Block, op: int) -> None:
        for result in [results] if len(request.blocks) == 1 else map(results.only, results.rows):
            asked = request.block_for(result.rows[0])
            if op == ops.RESET and asked.code != op:  # An automatic reset has no arguments.
                asked = Block(op, result.rows)
            self.record(asked, result)

    def record(self, asked: Block, result: Block) -> None:
        if asked.code == ops.GET:
            return
        for row in result.rows if result.code in (ops.BEGAN, ops.VALUE) else ():
            journal = self._envs[row].journal
            entry = Entry(asked.code, asked.layout, bytes(asked.data_of(row)) if asked.data else b"")
            if entry.op != ops.CALL or entry.path.rpartition(".")[2] not in self._envs.episode_methods:
                journal.note(entry)
            if result.code == ops.BEGAN and not self.flags & ops.CARRYING:
                journal.drop_state()
        if self._log and self._log.add(asked, result):
            self._tidy()

    def _tidy(self) -> None:
        assert self._log
        self.flags ^= ops.CHECK_TIME
        replaying = (route.start for env in self._envs if env.problem.plan for route in env.problem.plan.routes)
        try:
            self._log.tidy(min(*replaying, self._log.end, *(env.journal.needed_from for env in self._envs)))
        except OSError as error:
            had_history = any(env.journal.history for env in self._envs)
            for env in self._envs:
                self._outgrow(env.index, not had_history, f"cannot be stored, since {error}")

    def hear(self, notices: Block) -> None:
        for kind, news in notices.values(self._envs.permission):
            if kind == "too_long":
                self._outgrow(*news)
            else:
                self._listener(kind, news)

    def _outgrow(self, row: int, is_episode: bool, why: str) -> None:
        journal = self._envs[row].journal
        if is_episode and journal.episode_start is not None:
            journal.episode_start = None
            self._listener("cannot_move", "")
            self._listener("warning", f"an episode of {self._name} {why}, so it cannot be replayed or saved")
        elif journal.history:
            lacking = journal.about_state("missing") or journal.about_state("unread")
            rest = f"which lacks {lacking}, so it may fail" if lacking else "in which nothing is known to be missing"
            text = f"the history of {self._name} {why}. From now on a replay has only the carried state, {rest}."
            self._listener("warning", text)
        journal.forget_history(why)
