"""The link between a worker and its client: a packet socket, and the worker's memory for what is too big for it.

The two ends take turns, one request and then its reply, so the memory needs no lock.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
from time import perf_counter

from simd_client.wire.columns import REQUEST
from simd_client.wire.encoding import Buffer
from simd_client.wire.memory import BEGUN, PARTIAL_REPLY_OFFSET, Memory

VERSION = 3
"""Of the link, the memory and the blocks. Client and daemon must agree on it."""

PACKET_BYTES = 32768
_REQUESTS = 0
# A small message is its own packet. Any other has an envelope: eight zeros, with which no message begins, then its
# region, the size of its bulk, and the size of its head if that lies behind the bulk.
_ENVELOPE = struct.Struct("<8xIII")
_ENVELOPE_BYTES = _ENVELOPE.size
_LONGEST_HEAD = PACKET_BYTES - _ENVELOPE_BYTES
_LEAST_BARE = bytes(7) + b"\1"
_SPIN_SECONDS = 0.002
_NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))
_STAMP = slice(REQUEST.size)


def wake_worker(clients_end: socket.socket) -> None:
    """From the daemon, which shares the client's end: a message waits on the worker's control socket."""
    with contextlib.suppress(OSError):  # The worker is gone, or has many rings to answer already.
        clients_end.send(bytes(_ENVELOPE_BYTES), socket.MSG_DONTWAIT | _NO_SIGPIPE)


def wrap(memory: Memory, region: int, head: bytes, bulk_size: int = 0, longest: int = _LONGEST_HEAD) -> bytes:
    """The packet for a message whose bulk, if it has any, is at the start of `region`."""
    if len(head) <= longest:
        return head if head >= _LEAST_BARE and not bulk_size else _ENVELOPE.pack(region, bulk_size, 0) + head
    memory.region(region)[bulk_size : bulk_size + len(head)] = head
    return _ENVELOPE.pack(region, bulk_size, len(head))


def _unwrap(memory: Memory, packet: bytes) -> tuple[bytes, Buffer]:
    if len(packet) < _ENVELOPE_BYTES:
        raise ConnectionResetError("the other end of the link is gone")
    index, bulk_size, head_size = _ENVELOPE.unpack_from(packet)
    if not (bulk_size or head_size):
        return packet[_ENVELOPE_BYTES:], b""
    try:
        region = memory.region(index)
    except IndexError:
        raise ConnectionResetError("the other end of the link sent something that is not a message") from None
    head = bytes(region[bulk_size : bulk_size + head_size]) if head_size else packet[_ENVELOPE_BYTES:]
    return head, region[:bulk_size]


def write_partial_reply(memory: Memory, region: int, head: bytes, bulk_size: int) -> None:
    """Leaves the part of a reply that is ready where the client can find it, should the worker end before the rest."""
    envelope = wrap(memory, region, head, bulk_size, longest=-1)
    memory.board[PARTIAL_REPLY_OFFSET : PARTIAL_REPLY_OFFSET + _ENVELOPE_BYTES] = envelope


def read_partial_reply(memory: Memory) -> tuple[bytes, Buffer]:
    return _unwrap(memory, memory.board[PARTIAL_REPLY_OFFSET : PARTIAL_REPLY_OFFSET + _ENVELOPE_BYTES])


class Link:
    """One end. It takes over the descriptor."""

    def __init__(self, fd: int, memory: Memory) -> None:
        self.socket, self._memory = socket.socket(fileno=fd), memory
        self._board, self._send = memory.board, self.socket.send
        self.socket.setblocking(True)  # Also undoes socket.setdefaulttimeout().
        watch = select.poll()
        watch.register(self.socket, select.POLLIN)
        self._ready = watch.poll
        self._misses = self._skips = 0

    def ask(self, request: bytes) -> None:
        """The board shows the daemon that a reply is owed, even if the worker never wakes. Its number is not 0."""
        self._board[_STAMP] = request[_STAMP]
        self._send(request if len(request) <= _LONGEST_HEAD else wrap(self._memory, _REQUESTS, request), _NO_SIGPIPE)

    def last_begun(self) -> int:
        """The number of the latest request that the worker has begun."""
        return int.from_bytes(self._board[8 * BEGUN : 8 * BEGUN + 8], "little")

    def send(self, packet: bytes) -> None:
        self._send(packet, _NO_SIGPIPE)

    def open(self, packet: bytes) -> tuple[bytes, Buffer]:
        """A message's head, which is empty from `wake_worker`, and its bulk, which is a view of the memory."""
        return (packet, b"") if packet >= _LEAST_BARE else _unwrap(self._memory, packet)

    def spin(self) -> None:
        """Watches for the next packet for a moment, since waking a sleeping core can cost more than a step.

        While the other end keeps being slower than that, this tries less and less often.
        """
        if self._skips:
            self._skips -= 1
            return
        give_up = perf_counter() + _SPIN_SECONDS
        while not self._ready(0):
            if perf_counter() > give_up:
                self._misses = min(self._misses + 1, 8)
                self._skips = 2**self._misses - 2
                return
            os.sched_yield()
        self._misses = 0

    def set_patience(self, seconds: float) -> None:
        """How long the socket blocks before it raises BlockingIOError. Python's own timeout costs a poll."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(seconds * 1e6)))
