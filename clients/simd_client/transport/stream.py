"""One DriveLinks stream.

The caller's thread never waits inside gRPC, where Ctrl-C can leave a lock held or released for good. It only
puts messages in one queue and takes them from another.
"""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

import grpc

from simd_client.daemons import challenge, tokens
from simd_client.daemons.address import is_loopback
from simd_client.daemons.host import Host
from simd_client.daemons.survey import Presence, presence
from simd_client.errors import DaemonUnavailable, SimdError
from simd_client.transport import forks
from simd_client.wire.parcels import keep_freed_pages

# The gateway speaks every second while it owes a reply. Large messages earn more time, at this rate.
_SILENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 15.0, 1e5
_PASSING_FAULTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class Ending(NamedTuple):
    cause: str
    is_final: bool = False
    """No other stream would fare better."""
    finds_no_gateway: bool = False


class Stream:
    """Puts itself in `inbox` with each message, and at last with its Ending."""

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
        found = presence(host)
        if found.state is not Presence.HERE:
            return Ending(found.cause, is_final=found.state is Presence.GONE)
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
