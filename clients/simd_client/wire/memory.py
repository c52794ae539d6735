"""The sealed memfd that a worker shares with its client and with the daemon. It lasts as long as the process.

board      who is doing what, so that the daemon can keep deadlines without a message; then the counters
requests   those that are too large for a packet
replies    two regions, used in turn, so that the latest frames stay readable while the next are written
"""

from __future__ import annotations

import mmap
import os
import struct
from typing import NamedTuple

from simd_client.wire import linux
from simd_client.wire.limits import ENVELOPE_BYTES

# The board is the start of the client's latest request, and then the worker's cells, of 8 bytes each.
ASKED, _, BEGUN, ANSWERED, OP, PLACE, STARTED, PARTIAL_REPLY = range(8)
_BOARD = struct.Struct("<QfBBxx6q")  # It begins with a request's header.
PARTIAL_REPLY_OFFSET = _BOARD.size
COUNTERS_OFFSET, REGIONS_OFFSET = 4096, 2**20
_LARGEST_REGION = 2**31 - 2**21  # A gRPC message holds no more.


class Board(NamedTuple):
    asked: int
    """The number of the client's latest request."""
    timeout: float
    flags: int
    asked_op: int
    begun: int
    answered: int
    op: int
    """Of the call that the worker is in, or 0."""
    place: int
    """Which of the process's envs that call is to."""
    started: int
    """When it began, by `time.monotonic_ns`."""
    partial_reply: int
    """The request of which the worker has left part of the reply."""


BLANK_BOARD = Board._make(_BOARD.unpack(bytes(_BOARD.size)))


def create_memory(limit: int, envs: int) -> int:
    """`limit` bounds one value."""
    region = min(limit * min(2 * envs, 8) + ENVELOPE_BYTES, _LARGEST_REGION) // 64 * 64
    # Pages are taken only as they are touched, and not from /dev/shm, which containers keep small.
    fd = linux.memfd_create("simd-link")
    try:
        os.ftruncate(fd, REGIONS_OFFSET + 3 * region)
        # Otherwise one end could shrink it, and the other would die of SIGBUS.
        linux.seal_size(fd)
    except OSError:
        os.close(fd)
        raise
    return fd


def read_board(fd: int) -> Board:
    return Board._make(_BOARD.unpack(os.pread(fd, _BOARD.size, 0)))


def map_cells(fd: int) -> memoryview:
    """The board and the counters, for the worker to write."""
    return memoryview(mmap.mmap(fd, REGIONS_OFFSET)).cast("q")


class Memory:
    """Maps the regions only once they are needed, since `ulimit -v` counts them. A view keeps the mapping."""

    def __init__(self, fd: int) -> None:
        self.board = mmap.mmap(fd, COUNTERS_OFFSET)
        self._regions: list[memoryview] = []

    def region(self, index: int) -> memoryview:
        if not self._regions:
            self.board.resize(self.board.size())
            whole, size = memoryview(self.board)[REGIONS_OFFSET:], (len(self.board) - REGIONS_OFFSET) // 3
            self._regions = [whole[start : start + size] for start in (0, size, 2 * size)]
        return self._regions[index]
