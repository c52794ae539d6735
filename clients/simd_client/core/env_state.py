"""A client's record of each env, which outlives any of its processes.

    READY -> REPLAYING -> READY                  a process was lost, and the journal holds the episode
    READY -> LOST_UNTOLD -> LOST -> READY        the episode went with it; a reset ends that
    any   -> NEEDS_RESET -> READY                Ctrl-C, a fork or a copy

An ordinary step changes no condition. Whether an episode is over is read from the env's latest result.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, List, NamedTuple

import numpy as np

from simd_client.core.journal import Journal
from simd_client.wire.columns import Block
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.ops import ENDED
from simd_client.wire.simd_pb2 import Loss

if TYPE_CHECKING:
    from simd_client.core.workers import Worker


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


_SET_BACK = {Condition.READY, Condition.LOST_UNTOLD, Condition.NEEDS_RESET}
TRANSITIONS = {
    Condition.READY: {*_SET_BACK, Condition.REPLAYING},
    Condition.REPLAYING: {*_SET_BACK, Condition.REPLAYING},
    Condition.LOST_UNTOLD: {*_SET_BACK, Condition.LOST},
    Condition.LOST: {*_SET_BACK, Condition.LOST},
    Condition.NEEDS_RESET: {*_SET_BACK, Condition.LOST},
}


class Setback(NamedTuple):
    """Why an env is not READY."""

    loss: Loss | None = None
    why_reset: str = ""
    difference: str = ""
    """Where a replay first differed."""
    crash_report: bytes | None = None
    failed_replays: int = 0


_NO_SETBACK = Setback()


class Envs(List["EnvState"]):
    """All of a session's, by row."""

    def __init__(self, journals: Iterable[Journal], permission: Permission = PLAIN) -> None:
        self.latest: dict[int, Block] = {}
        """What holds each env's latest step or reset. A whole block is entered at once."""
        self.unfit: set[int] = set()
        """The rows that may need something before a call: a reset, an instance, or their journal run."""
        self.permission = permission
        """Whether objects cross whole."""
        super().__init__(EnvState(row, journal, self) for row, journal in enumerate(journals))


class EnvState:
    def __init__(self, index: int, journal: Journal, envs: Envs) -> None:
        self.index, self.journal, self._envs, self._latest = index, journal, envs, envs.latest
        self.instance_id: str | None = None
        self.description = ""
        """Of its latest instance, in base64."""
        self.worker: Worker | None = None
        """None while the env has no instance."""
        self.condition, self.setback = Condition.READY, _NO_SETBACK
        self.seed: int | None = None
        self.reseeds = 0
        self.left_out: list[str] = []
        """What its latest process may lack of the one before: the attributes that could not be carried."""
        envs.unfit.add(index)

    def become(self, condition: Condition, setback: Setback = _NO_SETBACK) -> None:
        """The only writer of `condition` and `setback`."""
        assert condition in TRANSITIONS[self.condition], f"{self.condition} cannot become {condition}"
        if condition is not Condition.READY:
            self._envs.unfit.add(self.index)
        self.condition, self.setback = condition, setback

    @property
    def permission(self) -> Permission:
        return self._envs.permission

    @property
    def is_fit(self) -> bool:
        return self.condition is Condition.READY and self.worker is not None and not self.worker.is_new

    @property
    def loss(self) -> Loss | None:
        """Why there is no episode, until the next reset."""
        return None if self.condition is Condition.REPLAYING else self.setback.loss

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
