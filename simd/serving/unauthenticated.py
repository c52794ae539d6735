"""Accepts connections, and bounds those that have not shown the token. Each listener has its own slots."""

import asyncio
import contextlib
import functools
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from simd.host.event_loop import Tasks, until_readable

MOST_UNAUTHENTICATED = 256
HANDSHAKE_SECONDS = 10.0
"""For TLS, gRPC's greeting, or the token on the Unix socket."""
STALL_SECONDS = 15.0
"""For the next HTTP request that shows the token, on a connection that holds no lease."""
# So that a burst of real clients does not push out its own first members.
_GRACE_SECONDS = 0.25

FreeSlot = Callable[[], object]
"""A connection calls this once it has shown the token, or has ended."""
_Serve = Callable[[socket.socket, FreeSlot], Coroutine[Any, Any, None]]


@contextlib.asynccontextmanager
async def accepting(listener: socket.socket, serve: _Serve) -> AsyncIterator[None]:
    """Runs `serve` as a task for each connection. Those that still run at the end are cancelled."""
    tasks = Tasks()
    tasks.start(_accept(listener, serve, tasks))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _accept(listener: socket.socket, serve: _Serve, tasks: Tasks) -> None:
    """The oldest gives way: turning the newest away would let anyone lock the real clients out."""
    held_since: dict[socket.socket, float] = {}
    listener.setblocking(False)
    while True:
        await until_readable(listener)  # asyncio's own `sock_accept` fails if it is cancelled as a connection comes.
        try:
            sock, _ = listener.accept()
        except OSError:  # Out of descriptors, for now.
            await asyncio.sleep(0.1)
            continue
        sock.setblocking(False)
        while len(held_since) >= MOST_UNAUTHENTICATED:
            oldest = next(iter(held_since))
            if time.monotonic() - held_since[oldest] < _GRACE_SECONDS:
                await asyncio.sleep(0.01)
            else:
                del held_since[oldest]
                with contextlib.suppress(OSError):  # Whatever reads the socket then finds its end, and closes it.
                    oldest.shutdown(socket.SHUT_RDWR)
        held_since[sock] = time.monotonic()
        tasks.start(serve(sock, functools.partial(held_since.pop, sock, None)))
