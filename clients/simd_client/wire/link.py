"""The link between a worker and its client: a packet socket, and shared memory for what is too big for it.

The two ends take turns, one request and then its reply, so the shared memory needs no lock. Its first half
holds only observations. The latest one therefore stays readable, without a copy, until the next replaces it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import socket
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from simd_client.wire.encoding import Buffer
from simd_client.wire.limits import too_large

# A request's code is its Op. A reply's code is one of these.
RESULT, EPISODE_OVER, ERROR = 0, 1, 2
# Added to an Op: there is a core for each process, so the worker may linger for the next request.
LINGER = 128
# From the daemon, which shares the client's end: a message waits on the worker's control socket.
DOORBELL = 127

_HEADER = struct.Struct("<BIII")  # code, layout size, data size, offset in shared memory
_HEADER_BYTES = _HEADER.size
_INLINE_BYTES = 16384
PACKET_BYTES = _HEADER_BYTES + _INLINE_BYTES
_INLINE = 0xFFFFFFFF
_LINGER_SECONDS = 0.0004
_pack_header, _unpack_header = _HEADER.pack, _HEADER.unpack_from
NO_SIGPIPE = int(getattr(socket, "MSG_NOSIGNAL", 0))


def create_link(limit: int) -> tuple[int, int, int]:
    """Descriptors for both ends' sockets, and for the memory that they share."""
    import fcntl

    # Pages are taken only as they are touched, and not from /dev/shm, which containers keep small.
    memory = os.memfd_create("simd-link", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(memory, 2 * limit)
        # Otherwise one end could shrink it, and the other would die of SIGBUS.
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    except OSError:
        os.close(memory)
        raise
    return one.detach(), other.detach(), memory


def packet_head(code: int, layout: bytes, size: int) -> bytes | None:
    """What comes before `size` bytes of data in a packet; None if they need the shared memory."""
    return _pack_header(code, len(layout), size, _INLINE) + layout if len(layout) + size <= _INLINE_BYTES else None


class Table(NamedTuple):
    """Values of one layout: each row holds one's data, from `offset` on."""

    layout: bytes
    rows: Sequence[Buffer]
    offset: int


def ring_doorbell(clients_end: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The worker is gone, or has many rings to answer already.
        clients_end.send(_pack_header(DOORBELL, 0, 0, _INLINE), socket.MSG_DONTWAIT | NO_SIGPIPE)


class Link:
    """One end. It takes over both descriptors."""

    def __init__(self, socket_fd: int, memory_fd: int) -> None:
        self.socket = socket.socket(fileno=socket_fd)
        self.socket.setblocking(True)  # Also undoes socket.setdefaulttimeout().
        self.limit = os.fstat(memory_fd).st_size // 2
        self._memory_fd: int | None = memory_fd
        self._memory = memoryview(b"")
        watch = select.poll()
        watch.register(self.socket, select.POLLIN)
        self._ready = watch.poll
        self._misses = self._skips = 0

    def send(self, code: int, layout: bytes, data: bytes) -> None:
        head = packet_head(code, layout, len(data))
        if head is None:
            self.send_parts(code, layout, (data,))
        else:
            self.socket.send(head + data, NO_SIGPIPE)

    def send_parts(self, code: int, layout: bytes, parts: Sequence[Buffer], observation: bool = False) -> None:
        size = sum(map(len, parts))
        if len(layout) + size <= _INLINE_BYTES:
            self.send(code, layout, b"".join(parts))
            return
        if len(layout) + size > self.limit:
            raise too_large(len(layout) + size, self.limit)
        memory = self._shared()
        offset = position = 0 if observation else self.limit
        for part in (*parts, layout):  # Data first, where it is aligned.
            memory[position : position + len(part)] = part
            position += len(part)
        self.socket.send(_pack_header(code, len(layout), size, offset), NO_SIGPIPE)

    def parse(self, packet: bytes) -> tuple[int, bytes, Buffer]:
        """Its code, layout and data. Large data is a view of the shared memory."""
        if len(packet) < _HEADER_BYTES:
            raise ConnectionResetError("the other end of the link is gone")
        code, layout_size, size, offset = _unpack_header(packet)
        if offset == _INLINE:
            split = _HEADER_BYTES + layout_size
            return code, packet[_HEADER_BYTES:split], packet[split:]
        memory, split = self._shared(), offset + size
        return code, bytes(memory[split : split + layout_size]), memory[offset:split]

    def linger(self) -> None:
        """Watches for the next packet for a moment, since waking a sleeping core can cost more than a step.

        While the other end keeps being slower than that, this tries less and less often.
        """
        if self._skips:
            self._skips -= 1
            return
        give_up = perf_counter() + _LINGER_SECONDS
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

    def close(self) -> None:
        self.socket.close()
        self._close_memory_fd()
        self._memory = memoryview(b"")  # The mapping ends with its last view.

    def _shared(self) -> memoryview:
        if self._memory_fd is not None:
            self._memory = memoryview(mmap.mmap(self._memory_fd, 0))
            self._close_memory_fd()
        return self._memory

    def _close_memory_fd(self) -> None:
        fd, self._memory_fd = self._memory_fd, None
        if fd is not None:
            os.close(fd)
