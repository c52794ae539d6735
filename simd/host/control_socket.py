"""`simd_client.wire.control` on the event loop, where neither a full socket nor a silent peer may block."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

from simd_client.wire import control

_LONGEST_OUTBOX = 20_000


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class ControlSocket:
    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[control.Message], None],
        on_close: Callable[[], None] = lambda: None,
        trusted: bool = True,
    ) -> None:
        self._socket, self._on_message, self._on_close, self._trusted = sock, on_message, on_close, trusted
        self._outbox: deque[tuple[control.Message, Sequence[int]]] = deque()
        self._loop = asyncio.get_running_loop()
        self.closed = False
        sock.setblocking(False)
        self._loop.add_reader(sock, self.read)

    def send(self, message: control.Message, fds: Sequence[int] = ()) -> None:
        """Takes over `fds`."""
        if self.closed:
            control.close_all(fds)
            return
        self._outbox.append((message, fds))
        if len(self._outbox) > _LONGEST_OUTBOX:
            self.close()
        elif len(self._outbox) == 1:
            self._flush()

    def _flush(self) -> None:
        while self._outbox:
            try:
                control.send(self._socket, *self._outbox[0])
            except BlockingIOError:
                self._loop.add_writer(self._socket, self._flush)
                return
            except ConnectionError:
                pass  # The peer's last words are still to be read.
            except OSError:
                self.close()
                return
            control.close_all(self._outbox.popleft()[1])
        self._loop.remove_writer(self._socket)

    def read(self) -> None:
        """Handles what has arrived."""
        for _ in range(64):
            if self.closed:
                return
            try:
                message, fds = control.receive(self._socket, self._trusted)
            except BlockingIOError:
                return
            except OSError:
                self.close()
                return
            for fd in fds:
                os.close(fd)
            self._on_message(message)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        while self._outbox:
            control.close_all(self._outbox.popleft()[1])
        self._on_close()
