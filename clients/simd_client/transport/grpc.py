"""Drives workers through their daemons' gateways, with one stream per daemon."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

import grpc

from simd_client.errors import DaemonUnavailable, SimdError
from simd_client.host import Host
from simd_client.transport import forks
from simd_client.transport.calls import Call, Reply, daemon_lost
from simd_client.wire import simd_pb2 as pb

_SERVICE = "/simd.v1.Gateway/"
_CONNECT_SECONDS = 10.0
_TICK_SECONDS = 0.5
# The gateway speaks every second while it owes a reply. Large messages earn more time, at this rate.
_SILENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 15.0, 1e5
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
_channels: dict[tuple[int, str, bool, str | None], grpc.Channel] = {}


def _channel(target: str, host: Host) -> grpc.Channel:
    key = (os.getpid(), target, host.address.tls, host.ca_file)
    if key not in _channels:
        if host.address.tls:
            credentials = grpc.ssl_channel_credentials(host.trusted_certificates())
            _channels[key] = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            _channels[key] = grpc.insecure_channel(target, _OPTIONS)
    return _channels[key]


def _find_gateway(host: Host) -> grpc.Channel:
    """The channel to `host`'s own gateway, which a tunnel may have moved."""
    targets = host.grpc_targets()
    give_up, causes = monotonic() + _CONNECT_SECONDS, {}
    # A channel that has failed before needs a moment, so the second round waits for it.
    for patient in (False, True):
        for target in targets:
            channel = _channel(target, host)
            identify: Any = channel.unary_unary(_SERVICE + "Identify", None, pb.Identity.FromString)
            try:
                seconds = max(give_up - monotonic(), 1.0) / len(targets)
                if identify(b"", timeout=seconds, wait_for_ready=patient).daemon_id == host.daemon["id"]:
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


class _Stream:
    def __init__(self, host: Host, owner: str, inbox: queue.SimpleQueue[Any]) -> None:
        self.host = host
        self.unanswered: dict[int, str] = {}
        self.loss: pb.Loss | None = None
        self.heard_at = monotonic()
        self.largest_message = 0
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        drive: Any = _find_gateway(host).stream_stream(_SERVICE + "Drive")
        metadata = [("authorization", f"Bearer {host.token}"), ("simd-owner", owner)]
        self._call = drive(iter(self._outbox.get, None), metadata=metadata)
        self._closed = self._pulling = self._went_silent = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(inbox,), name="simd-grpc", daemon=True)
        self._thread.start()

    def pull(self) -> bytes | str:
        """The next message, or why none will come."""
        self._pulling = True
        try:
            return bytes(next(self._call))
        except StopIteration:
            return "the daemon ended the stream"
        except grpc.RpcError as error:
            return self.silence() if self._went_silent else str(error.details())
        finally:
            self._pulling = False

    @property
    def ended_at_rest(self) -> bool:
        return not self.unanswered and self.loss is None and bool(self._call.done())

    def forward(self) -> None:
        """Has this stream's thread pull from now on, so that several streams can be awaited at once."""
        self._wake.set()

    def _run(self, inbox: queue.SimpleQueue[Any]) -> None:
        # A lone stream is pulled by its caller, which saves a hand-over; this thread then keeps the deadline.
        stale_rounds = 0
        while not self._wake.wait(_TICK_SECONDS):
            # Twice, because a caller that was long away has its reply at once.
            stale_rounds = stale_rounds + 1 if self._pulling and self.silence() else 0
            if stale_rounds > 1:
                self._went_silent = True
                self._call.cancel()
        while not self._closed:
            message = self.pull()
            inbox.put((self, message))
            if isinstance(message, str):
                return

    def silence(self) -> str:
        """Empty unless the gateway has owed a reply for too long."""
        patience = _SILENCE_SECONDS + self.largest_message / _SLOWEST_BYTES_PER_SECOND
        return f"it has been silent for {patience:.0f} s" if monotonic() - self.heard_at > patience else ""

    def send(self, calls: Sequence[Call], eager: bool) -> None:
        if not self.unanswered:
            self.heard_at = monotonic()
        message, size, limit = pb.Calls(eager=eager), 0, self.host.daemon["max_message_bytes"]
        for call in calls:
            if size and size + len(call.layout) + len(call.data) > limit:
                self._outbox.put(message.SerializeToString())
                message, size = pb.Calls(eager=eager), 0
            size += len(call.layout) + len(call.data)
            added = message.calls.add(instance=call.instance, number=call.number, op=call.op)
            added.argument.layout, added.argument.data = call.layout, call.data
            if call.timeout:
                added.timeout = call.timeout
            self.unanswered[call.number] = call.instance
        self.largest_message = max(self.largest_message, size)
        self._outbox.put(message.SerializeToString())

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._call.cancel()
        self._outbox.put(None)
        with contextlib.suppress(RuntimeError):  # The garbage collector may run this on that thread.
            self._thread.join(1.0)


class Streams:
    """Opens each daemon's stream when it is first needed."""

    def __init__(self, owner: str) -> None:
        forks.before_grpc()
        self._owner = owner
        self._hosts: dict[str, Host] = {}
        self._streams: dict[str, _Stream] = {}
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: list[Reply] = []
        self._next_tick = 0.0
        self._several = False

    def route(self, instance: str, host: Host) -> None:
        self._hosts[instance] = host
        stream = self._streams.get(host.daemon["id"])
        if stream and stream.loss:
            del self._streams[host.daemon["id"]]

    def submit(self, calls: Iterable[Call], eager: bool = False) -> None:
        by_daemon: dict[str, list[Call]] = {}
        for call in calls:
            by_daemon.setdefault(self._hosts[call.instance].daemon["id"], []).append(call)
        for daemon_id, batch in by_daemon.items():
            stream = self._streams.get(daemon_id)
            if stream and stream.ended_at_rest:  # No call went with it, and the lease may well stand.
                self._streams.pop(daemon_id).close()
                stream = None
            loss = stream.loss if stream else self._open(self._hosts[batch[0].instance])
            if loss is None:
                self._streams[daemon_id].send(batch, eager)
            else:
                self._replies += [Reply(call.instance, call.number, b"", b"", loss) for call in batch]

    def collect(self) -> list[Reply]:
        """Waits for at least one reply."""
        while not self._replies:
            if self._several:
                self._await_any()
            else:
                (stream,) = self._streams.values()
                self._take(stream, stream.pull())
        replies, self._replies = self._replies, []
        return replies

    def _await_any(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._take(*self._inbox.get(timeout=_TICK_SECONDS))
        if monotonic() >= self._next_tick and self._inbox.empty():
            self._next_tick = monotonic() + _TICK_SECONDS
            for stream in self._streams.values():
                if stream.unanswered and stream.silence():
                    self._lose(stream, stream.silence())

    def _take(self, stream: _Stream, message: bytes | str) -> None:
        if isinstance(message, str):
            if stream.unanswered:
                self._lose(stream, message)
        elif stream.loss is None:
            self._replies += _parse(stream, message)

    def sever(self, host: Host) -> None:
        """Ends one daemon's stream, from any thread."""
        stream = self._streams.get(host.daemon["id"])
        if stream:
            stream.close()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
        self._streams.clear()

    def _open(self, host: Host) -> pb.Loss | None:
        try:
            host.confirm()
        except SimdError as error:
            return daemon_lost(f"The daemon that held this instance is gone ({error})")
        self._streams[host.daemon["id"]] = _Stream(host, self._owner, self._inbox)
        self._several |= len(self._streams) > 1
        for stream in self._streams.values() if self._several else ():
            stream.forward()
        return None

    def _lose(self, stream: _Stream, cause: str) -> None:
        if stream.loss is None:
            stream.loss = daemon_lost(f"The connection to the daemon at {stream.host.address} ended ({cause})")
            self._replies += [Reply(name, n, b"", b"", stream.loss) for n, name in stream.unanswered.items()]
            stream.unanswered.clear()
            stream.close()


def _parse(stream: _Stream, message: bytes) -> Iterator[Reply]:
    stream.heard_at = monotonic()
    stream.largest_message = max(stream.largest_message, len(message))
    for reply in pb.Replies.FromString(message).replies:
        number, more, outcome = reply.number, reply.more, reply.WhichOneof("outcome")
        instance = stream.unanswered[number] if more else stream.unanswered.pop(number)
        if outcome == "result":
            result = reply.result
            yield Reply(instance, number, result.layout, result.data, None, more)
        else:
            yield Reply(instance, number, b"", b"", getattr(reply, outcome or "error"))
