"""What the daemon adds to asyncio: a clock that skips stops, background tasks, and a socket that never blocks."""

import asyncio
import socket
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from simd_client.wire import control

_TICK_SECONDS = 0.25
_STOP_NS = 600 * 10**6
"""A longer gap between two readings is taken for a stop. A frozen cgroup gets no signal to tell of one."""
_LONGEST_OUTBOX = 20_000


class RunningClock:
    """Time in which the daemon ran. A batch system may stop a job for hours, and that counts against no deadline."""

    def __init__(self) -> None:
        self._last = self._stopped = 0
        self._stops: deque[tuple[int, int]] = deque(maxlen=1000)

    def drive(self, loop: asyncio.AbstractEventLoop) -> None:
        """Makes this the clock of every timer and timeout in the loop."""

        def tick() -> None:
            loop.call_later(_TICK_SECONDS, tick)

        self._last = time.monotonic_ns()
        loop.time = lambda: (self.read(time.monotonic_ns()) - self._stopped) / 1e9  # type: ignore[method-assign]
        tick()

    def read(self, now: int) -> int:
        if self._last and now - self._last > _STOP_NS:
            self._stops.append((self._last, now))
            self._stopped += now - self._last
        self._last = now
        return now

    def stopped_since(self, since: int) -> int:
        """In nanoseconds, from a time by `time.monotonic_ns`."""
        return sum(end - max(start, since) for start, end in self._stops if end > since)

    def seconds_since(self, since: int) -> float:
        return (self.read(time.monotonic_ns()) - since - self.stopped_since(since)) / 1e9


clock = RunningClock()


class Tasks(set[asyncio.Task[Any]]):
    """Holds tasks while they run, which the loop does not."""

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self.discard)
        return task


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


async def until_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock)


class ControlSocket:
    """`simd_client.wire.control`, where neither a full socket nor a silent peer may block."""

    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[control.Message], None],
        on_close: Callable[[], object] = lambda: None,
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
                pass  # The peer's last messages are still to be read.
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
            control.close_all(fds)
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
