"""The dialect of proto/simd.proto: calls to single instances, each carried as a request of one row.

Such a client keeps no journal, so the gateway keeps one for it, and recycling goes unnoticed.
"""

import itertools
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
from google.protobuf.message import DecodeError

from simd.serving.gateway.fields import has_too_many_fields
from simd.serving.gateway.relay import MESSAGE_BYTES, StreamFault
from simd_client.core.journal import Journal, as_block
from simd_client.transport import Reply
from simd_client.transport.local import LocalTransport
from simd_client.wire import ops
from simd_client.wire import simd_pb2 as pb
from simd_client.wire.columns import Block, pack_request, unpack_reply
from simd_client.wire.limits import too_large
from simd_client.wire.reasons import Episode, Reason

MAX_UNANSWERED = 16384
_LONGEST_ID = 64
_SAFE_BYTES = 2**17
_OPS = frozenset(pb.Op.values()) - {pb.OP_UNSPECIFIED}


class _Call(NamedTuple):
    number: int
    op: int
    layout: bytes
    data: bytes
    timeout: float = 0.0


@dataclass
class Record:
    """What the gateway knows of an instance. It outlives a stream, for an owner that comes back."""

    owner: str
    journal: Journal = field(default_factory=Journal)
    generation: int = 0
    to_restore: deque[Block] = field(default_factory=deque)
    loss: pb.Loss | None = None
    """Until the next reset."""


class Calls:
    def __init__(self, transport: LocalTransport, owner: str, records: dict[str, Record], message_limit: int) -> None:
        self._transport, self._owner, self._records, self._limit = transport, owner, records, message_limit
        self._queues: dict[str, tuple[Record, deque[_Call]]] = {}
        self._numbers = itertools.count(secrets.randbits(62) + 1)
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
            size = len(call.layout) + len(call.data)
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

    def _open(self, instance: str) -> tuple[Record, deque[_Call]]:
        record = self._records.get(instance)
        if not (record and self._owner and record.owner == self._owner):
            record = Record(self._owner)
        return self._queues.setdefault(instance, (record, deque()))

    def _refuse(self, instance: str, call: _Call, problem: str) -> None:
        self._hold(instance, call, error=pb.Error(types=["builtins.ValueError"], message=problem))

    def _hold(self, instance: str, call: _Call, **outcome: object) -> None:
        self._held.append(pb.Reply(instance=instance, number=call.number, **outcome))  # type: ignore[arg-type]

    def _advance(self, instance: str) -> None:
        record, queue = self._queues[instance]
        while queue and record.loss and queue[0].op in ops.NEED_AN_EPISODE:
            self._finish(instance, loss=record.loss)
        if not queue:
            return
        call, number = queue[0], next(self._numbers)
        if record.to_restore:
            request = pack_request(number, ops.REPLAYING, 0.0, [record.to_restore[0]])
        else:
            op = ops.STEP if call.op == ops.STEP_AND_RESET else call.op
            request = pack_request(
                number, 0, min(max(call.timeout, 0.0), 1e9), [Block(op, (0,), call.layout, call.data)]
            )
        self._transport.submit(instance, record.generation, (0,), request)

    def _finish(self, instance: str, **outcome: object) -> None:
        self.unanswered -= 1
        self._hold(instance, self._queues[instance][1].popleft(), **outcome)

    def answer(self, replies: list[Reply]) -> list[bytes]:
        for instance, generation, head, bulk, loss in replies:
            record = self._queues[instance][0]
            if loss is None and record.to_restore:
                record.to_restore.popleft()
            else:
                for block in unpack_reply(head, bulk):
                    self._take(instance, block)
            if loss is None:
                record.generation, self._records[instance] = generation, record
            else:
                self._lose(instance, loss)
            self._advance(instance)
        if not self._held or (self.unanswered and not self._eager):
            return []
        held, self._held, instances, self._table = self._held, [], self._table, []
        return list(_serialize(held, instances, min(self._limit, MESSAGE_BYTES)))

    def _take(self, instance: str, block: Block) -> None:
        if block.code == ops.NOTICE:
            return
        record, queue = self._queues[instance]
        call, result = queue[0], pb.Value(layout=block.layout, data=bytes(block.data))
        if block.code != ops.STEPPED:
            self._table = []
        if block.code == ops.STATE:
            record.journal.add_state(result.layout, result.data)
        elif block.code == ops.RAISED:
            self._finish(instance, error=pb.Error.FromString(block.values()[0]))
        elif block.code == ops.ENDED and call.op == ops.STEP_AND_RESET:
            self._hold(instance, call, result=result, more=True)
            queue[0] = _Call(call.number, ops.RESET, b"", b"")
        else:
            record.journal.record(call.op, call.layout, call.data, block.code, block.layout, block.data)
            record.loss = None if block.code == ops.BEGAN else record.loss
            self._finish(instance, result=result)

    def _lose(self, instance: str, loss: pb.Loss) -> None:
        (record, queue), fate = self._queues[instance], Reason(loss.reason).fate
        record.generation = record.generation if fate.is_final else loss.generation + 1
        if fate.episode is Episode.UNTOUCHED:
            record.to_restore = deque(as_block(entry, 0) for entry in record.journal.to_restore(episode=False))
            return
        loss.in_call &= not record.to_restore
        record.journal, record.to_restore = Journal(), deque()
        while queue:
            self._finish(instance, loss=loss)
            loss.in_call = False
        record.loss = None if fate.is_final else loss


def _parse(raw: bytes, room: int) -> pb.Calls:
    too_many = StreamFault(grpc.StatusCode.RESOURCE_EXHAUSTED, f"more than {MAX_UNANSWERED} calls are unanswered")
    # Counted before parsing, which takes forty times the memory for a message of empty calls.
    if len(raw) > _SAFE_BYTES and has_too_many_fields(raw, 2 * MAX_UNANSWERED + 8, within=(3, 3)):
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


def _calls_in(message: pb.Calls) -> Iterator[tuple[str, _Call]]:
    for call in message.calls:
        yield call.instance, _Call(call.number, call.op, call.argument.layout, call.argument.data, call.timeout)
    op, layout = message.steps.op, message.steps.actions.layout
    for instance, row in zip(message.steps.instances, message.steps.actions.rows, strict=True):
        yield instance, _Call(0, op, layout, row)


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
