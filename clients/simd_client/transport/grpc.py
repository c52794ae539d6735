"""Drives workers through their daemons' gateways, with one stream for each daemon.

A stream that breaks is opened again, and its unanswered requests are sent again. A worker knows a request by its
number, and answers a repeated one without running it.
"""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

import grpc

from simd_client.daemons import challenge, tokens
from simd_client.daemons.address import is_loopback
from simd_client.daemons.host import Host
from simd_client.daemons.survey import absence
from simd_client.errors import DaemonUnavailable, SimdError
from simd_client.transport import Reply, daemon_lost, forks
from simd_client.wire.columns import Parcel, keep_freed_pages, pack_parcels, unpack_parcels
from simd_client.wire.reasons import FOR_GOOD
from simd_client.wire.simd_pb2 import Loss

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 0.1
# The gateway speaks every second while it owes a reply. Large messages earn more time, at this rate.
_SILENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 15.0, 1e5
_PASSING_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)
SERVICE = "/simd.v1.Gateway/"
_CONNECT_SECONDS = 10.0
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
]

# Channels are never closed: a fork soon after a close can hang either process.
_channels: dict[tuple[object, ...], grpc.Channel] = {}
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

    def drop_stream(self) -> None:
        stream, self.stream = self.stream, None
        if stream:
            stream.close()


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
            gateway.drop_stream()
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
        gateway.drop_stream()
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

    def sever(self, host: Host) -> None:
        """From any thread: the lease on that daemon is over."""
        gateway = self._gateways.get(host.daemon["id"])
        if gateway:
            gateway.grace_seconds = 0.0
            if stream := gateway.stream:
                stream.close()

    def close(self) -> None:
        for gateway in self._gateways.values():
            gateway.drop_stream()


class Ending(NamedTuple):
    cause: str
    is_final: bool = False
    """No other stream would fare better."""
    finds_no_gateway: bool = False


class Stream:
    """One DriveLinks stream. It puts itself in `inbox` with each message, and at last with its Ending.

    The caller's thread never waits inside gRPC, where Ctrl-C can leave a lock held or released for good. It only
    puts messages in one queue and takes them from another.
    """

    def __init__(self, host: Host, owner: str, inbox: queue.SimpleQueue[Any], purpose: Any, delay: float) -> None:
        self.purpose = purpose
        self.ended = self.was_open = False
        self.heard_at = self.ended_at = monotonic()
        self._largest_message = 0
        self._was_silent = False
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._call: Any = None
        self._thread = threading.Thread(target=self._run, args=(host, owner, delay), name="simd-grpc", daemon=True)
        self._thread.start()

    def _run(self, host: Host, owner: str, delay: float) -> None:
        ending = Ending("it was closed") if self._closed.wait(delay) else self._open_and_read(host, owner)
        self.ended, self.ended_at = True, monotonic()
        self._inbox.put((self, ending))

    def _open_and_read(self, host: Host, owner: str) -> Ending:
        if absent := absence(host):
            return Ending(absent.cause, absent.is_final)
        try:
            channel = find_gateway(host)
        except SimdError as error:
            return Ending(str(error), finds_no_gateway=True)
        relay: Any = channel.stream_stream(SERVICE + "DriveLinks", None, self._deliver)
        self.was_open = True
        self.expect_an_answer()
        self._call = relay(
            self._requests(), metadata=[("authorization", f"Bearer {host.token}"), ("simd-owner", owner)]
        )
        if self._closed.is_set():
            self._call.cancel()
        try:
            for _ in self._call:
                pass
        except grpc.RpcError as error:
            return Ending(str(error.details()), is_final=error.code() not in _PASSING_FAULTS)
        return Ending("the daemon ended the stream")

    def _requests(self) -> Iterator[bytes]:
        forks.await_this_thread()
        while (message := self._outbox.get()) is not None:
            yield message

    def _deliver(self, message: bytes) -> bytes:
        """As the deserializer, this has each message one hand-over between threads sooner than the reader."""
        self._inbox.put((self, message))
        self.heard_at, self._was_silent = monotonic(), False
        if len(message) > self._largest_message:
            self._largest_message = len(message)
            keep_freed_pages(8 * len(message))
        forks.await_this_thread()
        return b""

    def expect_an_answer(self) -> None:
        self.heard_at, self._was_silent = monotonic(), False

    def silence(self, grace_seconds: float) -> float:
        """0 unless the gateway has owed a reply for too long, twice running: this process may have slept."""
        patience = min(max(grace_seconds / 2, 3.0), _SILENCE_SECONDS) if grace_seconds else _SILENCE_SECONDS
        patience += self._largest_message / _SLOWEST_BYTES_PER_SECOND
        was_silent, self._was_silent = self._was_silent, self.was_open and monotonic() - self.heard_at > patience
        return patience if was_silent and self._was_silent else 0.0

    def post(self, message: bytes) -> None:
        self._largest_message = max(self._largest_message, len(message))
        self._outbox.put(message)

    def close(self) -> None:
        self.ended = True
        self._closed.set()
        self._outbox.put(None)
        if self._call:
            self._call.cancel()
            with contextlib.suppress(RuntimeError):  # The garbage collector may run this on that thread.
                self._thread.join(1.0)


def _channel(target: str, host: Host) -> grpc.Channel:
    key = (os.getpid(), target, host.certificate, host.ca_file)
    if not (host.certificate or challenge.allows_plain_text(host.claim, _is_on_loopback(target))):
        raise DaemonUnavailable(
            f"the token was not sent to {target}, which is beyond loopback: the daemon at {host.address} has no TLS. "
            "Start it with --tls, or with --no-tls to agree to plain text."
        )
    if key not in _channels:
        if host.certificate:
            roots, name = host.trusted_certificates()
            options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)] if name else _OPTIONS
            _channels[key] = grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)
        else:
            _channels[key] = grpc.insecure_channel(target, _OPTIONS)
    return _channels[key]


def _is_on_loopback(target: str) -> bool:
    try:
        return all(is_loopback(found[4][0]) for found in socket.getaddrinfo(target.rpartition(":")[0].strip("[]"), 0))
    except (OSError, UnicodeError):
        return False


def find_gateway(host: Host) -> grpc.Channel:
    """The channel to `host`'s own gateway, which a tunnel may have moved."""
    targets, nonce = host.grpc_targets(), secrets.token_hex(16)
    proof = tokens.proof(host.token, challenge.GATEWAY + host.daemon["id"], nonce)
    give_up, causes = monotonic() + _CONNECT_SECONDS, {}
    # A channel that has failed before needs a moment, so the second round waits for it.
    for patient in (False, True):
        for target in targets:
            channel = _channel(target, host)
            identify: Any = channel.unary_unary(SERVICE + "Identify")
            try:
                seconds = max(give_up - monotonic(), 1.0) / len(targets)
                call = identify.with_call(b"", seconds, [("simd-challenge", nonce)], wait_for_ready=patient)[1]
                if tokens.matches(dict(call.trailing_metadata()).get("simd-proof"), proof):
                    return channel
                causes[target] = "another daemon answers there"
            except grpc.RpcError as error:
                causes.setdefault(target, error.details() or "no answer")
    raise DaemonUnavailable(
        f"the daemon at {host.address} answers, but its gRPC port does not: "
        + "; ".join(f"{target}: {cause}" for target, cause in causes.items())
        + f". Open or forward port {host.daemon['grpc_port']} too, and if its number differs here, "
        "pass grpc_address or set SIMD_GRPC_ADDRESS."
    )
