"""Requests and replies. Each is a list of blocks: rows that have one op or status, and one layout.

A block's rows lie end to end, so each number or array in its layout is a strided column. A row that is unlike
its neighbours is simply in another block, and slows no other row.

    request   number, timeout, flags, last op | block...
    reply     block...                         and its bulk, which holds large rows
    block     code, sizes, offset in the bulk | rows | layout | data, unless that is in the bulk

Over gRPC, several of these travel in one message, as parcels. The gateway reads only each parcel's label.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import struct
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter
from typing import Any, Tuple

import numpy as np

from simd_client.wire.decoding import Malformed, decode, plan_for
from simd_client.wire.encoding import Buffer, encode, row_layout
from simd_client.wire.objects import PLAIN, Permission

REQUEST = struct.Struct("<QfI")
OP_SHIFT = 8
"""The op is the second byte of a request's last word, and the flags are the other bits."""
NUMBER_BYTES = 8
_BLOCK = struct.Struct("<BIIII")
_INLINE, _COMPRESSED = 0xFFFFFFFF, 0x80
_ONE_ROW = struct.Struct(f"{_BLOCK.format}I")
_BLOCK_BYTES = _BLOCK.size
_LARGEST_JOINED_BYTES = 4096
_FORM, _ROWS, _DATA = attrgetter("code", "layout"), attrgetter("rows"), attrgetter("data")
MOST_PARCELS = 16384
_LABEL = struct.Struct("<8sIIII")
_LABEL_BYTES = _LABEL.size

Parcel = Tuple[str, int, bytes, bytes, Buffer]
"""The worker's id, its generation, a note, and the message's head and bulk.

A request's note is the client's indices for the worker's envs, in a stream's first request to it. A reply's note
is its Loss, if it has one.
"""


class Block:
    __slots__ = ("__weakref__", "code", "data", "layout", "rows")

    def __init__(self, code: int, rows: tuple[int, ...], layout: bytes = b"", data: Buffer = b"") -> None:
        self.code = code
        self.layout = layout
        self.data = data
        self.rows = rows
        """The envs, by the client's own indices."""

    @classmethod
    def of(cls, code: int, row: int, value: Any, lenient: bool = False, permission: Permission = PLAIN) -> Block:
        return cls(code, (row,), *encode(value, lenient, permission))

    def values(self, permission: Permission = PLAIN) -> Sequence[Any]:
        count = len(self.rows)
        if count == 1:
            return (decode(self.layout, self.data, permission),)
        plan = plan_for(self.layout, permission)
        try:
            return plan.check(self.data, count).rows(self.data, count, plan.size)
        except (ValueError, OverflowError, SystemError) as error:  # Bad text, or a shape that NumPy refuses.
            raise Malformed(f"the rows do not fit their layout: {error}") from error.__cause__

    def data_of(self, row: int) -> Buffer:
        size = len(self.data) // len(self.rows)
        start = self.rows.index(row) * size
        return self.data[start : start + size]

    def only(self, row: int) -> Block:
        return self if self.rows == (row,) else Block(self.code, (row,), self.layout, self.data_of(row))


def action_blocks(op: int, rows: tuple[int, ...], actions: Any, permission: Permission = PLAIN) -> list[Block]:
    """One block if `actions` is a numeric array, and otherwise one for each run of actions that are alike."""
    if len(actions) != len(rows):
        raise ValueError(f"{len(actions)} actions were given for {len(rows)} envs")
    if type(actions) is np.ndarray and actions.dtype.kind in "biuf" and actions.dtype.isnative:
        return [Block(op, rows, row_layout(actions), actions.tobytes())]
    blocks, each = [], [encode(action, False, permission) for action in actions]
    for layout, run in itertools.groupby(zip(rows, each), lambda action: action[1][0]):
        own, encoded = zip(*run)
        blocks.append(Block(op, own, layout, b"".join([data for _, data in encoded])))
    return blocks


def select(blocks: Iterable[Block], wanted: Container[int]) -> list[Block]:
    """The parts of `blocks` that are for the rows `wanted`."""
    selected = []
    for block in blocks:
        rows = tuple([row for row in block.rows if row in wanted])
        if rows == block.rows:
            selected.append(block)
        elif rows:
            selected.append(Block(block.code, rows, block.layout, b"".join(map(block.data_of, rows))))
    return selected


def join_alike(blocks: Iterable[Block]) -> list[Block]:
    """Makes one block of neighbours that have one code and layout, unless copying their rows would cost too much."""
    joined = []
    for (code, layout), run in itertools.groupby(blocks, _FORM):
        alike = list(run)
        if len(alike) > 1 and len(alike[0].data) < _LARGEST_JOINED_BYTES * len(alike[0].rows):
            rows = tuple(itertools.chain.from_iterable(map(_ROWS, alike)))
            alike = [Block(code, rows, layout, b"".join(map(_DATA, alike)))]
        joined += alike
    return joined


def pack_label(code: int, rows: Sequence[int], layout: bytes, size: int) -> bytes:
    """All of a block but its data."""
    if len(rows) == 1:
        return _ONE_ROW.pack(code, 1, len(layout), size, _INLINE, rows[0]) + layout
    return struct.pack(f"{_BLOCK.format}{len(rows)}I", code, len(rows), len(layout), size, _INLINE, *rows) + layout


def pack_bulk_row(code: int, row: int, layout: bytes, size: int, offset: int, compressed: bool) -> bytes:
    return _ONE_ROW.pack(code | _COMPRESSED if compressed else code, 1, len(layout), size, offset, row) + layout


def unpack_reply(head: bytes, bulk: Buffer, position: int = 0) -> list[Block]:
    """Large rows are views of `bulk`."""
    blocks: list[Block] = []
    end = len(head)
    try:
        while position < end:
            code, count, layout_size, size, offset, row = _ONE_ROW.unpack_from(head, position)
            position += _BLOCK_BYTES
            rows = (row,) if count == 1 else struct.unpack_from(f"<{count}I", head, position)
            start = position + 4 * count
            position = start + layout_size
            layout = head[start:position]
            if offset == _INLINE:
                data: Buffer = head[position : position + size]
                position += size
            else:
                data = bulk[offset : offset + size]
            if position > end or len(data) != size or not count:
                raise struct.error("a block is empty, or runs past the end")
            if code & _COMPRESSED:
                code, data = code ^ _COMPRESSED, expand(data, plan_for(layout).size)
            blocks.append(Block(code, rows, layout, data))
    except struct.error as error:
        raise Malformed(f"not a list of blocks: {error}") from None
    return blocks


class ReplyReader:
    """For one worker's replies. Most differ from the one before only in their data, and need not be parsed again."""

    def __init__(self) -> None:
        self._last: tuple[int, bytes, slice, int, tuple[int, ...], bytes] = (-1, b"", slice(0), 0, (), b"")

    def read(self, head: bytes, bulk: Buffer) -> list[Block]:
        size, label, span, code, rows, layout = self._last
        if len(head) == size and head.startswith(label):
            return [Block(code, rows, layout, head[span])]
        blocks = unpack_reply(head, bulk)
        if len(blocks) == 1 and not bulk:
            block, start = blocks[0], len(head) - len(blocks[0].data)
            self._last = len(head), head[:start], slice(start, None), block.code, block.rows, block.layout
        return blocks


def pack_blocks(blocks: Iterable[Block]) -> bytes:
    parts: list[Buffer] = []
    for block in blocks:
        parts += pack_label(block.code, block.rows, block.layout, len(block.data)), block.data
    return b"".join(parts)


def unpack_request(request: bytes) -> list[Block]:
    return unpack_reply(request, b"", REQUEST.size)


def number_of(request: bytes) -> int:
    return int.from_bytes(request[:NUMBER_BYTES], "little")


@functools.lru_cache(maxsize=None)
def lz4() -> Any:
    """The codec for large rows, or None if it is not installed."""
    return importlib.import_module("lz4.block") if importlib.util.find_spec("lz4") else None


def expand(data: Buffer, size: int) -> memoryview:
    if lz4() is None or size > 255 * len(data):  # lz4 shrinks nothing further.
        raise Malformed("a row is compressed in a way that was not asked for")
    try:
        return memoryview(lz4().decompress(data, uncompressed_size=size))
    except (lz4().LZ4BlockError, OverflowError) as error:
        raise Malformed(f"a compressed row is damaged: {error}") from None


def pack_parcels(parcels: Iterable[Parcel], eager: bool = False) -> bytes:
    """`eager` asks for each reply as soon as it is ready."""
    parts: list[Buffer] = [b"\1" if eager else b"\0"]
    for worker, generation, note, head, bulk in parcels:
        parts += (_LABEL.pack(worker.encode(), generation, len(note), len(head), len(bulk)), note, head, bulk)
    return b"".join(parts)


def unpack_parcels(message: bytes) -> tuple[list[Parcel], bool]:
    parcels: list[Parcel] = []
    position, end, view = 1, len(message), memoryview(message)
    try:
        while position < end:
            worker, generation, note_size, head_size, bulk_size = _LABEL.unpack_from(message, position)
            note = position + _LABEL_BYTES
            head = note + note_size
            bulk = head + head_size
            position = bulk + bulk_size
            if position > end or len(parcels) >= MOST_PARCELS:
                raise struct.error("one runs past the end, or there are too many")
            parcels.append((worker.decode(), generation, message[note:head], message[head:bulk], view[bulk:position]))
    except (struct.error, UnicodeDecodeError) as error:
        raise Malformed(f"not a list of parcels: {error}") from None
    return parcels, message[:1] == b"\1"


def keep_freed_pages(size: int) -> None:
    """Frees one untouched block, since glibc keeps free memory only up to twice the largest so far, of 32 MiB at most.

    Otherwise each step can give the pages of its messages back, and fault them in again.
    """
    bytes(min(size, 31 * 2**20))
