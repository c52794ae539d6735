"""A client's record of each env, which outlives any of its processes.

    READY -> REPLAYING -> READY                  a process was lost, and the journal holds the episode
    READY -> LOST_UNTOLD -> LOST -> READY        the episode went with it; a reset ends that
    any   -> NEEDS_RESET -> READY                Ctrl-C, a fork or a copy

An ordinary step changes no condition. Whether an episode is over is read from the env's latest result.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, List, NamedTuple

import numpy as np

from simd_client.core.call_log import CallLog
from simd_client.core.journal import Journal, Route
from simd_client.wire.columns import Block
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.ops import ENDED
from simd_client.wire.simd_pb2 import Loss


class Condition(Enum):
    READY = auto()
    """It takes any call as it is."""
    REPLAYING = auto()
    """Its episode is to be replayed in a new process before its next call."""
    LOST_UNTOLD = auto()
    """Its episode went with a process, and the caller has yet to hear of it."""
    LOST = auto()
    NEEDS_RESET = auto()
    """Nobody knows where in its episode it is."""


_FROM_ANY = {Condition.READY, Condition.LOST_UNTOLD, Condition.NEEDS_RESET}


@dataclass
class Plan:
    """How an episode is to be replayed."""

    routes: list[Route]
    """Those that have not failed. The first is being tried."""
    drops_leaks: bool = False
    failures: list[str] = field(default_factory=list)
    tries: int = 0
    infos: dict[str, int] = field(default_factory=dict)
    """Where the infos differed in the route's latest try."""


class Problem(NamedTuple):
    """Why an env is not READY."""

    loss: Loss | None = None
    why_reset: str = ""
    difference: str = ""
    """Where a replay first differed."""
    crash_report: bytes | None = None
    failed_replays: int = 0
    plan: Plan | None = None


_NO_PROBLEM = Problem()


class Envs(List["EnvState"]):
    """All of a session's, by row."""

    def __init__(self, journals: Iterable[Journal], permission: Permission = PLAIN, log: CallLog | None = None) -> None:
        self.log = log
        self.noise: set[str] = set()
        """The keys of infos that have been seen to differ between two replays."""
        self.episode_methods: set[str] = set()
        """Those that the env declares to leave nothing behind for later episodes."""
        self.latest: dict[int, Block] = {}
        """What holds each env's latest step or reset. A block is entered at once."""
        self.unready: set[int] = set()
        """The rows that may need something before a call: a reset, an instance, or their journal run."""
        self.permission = permission
        """Whether objects are pickled."""
        super().__init__(EnvState(row, journal, self) for row, journal in enumerate(journals))


class EnvState:
    def __init__(self, index: int, journal: Journal, envs: Envs) -> None:
        self.index, self.journal, self._envs, self._latest = index, journal, envs, envs.latest
        self.instance_id: str | None = None
        self.description = ""
        """Of its latest instance, in base64."""
        self.worker: Any = None
        """Its `calls.Worker`, or None while the env has no instance."""
        self.condition, self.problem = Condition.READY, _NO_PROBLEM
        self.seed: int | None = None
        self.reseeds = self.losses = 0
        self.left_out: list[str] = []
        """What its latest process may lack of the one before: the attributes that could not be carried."""
        self.untold: Exception | None = None
        """What its next call raises, in place of being made."""
        envs.unready.add(index)

    def become(self, condition: Condition, problem: Problem = _NO_PROBLEM) -> None:
        """The only writer of `condition` and `problem`."""
        is_allowed = condition in _FROM_ANY or (condition is Condition.REPLAYING) == self.has_episode
        assert is_allowed, f"{self.condition} cannot become {condition}"
        if condition is not Condition.READY:
            self._envs.unready.add(self.index)
        self.condition, self.problem = condition, problem

    @property
    def permission(self) -> Permission:
        return self._envs.permission

    @property
    def has_episode(self) -> bool:
        return self.condition in (Condition.READY, Condition.REPLAYING)

    @property
    def is_ready(self) -> bool:
        has_process = self.worker is not None and not self.worker.is_new
        return self.condition is Condition.READY and has_process and not self.untold

    @property
    def loss(self) -> Loss | None:
        """Why there is no episode, until the next reset."""
        return None if self.condition is Condition.REPLAYING else self.problem.loss

    @property
    def observed(self) -> Block | None:
        """Holds the latest step's or reset's result."""
        block = self._latest.get(self.index)
        return block if block and block.layout else None

    @property
    def over(self) -> bool:
        """Its episode has ended, or its reset has failed."""
        return self.index in self._latest and self._latest[self.index].code == ENDED

    def observation(self) -> Any:
        """A copy of the latest."""
        assert self.observed
        return self.observed.only(self.index).values(self.permission)[0][0]

    def end_episode(self) -> None:
        """Though no step ended it. The latest observation stays."""
        last = self.observed
        kept = (last.layout, bytes(last.data_of(self.index))) if last else (b"", b"")
        self._latest[self.index] = Block(ENDED, (self.index,), *kept)

    def note_seed(self, seed: Any) -> None:
        if seed is not None:
            usable = isinstance(seed, numbers.Integral) and int(seed) >= 0
            self.seed, self.reseeds = int(seed) if usable else None, 0

    def next_seed(self) -> int:
        """For after a loss: one that repeats no episode, yet follows from the seed that the user gave."""
        self.reseeds += 1
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.reseeds,))
        return int(sequence.generate_state(1)[0] >> 1)

    def next_global_seeds(self, first: list[str]) -> list[str]:
        """Likewise for its process's three global generators, from the seeds that those began with."""
        self.losses += 1
        return [f"{first[n % len(first)]} {n} {self.index} {self.losses} {self.reseeds}" for n in range(3)]
