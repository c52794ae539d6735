"""The trainer's terminal, shared with its envs: for what they print, and for a debugger that stops in one."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import socket
import sys
import threading
from typing import TextIO

from simd_client.text import printable
from simd_client.wire import control
from simd_client.wire.control import socket_address

_PIECE = select.PIPE_BUF // 4 if hasattr(select, "PIPE_BUF") else 1024  # In characters, of up to 4 bytes each.
_PATIENCE_MILLISECONDS = 20


def show(row: int, stream: str, text: str) -> None:
    """What a stuck terminal or a full pipe cannot take is dropped. `simd logs` still has it."""
    out = sys.stderr if stream == "stderr" else sys.stdout
    marked = "".join(f"[env {row}] {line}\n" for line in printable(text).splitlines())
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed, or None.
        for start in range(0, len(marked), _PIECE):
            if not _has_room(out):
                break
            out.write(marked[start : start + _PIECE])
            out.flush()


def _has_room(out: TextIO) -> bool:
    try:
        watch = select.poll()
        watch.register(out.fileno(), select.POLLOUT)
    except (AttributeError, OSError):  # Such as a notebook's.
        return True
    return bool(watch.poll(_PATIENCE_MILLISECONDS))


class Debuggers:
    """One socket for the whole program. It has no thread: whoever waits for a worker looks at it."""

    def __init__(self) -> None:
        self._secret, self._lock = secrets.token_hex(16), threading.Lock()
        self._listener: socket.socket | None = None

    def invitation(self) -> str:
        with self._lock if self._listener is None else contextlib.nullcontext():
            if self._listener is None and sys.platform == "linux":
                listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
                listener.bind(socket_address(self._secret))
                listener.listen(socket.SOMAXCONN)
                self._listener = listener
        return self._secret

    def attend(self) -> None:
        """Talks to each debugger that is waiting, until its env has finished the call."""
        if self._listener and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):  # None is waiting any more.
                    while True:
                        with self._listener.accept()[0] as worker, contextlib.suppress(OSError):
                            self._converse(worker)
            finally:
                self._lock.release()

    def _converse(self, worker: socket.socket) -> None:
        worker.settimeout(1.0)
        greeting = control.receive(worker, trusted=False)[0]
        if not secrets.compare_digest(str(greeting.get("secret")).encode(errors="replace"), self._secret.encode()):
            return
        worker.settimeout(None)
        print(f"[simd] {printable(greeting['who'])} is in the debugger, and its deadlines wait", flush=True)
        unfinished = ""
        while True:
            message = control.receive(worker, trusted=False)[0]
            lines, newline, unfinished = (unfinished + printable(message["text"])).rpartition("\n")
            print(lines, end=newline, flush=True)
            if message["asks"]:
                control.send(worker, {"line": _read_line(unfinished)})
                unfinished = ""

    def leave_to_parent(self) -> None:
        if self._listener:
            self._listener.close()
        self.__init__()  # type: ignore[misc]


def _read_line(prompt: str) -> str:
    try:
        return input(prompt) + "\n"
    except (EOFError, OSError, RuntimeError, ValueError):  # There is no input, which makes the debugger quit.
        return ""


debuggers = Debuggers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=debuggers.leave_to_parent)
