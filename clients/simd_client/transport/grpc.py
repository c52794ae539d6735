"""Drives workers through their daemons' gateways, with one stream for each daemon.

A stream that breaks is opened again, and its unanswered requests are sent again. A worker knows a request by its
number, and answers a repeated one without running it.
"""

from __future__ import annotations

import queue
import struct
from collections.abc import Sequence
from time import monotonic

from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable
from simd_client.transport import Reply, daemon_lost, forks
from simd_client.transport.stream import Ending, Stream
from simd_client.wire.parcels import Parcel, pack_parcels, unpack_parcels
from simd_client.wire.reasons import FOR_GOOD
from simd_client.wire.simd_pb2 import Loss

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 0.1

# Where a gateway has answered. Silence there is a cut, to be waited out, and not a port that nobody forwarded.
_proven: set[tuple[str, ...]] = set()


class _Gateway:
    """The way to one daemon, through as many streams as it takes."""

    def __init__(self, host: Host, grace_seconds: float) -> None:
        self.host, self.grace_seconds = host, grace_seconds
        self.stream: Stream | None = None
        self.outbox: list[Parcel] = []
        self.unanswered: dict[str, Parcel] = {}
        self.cut_at: float | None = None
        self.targets = tuple(host.grpc_targets())
        self.has_sent = False
        self.loss: Loss | None = None


class GrpcTransport:
    def __init__(self, owner: str) -> None:
        forks.before_grpc()
        self._owner = owner
        self._gateways: dict[str, _Gateway] = {}
        self._routes: dict[str, tuple[_Gateway, bytes]] = {}
        self._inbox: queue.SimpleQueue[tuple[Stream, bytes | Ending]] = queue.SimpleQueue()
        self._replies: list[Reply] = []
        self._eager = False
        self._next_tick = 0.0

    def route(self, worker: str, rows: Sequence[int], host: Host, grace_seconds: float) -> None:
        """`grace_seconds` is how long its daemon keeps it for a client that is cut off."""
        gateway = self._gateways.get(host.daemon["id"])
        if gateway is None or gateway.loss is not None:
            gateway = self._gateways[host.daemon["id"]] = _Gateway(host, grace_seconds)
        self._routes[worker] = gateway, struct.pack(f"<{len(rows)}I", *rows)

    def submit(self, worker: str, generation: int, rows: Sequence[int], request: bytes) -> None:
        gateway, packed_rows = self._routes[worker]
        if gateway.loss is not None:
            self._replies.append((worker, FOR_GOOD, b"", b"", gateway.loss))
            return
        parcel = gateway.unanswered[worker] = (worker, generation, packed_rows, request, b"")
        gateway.outbox.append(parcel)

    def flush(self, eager: bool) -> None:
        self._eager = eager
        for gateway in self._gateways.values():
            if gateway.outbox:
                self._post(gateway)

    def _post(self, gateway: _Gateway, delay: float = 0.0) -> None:
        parcels, gateway.outbox = gateway.outbox, []
        if gateway.stream is None or gateway.stream.ended:
            self._drop_stream(gateway)
            gateway.stream = Stream(gateway.host, self._owner, self._inbox, gateway, delay)
            parcels = list(gateway.unanswered.values())
        if len(parcels) == len(gateway.unanswered):
            gateway.stream.expect_an_answer()
        limit, first, size = gateway.host.daemon["max_message_bytes"], 0, 0
        for index, parcel in enumerate(parcels):
            if size and size + len(parcel[3]) > limit:
                gateway.stream.post(pack_parcels(parcels[first:index], self._eager))
                first, size = index, 0
            size += len(parcel[3])
        gateway.stream.post(pack_parcels(parcels[first:], self._eager))

    def collect(self, seconds: float = _TICK_SECONDS) -> list[Reply]:
        if not self._replies:
            try:  # noqa: SIM105
                self._take(*self._inbox.get(timeout=min(seconds, _TICK_SECONDS)))
            except queue.Empty:
                pass
            if monotonic() >= self._next_tick and self._inbox.empty():
                self._next_tick = monotonic() + _TICK_SECONDS
                self._watch_gateways()
        replies, self._replies = self._replies, []
        return replies

    def _take(self, stream: Stream, message: bytes | Ending) -> None:
        gateway: _Gateway = stream.purpose
        if stream is not gateway.stream:
            return
        if isinstance(message, Ending):
            self._recover(gateway, message, unnoticed=monotonic() - stream.ended_at)
            return
        gateway.cut_at = None
        _proven.add(gateway.targets)
        for worker, generation, loss, head, bulk in unpack_parcels(message)[0]:
            del gateway.unanswered[worker]
            self._replies.append((worker, generation, head, bulk, Loss.FromString(loss) if loss else None))
        if not gateway.unanswered:
            gateway.has_sent = False

    def _watch_gateways(self) -> None:
        for gateway in list(self._gateways.values()):
            if gateway.stream and gateway.unanswered:
                if gateway.cut_at is not None and monotonic() > gateway.cut_at + gateway.grace_seconds + _TICK_SECONDS:
                    self._recover(gateway, Ending("it cannot be reached"))
                elif silence := gateway.stream.silence(gateway.grace_seconds):
                    self._recover(gateway, Ending(f"it has been silent for {silence:.0f} s"))

    def _recover(self, gateway: _Gateway, ending: Ending, unnoticed: float = 0.0) -> None:
        """`unnoticed` is how long the caller was busy elsewhere. Nothing was tried then, so it uses up no grace."""
        assert gateway.stream
        if gateway.cut_at is None and gateway.unanswered:
            gateway.cut_at = gateway.stream.heard_at
        gateway.has_sent |= gateway.stream.was_open and bool(gateway.unanswered)
        self._drop_stream(gateway)
        if gateway.cut_at is None:  # Nothing was under way, and the next request opens a stream.
            return
        gateway.cut_at += unnoticed
        if ending.finds_no_gateway and gateway.targets not in _proven:
            raise DaemonUnavailable(ending.cause)
        if not ending.is_final and monotonic() < gateway.cut_at + gateway.grace_seconds:
            self._post(gateway, _RETRY_SECONDS)
            return
        cause = f"The connection to the daemon at {gateway.host.address} ended ({ending.cause})"
        gateway.loss, loss = daemon_lost(cause), daemon_lost(cause, in_call=gateway.has_sent)
        self._replies += [(worker, FOR_GOOD, b"", b"", loss) for worker in gateway.unanswered]
        gateway.unanswered.clear()

    def _drop_stream(self, gateway: _Gateway) -> None:
        stream, gateway.stream = gateway.stream, None
        if stream:
            stream.close()

    def sever(self, host: Host) -> None:
        """From any thread: the lease on that daemon is over."""
        gateway = self._gateways.get(host.daemon["id"])
        if gateway:
            gateway.grace_seconds = 0.0
            if stream := gateway.stream:
                stream.close()

    def close(self) -> None:
        for gateway in self._gateways.values():
            self._drop_stream(gateway)
