"""The link between a worker and its client: a packet socket, and shared memory for what is too big for it.

The two ends take turns, one request and then its reply, so the shared memory needs no lock. Its first half
holds only observations. The latest one therefore stays readable, without a copy, until the next replaces it.
"""

from __future__ import annotations

import mmap
import os
import socket
import struct
from collections.abc import Sequence

from simd_client.wire.encoding import Buffer
from simd_client.wire.limits import too_large

# A request's code is its Op. A reply's code is one of these.
RESULT, EPISODE_OVER, ERROR = 0, 1, 2

_HEADER = struct.Struct("<BIII")  # code, layout size, data size, offset in shared memory
_HEADER_BYTES = _HEADER.size
_INLINE_BYTES = 16384
_INLINE = 0xFFFFFFFF
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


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


class Link:
    """One end. It takes over both descriptors."""

    def __init__(self, socket_fd: int, memory_fd: int) -> None:
        self.socket = socket.socket(fileno=socket_fd)
        self.socket.setblocking(True)  # Also undoes socket.setdefaulttimeout().
        self.limit = os.fstat(memory_fd).st_size // 2
        self._memory_fd: int | None = memory_fd
        self._memory = memoryview(b"")

    def send(self, code: int, layout: bytes, parts: Sequence[Buffer], observation: bool = False) -> None:
        size = sum(map(len, parts))
        total = len(layout) + size
        if total <= _INLINE_BYTES:
            header = _HEADER.pack(code, len(layout), size, _INLINE)
            self.socket.send(b"".join((header, layout, *parts)), _NO_SIGPIPE)
            return
        if total > self.limit:
            raise too_large(total, self.limit)
        memory = self._shared()
        offset = position = 0 if observation else self.limit
        for part in (*parts, layout):  # Data first, where it is aligned.
            memory[position : position + len(part)] = part
            position += len(part)
        self.socket.send(_HEADER.pack(code, len(layout), size, offset), _NO_SIGPIPE)

    def receive(self, flags: int = 0) -> tuple[int, bytes, Buffer]:
        """The next code, layout and data. Large data is a view of the shared memory."""
        packet = self.socket.recv(_HEADER_BYTES + _INLINE_BYTES, flags)
        if len(packet) < _HEADER_BYTES:
            raise ConnectionResetError("the other end of the link is gone")
        code, layout_size, size, offset = _HEADER.unpack_from(packet)
        if offset == _INLINE:
            split = _HEADER_BYTES + layout_size
            return code, packet[_HEADER_BYTES:split], packet[split:]
        memory, split = self._shared(), offset + size
        return code, bytes(memory[split : split + layout_size]), memory[offset:split]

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
