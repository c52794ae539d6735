"""Control messages over a Unix packet socket: one JSON object each, with descriptors if need be."""

from __future__ import annotations

import array
import contextlib
import hashlib
import json
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any, Dict

from simd_client.wire import linux

Message = Dict[str, Any]

_INLINE_BYTES = 32768
_MAX_FDS = 8
_SPILLED = b"@"  # The JSON is in the last descriptor.


def send(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    with contextlib.ExitStack() as stack:
        if len(body) > _INLINE_BYTES:
            spill = stack.enter_context(open(linux.memfd_create("simd-mail"), "wb"))
            spill.write(body)
            spill.flush()
            body, fds = _SPILLED, [*fds, spill.fileno()]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        sock.sendmsg([body], rights, socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, trusted: bool = True) -> tuple[Message, list[int]]:
    """The next message and its descriptors. A sender that is not `trusted` may pass none."""
    room = socket.CMSG_SPACE(4 * _MAX_FDS) if trusted else 0
    try:
        body, rights, flags, _ = sock.recvmsg(_INLINE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionResetError:  # The other end left a message unread. Linux says so once, ahead of its last ones.
        body, rights, flags, _ = sock.recvmsg(_INLINE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, raw in rights for fd in array.array("i", raw)]
    if flags & socket.MSG_CTRUNC:
        close_all(fds)
        raise OSError("descriptors were dropped: too many open files (see `ulimit -n`)")
    if not body:
        raise ConnectionResetError("the other end is gone")
    if body == _SPILLED and fds:
        with open(fds.pop(), "rb") as spill:
            spill.seek(0)
            body = spill.read()
    try:
        return dict(json.loads(body)), fds
    except (ValueError, TypeError, RecursionError):
        close_all(fds)
        raise ConnectionResetError("the other end sent something that is not a message") from None


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A name for `path` that fits in the 107 bytes of a Unix socket address."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def socket_address(secret: str) -> str:
    """Abstract, so it leaves no file. Any user can list it, so it does not give the secret away."""
    return f"\0simd-debugger-{hashlib.sha256(secret.encode()).hexdigest()[:32]}"
