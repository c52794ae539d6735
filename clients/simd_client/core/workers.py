"""The processes that a session's envs run in, and which rows of a call go to which."""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from operator import add, itemgetter
from typing import Any

from simd_client.core.calls import Request
from simd_client.core.env_state import Envs, EnvState
from simd_client.transport import Transport
from simd_client.wire.columns import Block, ReplyReader, pack_label

_NO_CUTS = (None,) * 4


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
        self.is_restoring = self.is_spoiled = False
        """It has run a part of them; that went wrong, so it has to be replaced."""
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

    def neighbours(self, worker: Worker) -> list[Worker]:
        """The other workers of its daemon."""
        return [other for other in self.by_id.values() if other is not worker and other.daemon_id == worker.daemon_id]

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
