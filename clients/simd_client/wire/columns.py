"""Requests and replies. Each is a list of blocks: rows that have one op or status, and one layout.

A block's rows lie end to end, so each number or array in its layout is a strided column. A row that is unlike
its neighbours is simply in another block, and slows no other row.

    request   number, timeout, flags, last op | block...
    reply     block...                         and its bulk, which holds large rows
    block     code, sizes, offset in the bulk | rows | layout | data, unless that is in the bulk
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import struct
from collections.abc import Container, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from simd_client.wire.decoding import Malformed, decode, plan_for
from simd_client.wire.encoding import Buffer, encode, row_layout
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.ops import ALWAYS_COMPRESS, COMPRESS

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

    __slots__ = ("_code", "_data", "_label", "_layout", "_rows", "_size")
    _label: bytes
    _data: slice
    _code: int
    _rows: tuple[int, ...]
    _layout: bytes

    def __init__(self) -> None:
        self._size = -1

    def read(self, head: bytes, bulk: Buffer) -> list[Block]:
        if len(head) == self._size and head.startswith(self._label):
            return [Block(self._code, self._rows, self._layout, head[self._data])]
        blocks = unpack_reply(head, bulk)
        if len(blocks) == 1 and not bulk:
            self._size, block = -1, blocks[0]  # An interrupt must not leave half of each.
            self._code, self._rows, self._layout = block.code, block.rows, block.layout
            self._data = slice(len(head) - len(block.data), None)
            self._label, self._size = head[: self._data.start], len(head)
        return blocks


def pack_blocks(blocks: Iterable[Block]) -> bytes:
    parts: list[Buffer] = []
    for block in blocks:
        parts += pack_label(block.code, block.rows, block.layout, len(block.data)), block.data
    return b"".join(parts)


def pack_request(number: int, flags: int, timeout: float, blocks: Sequence[Block]) -> bytes:
    """`timeout` can only shorten the instance's own deadline; 0 leaves that as it is."""
    return REQUEST.pack(number, timeout, flags | blocks[-1].code << OP_SHIFT) + pack_blocks(blocks)


def unpack_request(request: bytes) -> list[Block]:
    return unpack_reply(request, b"", REQUEST.size)


def number_of(request: bytes) -> int:
    return int.from_bytes(request[:NUMBER_BYTES], "little")


# Below this ratio, compressing takes longer than a fast network would.
_WORTHWHILE_RATIO = 2.0
_LONGEST_PAUSE = 256


@functools.lru_cache(maxsize=None)
def lz4() -> Any:
    """The codec, or None if it is not installed."""
    return importlib.import_module("lz4.block") if importlib.util.find_spec("lz4") else None


class Compressor:
    """After rows that do not shrink, such as noise, it tries less and less often."""

    def __init__(self) -> None:
        self._pause = self._skips = 0

    def shrink(self, parts: Sequence[Buffer], size: int, flags: int) -> list[Buffer] | None:
        if not flags & (COMPRESS | ALWAYS_COMPRESS) or lz4() is None:
            return None
        if self._skips and not flags & ALWAYS_COMPRESS:
            self._skips -= 1
            return None
        whole = b"".join(parts)
        compressed = lz4().compress(whole, store_size=False)
        pays = len(compressed) * _WORTHWHILE_RATIO < size
        self._pause = self._skips = 0 if pays else min(4 * self._pause + 4, _LONGEST_PAUSE)
        return [compressed] if len(compressed) < size else None


def expand(data: Buffer, size: int) -> memoryview:
    if lz4() is None or size > 255 * len(data):  # lz4 shrinks nothing further.
        raise Malformed("a row is compressed in a way that was not asked for")
    try:
        return memoryview(lz4().decompress(data, uncompressed_size=size))
    except (lz4().LZ4BlockError, OverflowError) as error:
        raise Malformed(f"a compressed row is damaged: {error}") from None
