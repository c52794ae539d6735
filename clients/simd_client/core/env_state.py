"""A client's record of one env, which outlives any of its processes, and of one process."""

from __future__ import annotations

import numbers
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from simd_client.core.journal import Journal
from simd_client.wire.columns import Block, ReplyReader
from simd_client.wire.decoding import Sequence, plan_for
from simd_client.wire.simd_pb2 import Loss

if TYPE_CHECKING:
    from simd_client.core.calls import Request
    from simd_client.daemons.host import Host
    from simd_client.placement.lease import Lease


class Worker:
    """One process's envs. The daemon replaces the process, for as long as the instances last."""

    def __init__(self, envs: list[EnvState], ids: list[str], generation: int, host: Host, lease: Lease | None) -> None:
        self.id, self.host, self.lease, self.envs = ids[0], host, lease, envs
        self.rows = tuple(env.index for env in envs)
        self.generation = generation
        """Of the process that the journals describe, or will; 0 if that is not known."""
        self.is_new = True
        """The journals have yet to be run in this process."""
        self.queue: deque[tuple[Request, bytes]] = deque()
        """Requests, each with this worker's rows of it, packed. Only the first is under way."""
        self.limit: int = host.daemon["max_message_bytes"]
        self.replies = ReplyReader()
        self.older_results: list[weakref.ref[Block]] = []
        """Results in the part of its memory that the next reply may overwrite."""
        self.latest_results: list[weakref.ref[Block]] = []
        for env, instance_id in zip(envs, ids):
            env.worker, env.instance_id = self, instance_id

    def withdraw(self, first: int = 0) -> list[Request]:
        """Takes its own part of each request out of its queue, from that place on."""
        return [self.queue.pop()[0].part(self.rows) for _ in range(len(self.queue) - first)][::-1]


class EnvState:
    def __init__(self, index: int, journal: Journal) -> None:
        self.index, self.journal = index, journal
        self.instance_id: str | None = None
        self.description = ""
        """Of its latest instance, in base64."""
        self.worker: Worker | None = None
        """None while the env has no instance."""
        self.loss: Loss | None = None
        """Why there is no episode, until the next reset."""
        self.loss_is_told = False
        self.replaying: Loss | None = None
        """The loss that a replay is about to make good."""
        self.replayed: Block | None = None
        """The latest observation of that replay."""
        self.failed_replays = 0
        self.crash_report: bytes | None = None
        self.unready: str | None = None
        """Why it must be reset before it steps, though no process was lost."""
        self.over = False
        """Its episode has ended, or its reset has failed."""
        self.observed: Block | None = None
        """Holds the latest step's or reset's result."""
        self.seed: int | None = None
        self.reseeds = 0

    def note_seed(self, seed: Any) -> None:
        if seed is not None:
            usable = isinstance(seed, numbers.Integral) and int(seed) >= 0
            self.seed, self.reseeds = int(seed) if usable else None, 0

    def next_seed(self) -> int:
        """For after a loss: one that repeats no episode, yet follows from the seed that the user gave."""
        self.reseeds += 1
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.reseeds,))
        return int(sequence.generate_state(1)[0] >> 1)

    def observation(self) -> Any:
        """A copy of the latest."""
        assert self.observed
        root = plan_for(self.observed.layout).root
        assert isinstance(root, Sequence)
        return root.items[0].read(self.observed.data_of(self.index))
