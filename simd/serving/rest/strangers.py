"""Bounds the connections that have not shown the token, from before their TLS handshake."""

import asyncio
import contextlib
import socket
import time

MOST_STRANGERS = 256
# So that a burst of real clients does not push out its own first members.
_GRACE_SECONDS = 0.25


class Pass:
    """A stranger's place."""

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


class Strangers:
    def __init__(self) -> None:
        self._places: dict[Pass, None] = {}
        """Oldest first."""

    async def admit(self, sock: socket.socket) -> Pass:
        """The oldest gives way: turning the newest away would let anyone lock the real clients out."""
        while len(self._places) >= MOST_STRANGERS:
            oldest = next(iter(self._places))
            if time.monotonic() - oldest.issued >= _GRACE_SECONDS:
                oldest.revoke()
            else:
                await asyncio.sleep(0.01)
        return Pass(sock, self._places)
