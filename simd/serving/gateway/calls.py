"""The dialect of proto/simd.proto: calls to single instances, each carried as a request of one row.

Its clients keep no journal, so the gateway runs the core of simd's own client in their place.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from simd.serving.gateway.parcels import MESSAGE_BYTES, StreamFault
from simd_client.core.calls import Call, Request, Worker, Workers
from simd_client.core.dispatch import Dispatcher
from simd_client.core.env_state import Condition, Envs, EnvState
from simd_client.core.journal import Journal
from simd_client.making.recipe import Recipe
from simd_client.transport import Reply, Transport
from simd_client.transport.local import LocalTransport
from simd_client.wire import ops
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.columns import Block
from simd_client.wire.limits import too_large
from simd_client.wire.reasons import Reason

_NO_REPLAY = Recipe("", ("",))
_ANY_SIZE = 2**32  # The gateway has checked it.
MAX_UNANSWERED = 16384
_MOST_FIELDS = 2 * MAX_UNANSWERED + 8
_LONGEST_ID = 64
_SAFE_BYTES = 2**17
_VARINT, _BYTES, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4, _GROUP_START: 0, _GROUP_END: 0}
_OPS = frozenset(pb.Op.values()) - {pb.OP_UNSPECIFIED}


class ProtocolCall(Call):
    """Keeps a failure as the message that it came in."""

    flags = ops.ALWAYS_STEP
    error: pb.Error | None = None
    loss: pb.Loss | None = None

    def __init__(self, number: int, op: int, layout: bytes, data: bytes, timeout: float = 0.0) -> None:
        super().__init__(op)
        self.number, self.block, self.timeout = number, Block(op, (0,), layout, data), min(max(timeout, 0.0), 1e9)

    def raised(self, env: EnvState, serialized: bytes) -> None:
        self.error = pb.Error.FromString(serialized)

    def lost(self, env: EnvState, loss: pb.Loss) -> None:
        self.loss = loss


class DrivenInstance(Workers):
    def __init__(self, instance_id: str, owner: str, transport: Transport, earlier: "DrivenInstance | None") -> None:
        """It goes on from `earlier`, which another stream may still be using."""
        super().__init__(Envs([Journal(entries=earlier.envs[0].journal.entries if earlier else ())]), flags=0)
        self.owner, self._transport, self.borrowed = owner, transport, True
        self._worker: Worker = Worker([self.envs[0]], [instance_id], 0, "", _ANY_SIZE)
        self.add(self._worker)
        self._dispatcher = Dispatcher(_NO_REPLAY, self, lambda *_: None, recovers=False)  # The protocol has no notices.
        if earlier:
            self._worker.generation = earlier._worker.generation
            self._worker.is_new = earlier._worker.is_new or earlier.is_restoring
            if earlier.envs[0].loss and not earlier.is_gone:
                self.envs[0].become(Condition.LOST_UNTOLD, earlier.envs[0].problem)

    @property
    def is_restoring(self) -> bool:
        return any(request.call.op == ops.RESTORE for request in list(self._worker.queue))

    @property
    def is_gone(self) -> bool:
        loss = self.envs[0].loss
        return loss is not None and Reason(loss.reason).consequences.is_final

    def send(self, call: ProtocolCall) -> None:
        self._dispatcher.send(Request(call, [call.block]))

    def take(self, reply: Reply) -> None:
        self._dispatcher.take([reply])

    def transport(self) -> Transport:
        return self._transport

    def fill(self, envs: Sequence[EnvState]) -> None:
        raise AssertionError("a protocol client spawns its own instances")


class Calls:
    def __init__(
        self, transport: LocalTransport, owner: str, known: dict[str, DrivenInstance], message_limit: int
    ) -> None:
        """`known` outlives the stream, for an owner that comes back."""
        self._transport, self._owner, self._known, self._limit = transport, owner, known, message_limit
        self._queues: dict[str, tuple[DrivenInstance, deque[ProtocolCall]]] = {}
        """Only the first call of each is under way."""
        self._held: list[pb.Reply] = []
        self._table: list[str] = []
        """The instances of the Steps that are all that is unanswered, while a Table could still answer them."""
        self._eager = False
        self.unanswered = 0

    def submit(self, raw: bytes) -> None:
        message = _parse(raw, MAX_UNANSWERED - self.unanswered)
        alone = not (self.unanswered or self._held or message.calls or message.eager)
        self._table, self._eager = list(message.steps.instances) if alone else [], message.eager
        for instance, call in _calls_in(message):
            size = len(call.block.layout) + len(call.block.data)
            if call.op not in _OPS or not 0 < len(instance) <= _LONGEST_ID:
                self._refuse(instance[:_LONGEST_ID], call, "a call needs an instance id and a known op")
            elif size > self._limit:
                self._refuse(instance, call, str(too_large(size, self._limit)))
            else:
                _, queue = self._queues.get(instance) or self._open(instance)
                queue.append(call)
                self.unanswered += 1
                if len(queue) == 1:
                    self._advance(instance)
        self._transport.flush(self._eager)
        if self._held:
            self._transport.wake()

    def _open(self, instance: str) -> tuple[DrivenInstance, deque[ProtocolCall]]:
        earlier = self._known.get(instance)
        is_own = earlier and self._owner and earlier.owner == self._owner
        driven = DrivenInstance(instance, self._owner, self._transport, earlier if is_own else None)
        return self._queues.setdefault(instance, (driven, deque()))

    def _refuse(self, instance: str, call: ProtocolCall, problem: str) -> None:
        error = pb.Error(types=["builtins.ValueError"], message=problem)
        self._held.append(pb.Reply(instance=instance, number=call.number, error=error))

    def _advance(self, instance: str) -> None:
        driven, queue = self._queues[instance]
        while queue:
            driven.send(queue[0])
            if queue[0].unanswered:
                return
            self._finish(instance, queue.popleft())

    def _finish(self, instance: str, call: ProtocolCall, was_running: bool = False) -> None:
        outcomes: list[dict[str, Any]] = [
            {"result": pb.Value(layout=block.layout, data=bytes(block.data))} for block in call.results
        ]
        if call.error or call.loss:
            outcomes.append({"error": call.error} if call.error else {"loss": call.loss})
        for outcome in outcomes:
            reply = pb.Reply(instance=instance, number=call.number, more=outcome is not outcomes[-1], **outcome)
            self._held.append(reply)
        if call.loss:
            reply.loss.in_call = was_running
        if len(outcomes) > 1 or not call.results or call.results[0].code != ops.STEPPED:
            self._table = []
        self.unanswered -= 1

    def answer(self, replies: list[Reply]) -> list[bytes]:
        for reply in replies:
            self._take(reply)
        if not self._held or (self.unanswered and not self._eager):
            return []
        held, self._held, instances, self._table = self._held, [], self._table, []
        return list(_serialize(held, instances, min(self._limit, MESSAGE_BYTES)))

    def _take(self, reply: Reply) -> None:
        instance, loss = reply[0], reply[-1]
        driven, queue = self._queues[instance]
        was_running = loss is not None and loss.in_call and not driven.is_restoring
        driven.take(reply)
        if loss is None:
            self._known[instance] = driven
        if queue[0].unanswered:
            return
        self._finish(instance, call := queue.popleft(), was_running)
        while call.loss and queue:  # A loss answers every call that was waiting.
            queue[0].loss = call.loss
            self._finish(instance, queue.popleft())
        self._advance(instance)
        if call.loss and driven.is_gone:  # It may be another's only for now, so a later call asks again.
            del self._queues[instance]


def _parse(raw: bytes, room: int) -> pb.Calls:
    too_many = StreamFault(grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {MAX_UNANSWERED} calls are unanswered")
    # Counted before parsing, which takes forty times the memory for a message of empty calls.
    if len(raw) > _SAFE_BYTES and count_fields(memoryview(raw), _MOST_FIELDS, within=(3, 3)) > _MOST_FIELDS:
        raise too_many
    try:
        message = pb.Calls.FromString(raw)
    except DecodeError:
        raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, "the message is not a simd.v1.Calls") from None
    if len(message.steps.instances) != len(message.steps.actions.rows):
        raise StreamFault(grpc.StatusCode.INVALID_ARGUMENT, "Steps need one row of actions for each instance")
    if len(message.calls) + len(message.steps.instances) > room:
        raise too_many
    return message


def _calls_in(message: pb.Calls) -> Iterator[tuple[str, ProtocolCall]]:
    for call in message.calls:
        yield call.instance, ProtocolCall(call.number, call.op, call.argument.layout, call.argument.data, call.timeout)
    op, layout = message.steps.op, message.steps.actions.layout
    for instance, row in zip(message.steps.instances, message.steps.actions.rows, strict=True):
        yield instance, ProtocolCall(0, op, layout, row)


def _serialize(replies: list[pb.Reply], table: list[str], limit: int) -> Iterator[bytes]:
    sizes = [reply.ByteSize() for reply in replies]
    results = {reply.instance: reply.result for reply in replies if table and reply.HasField("result")}
    layouts = {result.layout for result in results.values()}
    if len(results) == len(table) == len(replies) and len(layouts) == 1 and sum(sizes) <= limit:
        rows = (results[instance].data for instance in table)
        yield pb.Replies(table=pb.Table(layout=layouts.pop(), rows=rows)).SerializeToString()
        return
    first = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > limit:
            yield pb.Replies(replies=replies[first:index]).SerializeToString()
            first, total = index, 0
        total += size
    yield pb.Replies(replies=replies[first:]).SerializeToString()


def count_fields(message: memoryview, most: int, within: tuple[int, ...]) -> int:
    """Without building them, and no further than past `most`.

    It also counts inside the field `within[0]`, inside that one's `within[1]`, and so on.
    """
    count = position = 0
    # Garbage ends only this level's count: within an unknown group, the parser would skip it and go on.
    with contextlib.suppress(IndexError, KeyError):
        while position < len(message) and count <= most:
            tag, position = _varint(message, position)
            count += 1
            if tag & 7 == _VARINT:
                position = _varint(message, position)[1]
            elif tag & 7 == _BYTES:
                size, position = _varint(message, position)
                if within and tag >> 3 == within[0]:
                    count += count_fields(message[position : position + size], most - count, within[1:])
                position += size
            else:
                position += _FIXED_SIZES[tag & 7]
    return count


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = message[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise IndexError("a varint has at most ten bytes")
