"""A page of counters that the worker writes and the daemon reads, so that counting costs a step no message."""

from __future__ import annotations

import mmap
import os
import struct
from typing import NamedTuple

LATENCY_BOUNDS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
OP, STEPS, RESETS, EPISODES, STEP_NANOSECONDS, FIRST_BUCKET = range(6)
_PAGE = struct.Struct(f"{FIRST_BUCKET + len(LATENCY_BOUNDS) + 1}q")


class Counts(NamedTuple):
    op: int = 0
    """The call that the worker is in, or 0."""
    steps: int = 0
    resets: int = 0
    episodes: int = 0
    step_nanoseconds: int = 0
    latency_buckets: tuple[int, ...] = (0,) * (len(LATENCY_BOUNDS) + 1)

    def plus(self, other: Counts) -> Counts:
        buckets = tuple(map(sum, zip(self.latency_buckets, other.latency_buckets)))
        steps, nanoseconds = self.steps + other.steps, self.step_nanoseconds + other.step_nanoseconds
        return Counts(0, steps, self.resets + other.resets, self.episodes + other.episodes, nanoseconds, buckets)


def create_page() -> int:
    fd = os.memfd_create("simd-counters")
    os.ftruncate(fd, _PAGE.size)
    return fd


def map_page(fd: int) -> memoryview:
    return memoryview(mmap.mmap(fd, _PAGE.size)).cast("q")


def read_page(fd: int) -> Counts:
    op, steps, resets, episodes, nanoseconds, *buckets = _PAGE.unpack(os.pread(fd, _PAGE.size, 0))
    return Counts(op, steps, resets, episodes, nanoseconds, tuple(buckets))
