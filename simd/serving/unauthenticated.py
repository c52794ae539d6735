"""Accepts connections, and bounds those that have not shown the token. Each listener has its own slots."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from simd.host.event_loop import Tasks

MOST_UNAUTHENTICATED = 256
HANDSHAKE_SECONDS = 10.0
"""For TLS, gRPC's greeting, or the token on the Unix socket."""
STALL_SECONDS = 15.0
"""For the next HTTP request that shows the token, on a connection that holds no lease."""
# So that a burst of real clients does not push out its own first members.
_GRACE_SECONDS = 0.25


class Slot:
    """A connection holds one until it has shown the token, or has ended."""

    def __init__(self, sock: socket.socket, slots: dict["Slot", None]) -> None:
        self._socket, self._slots = sock, slots
        self.issued = time.monotonic()
        slots[self] = None

    def release(self) -> None:
        self._slots.pop(self, None)

    def evict(self) -> None:
        self.release()
        with contextlib.suppress(OSError):  # Whatever reads the socket then finds its end, and closes it.
            self._socket.shutdown(socket.SHUT_RDWR)


@contextlib.asynccontextmanager
async def accepting(
    listener: socket.socket, serve: Callable[[socket.socket, Slot], Coroutine[Any, Any, None]]
) -> AsyncIterator[None]:
    """Runs `serve` as a task for each connection. Those that still run at the end are cancelled."""
    tasks = Tasks()
    tasks.start(_accept(listener, lambda sock, slot: tasks.start(serve(sock, slot))))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _accept(listener: socket.socket, greet: Callable[[socket.socket, Slot], object]) -> None:
    """The oldest gives way: turning the newest away would let anyone lock the real clients out."""
    slots: dict[Slot, None] = {}
    listener.setblocking(False)
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of descriptors, for now.
            await asyncio.sleep(0.1)
            continue
        while len(slots) >= MOST_UNAUTHENTICATED:
            oldest = next(iter(slots))
            if time.monotonic() - oldest.issued >= _GRACE_SECONDS:
                oldest.evict()
            else:
                await asyncio.sleep(0.01)
        greet(sock, Slot(sock, slots))
        await asyncio.sleep(0)
