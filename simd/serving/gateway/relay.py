"""One stream.

In lockstep the handler's thread does everything, since each hand-over between threads costs about a step.
From the first eager message on, a second thread passes calls on while the handler's passes replies back.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from time import monotonic

import grpc
from google.protobuf.message import DecodeError

from simd_client.transport.calls import Call, Reply
from simd_client.transport.local import Hub
from simd_client.transport.sprint import TICK_SECONDS, LinkSprint
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.ops import STEPPING

MAX_UNANSWERED = 16384
_LONGEST_ID = 64
_KEEPALIVE_SECONDS = 0.75
# Protobuf copies with the GIL held, so larger messages would stall the REST API. They are no faster either.
_MESSAGE_BYTES = 2_000_000
_OPS = frozenset(pb.Op.values()) - {pb.OP_UNSPECIFIED}


class StreamFault(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Relay:
    def __init__(self, hub: Hub, message_limit: int) -> None:
        self._hub, self._message_limit = hub, min(message_limit, _MESSAGE_BYTES)
        self._lock = threading.Lock()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        hub.watch(self._bell)
        self._refused: list[Reply] = []
        self._fault: StreamFault | None = None
        self._eager = self._calls_ended = self._cancelled = self._closed = False
        self._duplex = self._dozing = self._rung = False
        self._sprint: LinkSprint | None = None
        self._sprinters: list[str] = []

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            self._ring()

    def _ring(self) -> None:
        if not self._closed:
            self._rung = True
            os.eventfd_write(self._bell, 1)

    def run(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        try:
            for raw in requests:
                message = _parse(raw)
                if table := self._try_sprint(message):
                    yield table
                    continue
                self._submit(message)
                if self._eager:
                    threading.Thread(target=self._pass_calls, args=(requests,), name="simd-calls", daemon=True).start()
                    yield from self._pass_replies()
                    return
                yield from self._answer_all()
        finally:
            with self._lock:
                self._closed = True
                self._hub.close()
                os.close(self._bell)

    def _try_sprint(self, message: pb.Calls) -> bytes | None:
        """The answer to plain Steps, if the short cut holds. Otherwise the message is yet to be submitted."""
        steps = message.steps
        instances, actions, op = list(steps.instances), steps.actions, steps.op
        rows = list(actions.rows)
        if message.calls or message.eager or op not in STEPPING or len(set(map(len, rows))) != 1:
            return None
        if self._sprint is None or instances != self._sprinters:
            distinct = len(set(instances)) == len(instances)
            self._sprint, self._sprinters = self._hub.sprint(instances) if distinct else None, instances
        if not (self._sprint and self._sprint.start(op, actions.layout, rows)):
            return None
        table = self._sprint.finish() or self._sprint.shared_table()
        if table is None or len(table.layout) + len(rows) * (len(table.rows[0]) - table.offset) > self._message_limit:
            self._sprint.hand_over()
            return None
        answer = pb.Replies()
        answer.table.layout = table.layout
        # Lazily, so that each copy reuses the last one's memory.
        answer.table.rows.extend(bytes(row[table.offset :]) for row in table.rows)
        return bytes(answer.SerializeToString())

    def _answer_all(self) -> Iterator[bytes]:
        held, self._refused, spoke_at = self._refused, [], monotonic()
        while (self._hub.unanswered or self._hub.has_replies) and not self._cancelled:
            held += self._hub.gather()
            if monotonic() - spoke_at > _KEEPALIVE_SECONDS:
                yield b""
                spoke_at = monotonic()
        yield from _serialize(held, self._message_limit)

    def _pass_calls(self, requests: Iterator[bytes]) -> None:
        try:
            with contextlib.suppress(grpc.RpcError):
                for raw in requests:
                    self._submit(_parse(raw))
        except StreamFault as fault:
            self._fault = fault
        finally:
            with self._lock:
                self._calls_ended = True
                self._ring()

    def _submit(self, message: pb.Calls) -> None:
        self._sprint = None
        if self._hub.unanswered + len(message.calls) + len(message.steps.instances) > MAX_UNANSWERED:
            raise StreamFault(grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {MAX_UNANSWERED} calls are unanswered")
        calls, refused = [], []
        for call in _calls_in(message):
            if call.op in _OPS and 0 < len(call.instance) <= _LONGEST_ID:
                calls.append(call)
            else:
                error = pb.Error(types=["builtins.ValueError"], message="a call needs an instance id and a known op")
                refused.append(Reply(call.instance[:_LONGEST_ID], call.number, b"", b"", error))
        with self._lock:
            if self._closed:
                return
            self._eager = message.eager
            self._refused += refused
            self._duplex |= message.eager
            self._hub.submit(calls)
            if self._duplex and (refused or self._dozing or self._hub.has_replies):
                self._ring()

    def _pass_replies(self) -> Iterator[bytes]:
        hub, spoke_at = self._hub, monotonic()
        held: list[Reply] = []
        while True:
            events = hub.poll(None if self._dozing else TICK_SECONDS)
            with self._lock:
                if self._rung:
                    self._rung = False
                    os.eventfd_read(self._bell)
                if self._dozing:
                    spoke_at = monotonic()
                held += _owned(hub.handle(events))
                held += self._refused
                self._refused.clear()
                owed = hub.unanswered
                # A busy stream ticks, so that its calls need not ring; an idle one sleeps.
                self._dozing = not (events or owed or held)
                ended = self._calls_ended
            if self._fault:
                raise self._fault
            if self._cancelled:
                return
            if held and (self._eager or not owed):
                yield from _serialize(held, self._message_limit)
                held, spoke_at = [], monotonic()
            elif owed and monotonic() - spoke_at > _KEEPALIVE_SECONDS:
                yield b""
                spoke_at = monotonic()
            if ended and not owed:
                return


def _parse(raw: bytes) -> pb.Calls:
    try:
        message = pb.Calls.FromString(raw)
    except DecodeError:
        raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, "the message is not a simd.v1.Calls") from None
    steps = message.steps
    if len(steps.instances) != len(steps.actions.rows):
        raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, "Steps need one row of actions for each instance")
    return message


def _calls_in(message: pb.Calls) -> Iterator[Call]:
    for call in message.calls:
        argument = call.argument
        yield Call(call.instance, call.number, call.op, argument.layout, argument.data, call.timeout)
    steps = message.steps
    op, layout = steps.op, steps.actions.layout
    for instance, row in zip(steps.instances, steps.actions.rows, strict=True):
        yield Call(instance, 0, op, layout, row)


def _owned(replies: list[Reply]) -> list[Reply]:
    """With copies of shared memory, which a later call may reuse while these are held."""
    return [reply if type(reply.data) is bytes else reply._replace(data=bytes(reply.data)) for reply in replies]


def _serialize(replies: list[Reply], limit: int) -> Iterator[bytes]:
    message, size = pb.Replies(), 0
    for instance, number, layout, data, failure, more in replies:
        if size and size + len(layout) + len(data) > limit:
            yield message.SerializeToString()
            message, size = pb.Replies(), 0
        size += len(layout) + len(data)
        reply = message.replies.add(instance=instance, number=number, more=more)
        if failure is None:
            result = reply.result
            result.layout, result.data = layout, bytes(data)
        elif isinstance(failure, pb.Loss):
            reply.loss.CopyFrom(failure)
        else:
            reply.error.CopyFrom(failure)
    yield message.SerializeToString()
