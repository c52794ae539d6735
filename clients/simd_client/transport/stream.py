"""One DriveLinks stream.

The caller's thread never waits inside gRPC, where Ctrl-C can leave a lock held or released for good. It only
puts messages in one queue and takes them from another.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

import grpc

from simd_client.daemons.host import Host
from simd_client.daemons.survey import Presence, presence
from simd_client.errors import SimdError
from simd_client.transport import forks
from simd_client.transport.channels import SERVICE, find_gateway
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
