"""HTTP connections, which must show the token to stay, and the leases that they hold."""

import asyncio
import contextlib
import secrets
import socket
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from simd.errors import Conflict, NotFound
from simd.serving.identity import Identity
from simd.serving.rest.problems import error_response
from simd.serving.unauthenticated import STALL_SECONDS, FreeSlot
from simd.supervision.policy import ENDED
from simd.supervision.spawn_request import SpawnRequest
from simd.supervision.worker_group import WorkerGroup
from simd_client.daemons.address import socket_name
from simd_client.wire.reasons import Reason

_RECHECK_SECONDS = 0.25
_PEER_SECONDS = 60.0
_CONNECTION_ENDED = "was ended, because its client's connection ended"

_resumable: dict[str, "GrantedLease"] = {}


class GrantedLease:
    """Its instances end with the connection that holds it, unless the client comes back in time."""

    def __init__(self, holder: "ClientConnection", timeout: float, is_direct: bool) -> None:
        self.holder, self.timeout, self.is_direct = holder, timeout, is_direct
        self.id: str | None = None
        """Set if the client may take it up again."""
        self.groups: list[WorkerGroup] = []
        self._timer: asyncio.TimerHandle | None = None

    def beat(self) -> None:
        """Behind a proxy, whose kernel would answer for a client that is long gone, these must keep coming."""
        self._lapse_in(None if self.is_direct else self.timeout)

    def connection_lost(self, error: Exception | None) -> None:
        client_ended = self.is_direct and error is None
        if self.id is None or client_ended or isinstance(error, TimeoutError):
            self.end(_CONNECTION_ENDED)
        else:
            self._lapse_in(self.timeout)

    def end(self, summary: str, reason: Reason = Reason.RELEASED) -> list[WorkerGroup]:
        self._lapse_in(None)
        _resumable.pop(self.id or "", None)
        groups, self.groups, self.id = self.groups, [], None
        for group in groups:
            group.stop(reason, summary)
        return groups

    def _lapse(self) -> None:
        # A client that holds the GIL sends no heartbeat, but gRPC's own threads keep its stream alive.
        if any(group.client and group.state not in ENDED for group in self.groups):
            self._lapse_in(_RECHECK_SECONDS)
        else:
            self.end(_CONNECTION_ENDED)
            self.holder.transport.abort()

    def _lapse_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._lapse)


class ClientConnection(H11Protocol):
    """Routes find it in `request.state.connection`."""

    def __init__(self, config: uvicorn.Config, state: ServerState, identity: Identity, free_slot: FreeSlot) -> None:
        super().__init__(config, state, app_state={"connection": self})
        self.lost: asyncio.Future[None] = self.loop.create_future()
        self.lease: GrantedLease | None = None
        self._free_slot, self._identity, self._trusted = free_slot, identity, False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.peer, self.own_end = self.client or ("", 0), self.server or ("", 0)
        self._ends = socket_name(self.peer), socket_name(self.own_end)
        self._identity.connections.add(self._ends)
        self._abort_in(STALL_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._identity.connections.discard(self._ends)
        self._free_slot()
        self._abort_in(None)
        self.lost.set_result(None)
        if self.lease and self.lease.holder is self:
            self.lease.connection_lost(exc)

    def hold(self, groups: list[WorkerGroup], request: SpawnRequest, timeout: float) -> GrantedLease:
        is_direct = request.client_socket in ("", self._ends[0])
        lease = self.lease = self.lease or GrantedLease(self, timeout, is_direct)
        lease.groups += groups
        # Nothing can cut a direct connection on this host, so its end is its client's.
        if request.link and not (is_direct and (self.peer[0] == self.own_end[0] or self.peer[0].startswith("127."))):
            lease.id = lease.id or secrets.token_hex(16)
            _resumable[lease.id] = lease
        lease.beat()
        if self.lost.done():
            lease.end("was closed by its client")
        return lease

    def resume(self, lease_id: str) -> None:
        if lease_id not in _resumable:
            raise NotFound("no lease has that id; it may have lapsed")
        if self.lease:
            raise Conflict("this connection holds a lease already")
        lease = self.lease = _resumable[lease_id]
        earlier, lease.holder = lease.holder, self
        earlier.transport.abort()
        self.watch_peer(lease.timeout)
        lease.beat()

    def on_response_complete(self) -> None:
        # Uvicorn's own timer stops at the next byte, and so would wait for ever for half a request.
        if not (self.lease or self.lost.done()):
            self._abort_in(STALL_SECONDS)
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
        self._abort_in(None)
        if not self._trusted:
            self._trusted = True
            self._free_slot()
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

    def _abort_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)
