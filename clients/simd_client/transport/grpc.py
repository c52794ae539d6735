"""Drives workers through their daemons' gateways, with one stream per daemon."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Any, Callable

from simd_client.daemons.host import Host
from simd_client.errors import SimdError
from simd_client.transport import forks
from simd_client.transport.calls import Call, Reply, daemon_lost
from simd_client.transport.stream import Stream
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.link import Table

_TICK_SECONDS = 0.5
# Other messages may be large, and would be parsed twice.
_TABLE_TAG = pb.Replies(table=pb.Table()).SerializeToString()[:1]

_Arrival = tuple[Stream, "bytes | str"]


class Streams:
    """Opens each daemon's stream when it is first needed."""

    def __init__(self, owner: str) -> None:
        forks.before_grpc()
        self._owner = owner
        self._hosts: dict[str, Host] = {}
        self._streams: dict[str, Stream] = {}
        self._inbox: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        self._replies: list[Reply] = []
        self._next_tick = 0.0
        self._sprinted: tuple[Stream, _Arrival | None] | None = None
        """The stream on which a sprint sent the next calls, and what it took from the inbox."""

    def route(self, instance: str, host: Host) -> None:
        self._hosts[instance] = host
        stream = self._streams.get(host.daemon["id"])
        if stream and stream.loss:
            del self._streams[host.daemon["id"]]

    def submit(self, calls: Iterable[Call], eager: bool = False) -> None:
        if self._sprinted:
            (sprinter, arrival), self._sprinted = self._sprinted, None
            sprinter.adopt(list(calls))
            if arrival:
                self._take(*arrival)
            return
        by_daemon: dict[str, list[Call]] = {}
        for call in calls:
            by_daemon.setdefault(self._hosts[call.instance].daemon["id"], []).append(call)
        for daemon_id, batch in by_daemon.items():
            stream = self._streams.get(daemon_id)
            if stream and stream.ended and not (stream.unanswered or stream.loss):
                self._streams.pop(daemon_id).close()  # No call went with it, and the lease may well stand.
                stream = None
            loss = stream.loss if stream else self._open(self._hosts[batch[0].instance])
            if loss is None:
                self._streams[daemon_id].send(batch, eager)
            else:
                self._replies += [Reply(call.instance, call.number, b"", b"", loss) for call in batch]

    def sprint(self, instances: list[str]) -> StreamSprint | None:
        """A short cut to these instances, if they share a stream."""
        daemon_ids = {self._hosts[instance].daemon["id"] for instance in instances}
        stream = self._streams.get(daemon_ids.pop())
        if stream is None or daemon_ids:
            return None

        def take_over(arrival: _Arrival | None) -> None:
            self._sprinted = (stream, arrival)

        return StreamSprint(stream, instances, self._inbox, take_over)

    def collect(self) -> list[Reply]:
        """Waits for at least one reply."""
        while not self._replies:
            with contextlib.suppress(queue.Empty):
                self._take(*self._inbox.get(timeout=_TICK_SECONDS))
            if monotonic() >= self._next_tick and self._inbox.empty():
                self._next_tick = monotonic() + _TICK_SECONDS
                for stream in self._streams.values():
                    if stream.unanswered and (silence := stream.silence()):
                        self._lose(stream, silence)
        replies, self._replies = self._replies, []
        return replies

    def _take(self, stream: Stream, message: bytes | str) -> None:
        if isinstance(message, str):
            if stream.unanswered:
                self._lose(stream, message)
        elif stream.loss is None:
            self._replies += stream.parse(message)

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
        self._streams[host.daemon["id"]] = Stream(host, self._owner, self._inbox)
        return None

    def _lose(self, stream: Stream, cause: str) -> None:
        if stream.loss is None:
            stream.loss = daemon_lost(f"The connection to the daemon at {stream.host.address} ended ({cause})")
            self._replies += [Reply(name, n, b"", b"", stream.loss) for n, name in stream.unanswered.items()]
            stream.unanswered.clear()
            stream.close()


class StreamSprint:
    """A lockstep step as Steps, answered by a Table. If anything else comes, Streams takes the calls over."""

    def __init__(
        self,
        stream: Stream,
        instances: list[str],
        inbox: queue.SimpleQueue[_Arrival],
        take_over: Callable[[_Arrival | None], None],
    ) -> None:
        self._stream, self._instances, self._inbox, self._take_over = stream, instances, inbox, take_over
        self._largest_row = stream.host.daemon["max_message_bytes"] // len(instances)
        self._arrival: _Arrival | None = None

    def start(self, op: int, layout: bytes, rows: Sequence[bytes]) -> bool:
        if self._stream.ended or len(layout) + len(rows[0]) > self._largest_row:
            return False
        self._arrival = None
        steps: Any = {"instances": self._instances, "op": op, "actions": {"layout": layout, "rows": rows}}
        self._stream.post(pb.Calls(steps=steps))
        return True

    def finish(self) -> Table | None:
        try:
            stream, message = self._arrival = self._inbox.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return None
        if stream is not self._stream or isinstance(message, str) or not message.startswith(_TABLE_TAG):
            return None
        table = pb.Replies.FromString(message).table
        return Table(table.layout, list(table.rows), 0)

    def hand_over(self) -> None:
        self._take_over(self._arrival)
