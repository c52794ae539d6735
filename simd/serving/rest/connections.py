"""HTTP connections as things that can hold leases, and that must earn their place with the token."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from simd.serving.identity import Identity
from simd.serving.rest.leases import GrantedLease
from simd.serving.rest.problems import error_response
from simd.serving.unauthenticated import Slot
from simd_client.daemons.address import socket_name

_STALL_SECONDS = 15.0
_PEER_SECONDS = 60.0


class ClientConnection(H11Protocol):
    """Routes find it in `request.state.connection`."""

    def __init__(self, slot: Slot, identity: Identity, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.app_state = {**self.app_state, "connection": self}
        self.lost: asyncio.Future[None] = self.loop.create_future()
        self.lease: GrantedLease | None = None
        self._slot, self._identity, self._trusted = slot, identity, False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._ends = socket_name(self.client or ("", 0)), socket_name(self.server or ("", 0))
        self._identity.connections.add(self._ends)
        self._set_timer(_STALL_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._identity.connections.discard(self._ends)
        self._slot.release()
        self._set_timer(None, self.transport.abort)
        self.lost.set_result(None)
        if self.lease and self.lease.is_held_by(self.hang_up):
            self.lease.connection_lost(exc)

    def hang_up(self) -> None:
        self.transport.abort()

    def on_response_complete(self) -> None:
        # Uvicorn's own timer stops at the next byte, and so would wait for ever for half a request.
        if not (self.lease or self.lost.done()):
            self._set_timer(_STALL_SECONDS, self.transport.abort)
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        if not self.lease:
            self.transport.close()

    def send_400_response(self, msg: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            answer = error_response(400, "bad_request", "the request is not valid HTTP/1.1, or its head is too long")
            head = b"".join(b"%s: %s\r\n" % header for header in answer.raw_headers)
            self.transport.write(b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n%s\r\n%s" % (head, answer.body))
        self.transport.close()

    def trust(self) -> None:
        """A request has shown the token, and may take as long as it needs."""
        self._set_timer(None, self.transport.abort)
        if not self._trusted:
            self._trusted = True
            self._slot.release()
            self.watch_peer(_PEER_SECONDS)

    def watch_peer(self, timeout: float) -> None:
        """Has the kernel end the connection if the peer's kernel stops answering."""
        if self.transport.is_closing():
            return
        sock, interval = self.transport.get_extra_info("socket"), max(int(timeout / 6), 1)
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(max(timeout - interval, 1) * 1000))

    def _set_timer(self, seconds: float | None, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, action)
