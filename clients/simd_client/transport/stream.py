"""One Drive stream.

The caller's thread never waits inside gRPC, where Ctrl-C can leave a lock held or released for good. It only
puts messages in one queue and takes them from another.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import grpc

from simd_client.daemons.host import Host
from simd_client.transport import forks
from simd_client.transport.calls import Call, Reply
from simd_client.transport.channels import SERVICE, find_gateway
from simd_client.wire import simd_pb2 as pb

# The gateway speaks every second while it owes a reply. Large messages earn more time, at this rate.
_SILENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 15.0, 1e5


class Stream:
    """Puts itself in `inbox` with each message, and at last with a str that says why no more will come."""

    def __init__(self, host: Host, owner: str, inbox: queue.SimpleQueue[Any]) -> None:
        self.host = host
        self.unanswered: dict[int, str] = {}
        self.loss: pb.Loss | None = None
        self.ended = False
        self._adopted: dict[str, int] = {}
        self._heard_at = monotonic()
        self._largest_message = 0
        self._was_silent = False
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        drive: Any = find_gateway(host).stream_stream(SERVICE + "Drive", None, self._deliver)
        metadata = [("authorization", f"Bearer {host.token}"), ("simd-owner", owner)]
        self._call = drive(self._requests(), metadata=metadata)
        self._thread = threading.Thread(target=self._keep_reading, name="simd-grpc", daemon=True)
        self._thread.start()

    def _requests(self) -> Iterator[bytes]:
        forks.await_this_thread()
        while (message := self._outbox.get()) is not None:
            yield message

    def _deliver(self, message: bytes) -> bytes:
        """As the deserializer, this has each message one hand-over between threads sooner than the reader."""
        self._inbox.put((self, message))
        forks.await_this_thread()
        return b""

    def _keep_reading(self) -> None:
        cause = "the daemon ended the stream"
        try:
            for _ in self._call:
                pass
        except grpc.RpcError as error:
            cause = str(error.details())
        self.ended = True
        self._inbox.put((self, cause))

    def silence(self) -> str:
        """Empty unless the gateway has owed a reply for too long, twice running: this process may have slept."""
        patience = _SILENCE_SECONDS + self._largest_message / _SLOWEST_BYTES_PER_SECOND
        was_silent, self._was_silent = self._was_silent, monotonic() - self._heard_at > patience
        return f"it has been silent for {patience:.0f} s" if was_silent and self._was_silent else ""

    def post(self, message: pb.Calls) -> None:
        raw = message.SerializeToString()
        self._largest_message = max(self._largest_message, len(raw))
        self._outbox.put(raw)

    def send(self, calls: Sequence[Call], eager: bool) -> None:
        self._expect(calls)
        message, size, limit = pb.Calls(eager=eager), 0, self.host.daemon["max_message_bytes"]
        for call in calls:
            if size and size + len(call.layout) + len(call.data) > limit:
                self.post(message)
                message, size = pb.Calls(eager=eager), 0
            size += len(call.layout) + len(call.data)
            added = message.calls.add(instance=call.instance, number=call.number, op=call.op)
            added.argument.layout, added.argument.data = call.layout, call.data
            if call.timeout:
                added.timeout = call.timeout
        self.post(message)

    def adopt(self, calls: Sequence[Call]) -> None:
        """Awaits calls that were posted as Steps, and so without their numbers."""
        self._expect(calls)
        self._adopted = {call.instance: call.number for call in calls}

    def _expect(self, calls: Sequence[Call]) -> None:
        if not self.unanswered:
            self._heard_at, self._was_silent = monotonic(), False
        self.unanswered.update((call.number, call.instance) for call in calls)

    def parse(self, raw: bytes) -> Iterator[Reply]:
        self._heard_at, self._was_silent = monotonic(), False
        self._largest_message = max(self._largest_message, len(raw))
        message = pb.Replies.FromString(raw)
        for number, row in zip(self._adopted.values(), message.table.rows):
            yield Reply(self.unanswered.pop(number), number, message.table.layout, row)
        for reply in message.replies:
            number, more, outcome = (
                reply.number or self._adopted[reply.instance],
                reply.more,
                reply.WhichOneof("outcome"),
            )
            instance = self.unanswered[number] if more else self.unanswered.pop(number)
            if outcome == "result":
                result = reply.result
                yield Reply(instance, number, result.layout, result.data, None, more)
            else:
                yield Reply(instance, number, b"", b"", getattr(reply, outcome or "error"))

    def close(self) -> None:
        self.ended = True
        self._call.cancel()
        self._outbox.put(None)
        with contextlib.suppress(RuntimeError):  # The garbage collector may run this on that thread.
            self._thread.join(1.0)
