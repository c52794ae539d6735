"""Accepts connections, and bounds those that have not shown the token. Each listener has its own places."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import NoReturn

MOST_STRANGERS = 256
# So that a burst of real clients does not push out its own first members.
_GRACE_SECONDS = 0.25


class Pass:
    """A stranger's place. It is handed in once the token is shown, or the connection ends."""

    def __init__(self, sock: socket.socket, places: dict["Pass", None]) -> None:
        self._socket, self._places = sock, places
        self.issued = time.monotonic()
        places[self] = None

    def hand_in(self) -> None:
        self._places.pop(self, None)

    def revoke(self) -> None:
        self.hand_in()
        with contextlib.suppress(OSError):  # Whatever reads the socket then finds its end, and closes it.
            self._socket.shutdown(socket.SHUT_RDWR)


async def accept_strangers(listener: socket.socket, greet: Callable[[socket.socket, Pass], object]) -> NoReturn:
    """The oldest gives way: turning the newest away would let anyone lock the real clients out."""
    places: dict[Pass, None] = {}
    listener.setblocking(False)
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:  # Out of descriptors, for now.
            await asyncio.sleep(0.1)
            continue
        while len(places) >= MOST_STRANGERS:
            oldest = next(iter(places))
            if time.monotonic() - oldest.issued >= _GRACE_SECONDS:
                oldest.revoke()
            else:
                await asyncio.sleep(0.01)
        greet(sock, Pass(sock, places))
        await asyncio.sleep(0)
