"""HTTP connections as things that can hold leases, and that must earn their place with the token."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from simd.instance import Instance

MOST_STRANGERS = 256
_STRANGER_SECONDS = 15.0

_strangers: dict["Connection", None] = {}
"""Connections that have not shown the token, oldest first."""


class Connection(H11Protocol):
    """Routes find it in `request.state.connection`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.app_state = {**self.app_state, "connection": self}
        self.lost: asyncio.Future[None] = self.loop.create_future()
        self.leased: list[Instance] = []
        self._timer: asyncio.TimerHandle | None = None
        self._silence_seconds: float | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(_strangers) >= MOST_STRANGERS:
            next(iter(_strangers))._drop()
        _strangers[self] = None
        self._set_timer(_STRANGER_SECONDS, self._drop)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.trust()
        self._set_timer(None, self._drop)
        self.lost.set_result(None)
        for instance in self.leased:
            instance.stop("released", "was ended, because its client's connection ended")

    def timeout_keep_alive_handler(self) -> None:
        if not self.leased:
            super().timeout_keep_alive_handler()

    def trust(self) -> None:
        if self in _strangers:
            del _strangers[self]
            self._set_timer(None, self._drop)

    def watch_peer(self, timeout: float) -> None:
        """Has the kernel end the connection if the peer's kernel stops answering."""
        sock, interval = self.transport.get_extra_info("socket"), max(int(timeout / 6), 1)
        with contextlib.suppress(OSError):  # It is closed already.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(max(timeout - interval, 1) * 1000))

    def expect_heartbeats(self, timeout: float) -> None:
        """For a peer behind a proxy, whose kernel would answer for a client that is long gone."""
        self._silence_seconds = timeout
        self.beat()

    def beat(self) -> None:
        self._set_timer(self._silence_seconds, self._fell_silent)

    def _fell_silent(self) -> None:
        # A client that holds the GIL sends no heartbeat, but gRPC's own threads keep its stream alive.
        if any(instance.client for instance in self.leased):
            self._set_timer(0.25, self._fell_silent)
        else:
            self._drop()

    def _drop(self) -> None:
        _strangers.pop(self, None)
        self.transport.abort()

    def _set_timer(self, seconds: float | None, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, action)
