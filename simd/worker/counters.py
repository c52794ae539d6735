"""What the worker writes in its memory and the daemon reads, so that counting and timing cost a step no message."""

from __future__ import annotations

import os
from time import monotonic_ns
from typing import Any, NamedTuple

from simd_client.wire.memory import COUNTERS_OFFSET, STARTED

LATENCY_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
BOUNDS_NANOSECONDS = [int(bound * 1e9) for bound in LATENCY_BOUNDS]
RESETS, EPISODES, STEP_NANOSECONDS, FIRST_BUCKET = range(4)
CELLS = FIRST_BUCKET + len(LATENCY_BOUNDS) + 1

board: Any = {}
"""The cells that the daemon watches, once this process serves."""


def restart_deadline() -> None:
    board[STARTED] = monotonic_ns()


class Counts(NamedTuple):
    steps: int = 0
    resets: int = 0
    episodes: int = 0
    step_nanoseconds: int = 0
    latency_buckets: tuple[int, ...] = (0,) * (len(LATENCY_BOUNDS) + 1)

    def plus(self, other: Counts) -> Counts:
        buckets = tuple(map(sum, zip(self.latency_buckets, other.latency_buckets)))
        steps, nanoseconds = self.steps + other.steps, self.step_nanoseconds + other.step_nanoseconds
        return Counts(steps, self.resets + other.resets, self.episodes + other.episodes, nanoseconds, buckets)


def cells_of(cells: memoryview, place: int) -> memoryview:
    """One env's counters."""
    first = COUNTERS_OFFSET // 8 + place * CELLS
    return cells[first : first + CELLS]


def read_counts(memory_fd: int, places: range) -> Counts:
    """The sum over those envs."""
    raw = os.pread(memory_fd, 8 * CELLS * len(places), COUNTERS_OFFSET + 8 * CELLS * places.start)
    cells = memoryview(raw).cast("q").tolist()
    resets, episodes, nanoseconds, *buckets = (sum(cells[i::CELLS]) for i in range(CELLS))
    return Counts(sum(buckets), resets, episodes, nanoseconds, tuple(buckets))
