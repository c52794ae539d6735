"""A call to any number of envs, and the workers that its rows go to, each with its queue of requests."""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from operator import add, itemgetter
from typing import Any

from simd_client import errors
from simd_client.core.env_state import Envs, EnvState
from simd_client.transport import Transport
from simd_client.wire import ops
from simd_client.wire.columns import Block, ReplyReader, pack_label, select
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Error, Loss

_NO_CUTS = (None,) * 4


class Call:
    """Collects each row's results, or its error."""

    arrivals: list[int] | None = None
    """If this is a list, each row joins it as soon as it has all its results."""
    invented: tuple[int, ...] = ()
    """The rows whose result stands in for a failure."""
    unanswered = 0
    """Requests, counted once for each worker."""
    timeout = 0.0
    """It can only shorten an instance's own deadline; 0 leaves that as it is."""
    flags = 0
    preamble = b""
    """Blocks that go ahead of its own, and get no results."""

    def __init__(self, op: int, interrupts: int = 0) -> None:
        self.op = op
        """What the caller asked for. Recovery may send a reset in a step's place."""
        self.interrupts = interrupts
        """The session's count, when it was sent."""
        self.results: list[Block] = []
        self.errors: dict[int, Exception] = {}

    def raised(self, env: EnvState, serialized: bytes) -> None:
        self.fail(env, remote_error(serialized, env))

    def lost(self, env: EnvState, loss: Loss) -> None:
        tail = f"\nLast log lines:\n{loss.log_tail}" if loss.log_tail else ""
        error = Reason(loss.reason).consequences.error(loss.message + tail)
        if isinstance(error, errors.InstanceLost):
            error.instance_id, error.reason = loss.running or env.instance_id, loss.reason
            error.signal, error.log_tail, error.kills_all = loss.signal or None, loss.log_tail, loss.kills_all
            error.code = loss.code if loss.HasField("code") else None
            error.ram_bytes = loss.ram_bytes if loss.HasField("ram_bytes") else None
            error.journal = env.problem.crash_report
        self.fail(env, error, loss)

    def fail(self, env: EnvState, error: Exception, loss: Loss | None = None) -> None:
        self.errors[env.index] = error
        self.stand_in(env, loss)
        self.arrive([env.index])

    def stand_in(self, env: EnvState, loss: Loss | None) -> None:
        """Gives the row a result that completes the others' batch: a truncation, if its episode is lost."""
        if self.op in ops.OBSERVING and env.observed and not any(env.index in block.rows for block in self.results):
            result = (env.observation(), 0.0, False, bool(loss), {"simd": loss_note(loss)} if loss else {})
            self.results.append(Block.of(ops.ENDED if loss else ops.STEPPED, env.index, result, True, env.permission))
            self.invented += (env.index,)

    def arrive(self, rows: Iterable[int]) -> None:
        if self.arrivals is not None:
            self.arrivals += rows

    def raise_first_error(self, results: Any = None) -> None:
        """Raises what went wrong, if anything did, with everything that went right attached."""
        if self.errors:
            error = self.errors[min(self.errors)]
            if isinstance(error, errors.SimdError):
                error.results, error.indices = results, sorted(self.errors)
            raise error


class Request:
    """A call, or what is left of one. It stands in the queue of each worker that has rows in it."""

    header: bytes
    parts: dict[Any, bytes]
    """By worker, its rows, to go behind the header."""
    attempts = 0
    deaths: tuple[int, ...] = ()
    """Holds a row once for each process that died while it ran that env's part."""
    _by_row: dict[int, Block] | None = None

    def __init__(self, call: Call, blocks: list[Block]) -> None:
        self.call, self.blocks = call, blocks

    def with_blocks(self, blocks: list[Block]) -> Request:
        request = Request(self.call, blocks)
        request.attempts, request.deaths = self.attempts, self.deaths
        return request

    def _index(self) -> dict[int, Block]:
        if self._by_row is None:
            self._by_row = {row: block for block in self.blocks for row in block.rows}
        return self._by_row

    def block_for(self, row: int) -> Block:
        return self.blocks[0] if len(self.blocks) == 1 else self._index()[row]

    def among(self, rows: Iterable[int]) -> list[int]:
        """Those of `rows` that it has."""
        return list(filter(self._index().__contains__, rows))

    def part(self, rows: Iterable[int]) -> Request:
        """A request of their own, for one worker's rows."""
        own = self.among(rows)
        return self.with_blocks(select(dict.fromkeys(map(self.block_for, own)), set(own)))


def loss_note(loss: Loss) -> dict[str, str]:
    """What goes in info["simd"]."""
    return {"reason": loss.reason, "message": loss.message}


def remote_error(serialized: bytes, env: EnvState) -> errors.RemoteError:
    failure = Error.FromString(serialized)
    name = failure.types[0].rpartition(".")[2]
    message = f"{name} in instance {env.instance_id}: {failure.message}"
    if failure.traceback:
        message += f"\n\nIn the worker:\n{failure.traceback}"
    try:
        args = decode(failure.args.layout, failure.args.data, env.permission) or ()
    except Malformed:  # Its class cannot be loaded here.
        args = ()
    return errors.from_exception(errors.RemoteError, failure.types, message, failure.traceback, args)


class Worker:
    """One process's envs. The daemon replaces the process, for as long as the instances last."""

    def __init__(self, envs: list[EnvState], ids: list[str], generation: int, daemon_id: str, limit: int) -> None:
        self.id, self.envs, self.daemon_id = ids[0], envs, daemon_id
        self.rows = tuple(env.index for env in envs)
        self.limit = limit
        """The most bytes in a request."""
        self.generation = generation
        """Of the process that the journals describe, or will; 0 if that is not known."""
        self.is_new = True
        """The journals have yet to be run in this process."""
        self.restoration: Any = None
        """While it has run a part of them."""
        self.must_be_replaced = False
        """That went wrong."""
        self.queue: deque[Request] = deque()
        """Only the first is under way."""
        self.replies = ReplyReader()
        self._in_memory: list[weakref.ref[Block]] = []
        for env, instance_id in zip(envs, ids):
            env.worker, env.instance_id = self, instance_id

    def withdraw(self) -> list[Request]:
        """Empties its queue. Returns its own part of each request."""
        requests = [request.part(self.rows) for request in self.queue]
        self.queue.clear()
        for request in requests:
            request.call.unanswered -= 1
        return requests

    def note_large_results(self, results: list[Block]) -> None:
        """They are views of its memory. The next such reply overwrites the one before, so what is in use is copied."""
        for reference in self._in_memory:
            if block := reference():
                block.data = bytes(block.data)
        self._in_memory = list(map(weakref.ref, results))


class Workers(ABC):
    def __init__(self, envs: Envs, flags: int) -> None:
        self.envs = envs
        self.by_id: dict[str, Worker] = {}
        self.flags = flags
        """For each request."""
        self.borrowed = False
        """The instance is somebody else's, which this client neither owns nor replaces."""
        self.least_limit = math.inf
        """A request of this many bytes fits any worker."""
        self._last_cuts: tuple[Any, ...] = _NO_CUTS

    @abstractmethod
    def transport(self) -> Transport: ...

    @abstractmethod
    def fill(self, envs: Sequence[EnvState]) -> object:
        """Gets an instance for each of `envs`."""

    def add(self, worker: Worker) -> None:
        self.by_id[worker.id], self._last_cuts = worker, _NO_CUTS
        self.least_limit = min(self.least_limit, worker.limit)

    def dissolve(self, worker: Worker) -> None:
        """Its instances are gone for good."""
        del self.by_id[worker.id]
        for env in worker.envs:
            env.worker = None

    @property
    def is_busy(self) -> bool:
        return any(worker.queue for worker in self.by_id.values())

    def split(self, blocks: Sequence[Block]) -> dict[Worker, bytes]:
        """Each worker's rows, as they travel."""
        pieces: list[tuple[Worker, bytes]] = []
        for block in blocks:
            form, workers, labels, cut = self._last_cuts
            if form != (block.code, block.rows, block.layout):
                form, workers, labels, cut = self._last_cuts = self._cuts(block)
            pieces += zip(workers, map(add, labels, cut(block.data)))
        parts = dict(pieces)
        return parts if len(parts) == len(pieces) else _joined(pieces)

    def _cuts(self, block: Block) -> tuple[Any, ...]:
        """Its form. For each run of rows that go to one worker: that, their label, and how to cut out their data."""
        workers, labels, spans, start, size = [], [], [], 0, len(block.data) // len(block.rows)
        for worker, run in itertools.groupby(block.rows, lambda row: self.envs[row].worker):
            rows = tuple(run)
            spans.append(slice(start, start := start + size * len(rows)))
            labels.append(pack_label(block.code, rows, block.layout, size * len(rows)))
            workers.append(worker)
        return (block.code, block.rows, block.layout), workers, labels, itemgetter(*spans, slice(0))


def _joined(pieces: list[tuple[Worker, bytes]]) -> dict[Worker, bytes]:
    own: dict[Worker, list[bytes]] = {}
    for worker, piece in pieces:
        own.setdefault(worker, []).append(piece)
    return {worker: b"".join(parts) for worker, parts in own.items()}
