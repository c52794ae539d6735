"""Results to the blocks of a reply. Each is encoded at once, since an env may reuse its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from simd_client.wire import compression
from simd_client.wire.columns import pack_bulk_row, pack_label
from simd_client.wire.encoding import Buffer, encode_parts
from simd_client.wire.limits import LayoutCache, too_large
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.row_packer import Packer, compile_packer

_LARGE_ROW_BYTES = 8192
# Compiling takes about as long as it saves on so many rows.
_ROWS_BEFORE_COMPILING = 100


class _Form:
    """The rows so far that have one status and one layout."""

    __slots__ = ("code", "label", "labelled", "layout", "packer", "parts", "rows", "seen")

    def __init__(self, code: int, layout: bytes) -> None:
        self.code, self.layout, self.seen = code, layout, 0
        self.packer: Packer | None = None
        self.rows: list[int] = []
        self.parts: list[Buffer] = []
        self.label, self.labelled = b"", self.rows[:]
        """That of its last block, and that block's rows, which are likely to come again."""


class ReplyWriter:
    """One writer serves reply after reply."""

    def __init__(self, room: Callable[[], memoryview], limit: int, permission: Permission = PLAIN) -> None:
        """`room` gives the place for the bulk, and `limit` bounds each value."""
        self._room, self._limit, self._permission = room, limit, permission
        self._compressor = compression.Compressor()
        self._forms: LayoutCache[tuple[int, bytes], _Form] = LayoutCache()
        self._usual: dict[int, _Form] = {}
        """By status: the latest form that has a packer."""
        self._open: list[_Form] = []
        self._head: list[Buffer] = []
        self.flags = 0
        """Those of the request."""
        self.bulk_size = 0

    def add(self, code: int, row: int, value: Any) -> None:
        form = self._usual.get(code)
        if form is not None and (data := form.packer(value)) is not None:  # type: ignore[misc]
            form.parts.append(data)
        else:
            layout, size, parts = encode_parts(value, True, self._permission)
            if size >= _LARGE_ROW_BYTES or len(layout) >= _LARGE_ROW_BYTES:
                self._add_large(code, row, layout, size, parts)
                return
            form = self._form(code, layout)
            form.parts += parts
        if not form.rows:
            self._open.append(form)
        form.rows.append(row)

    def _form(self, code: int, layout: bytes) -> _Form:
        form = self._forms.get((code, layout)) or self._forms.keep((code, layout), _Form(code, layout), layout)
        form.seen += 1
        if form.seen == _ROWS_BEFORE_COMPILING:
            form.packer = compile_packer(layout)
        if form.packer:
            self._usual[code] = form
        return form

    def _add_large(self, code: int, row: int, layout: bytes, size: int, parts: Sequence[Buffer]) -> None:
        if len(layout) + size > self._limit:
            raise too_large(len(layout) + size, self._limit)
        if compressed := self._compressor.shrink(parts, size, self.flags):
            parts, size = compressed, sum(map(len, compressed))
        room, offset = self._room(), -(-self.bulk_size // 64) * 64
        needed = offset + size + len(layout) + sum(map(len, self._head))
        if needed + 2**19 > len(room):  # The small rows, and this row's error, must still fit.
            raise too_large(needed, len(room) - 2**19)
        position = offset
        for part in parts:
            room[position : position + len(part)] = part
            position += len(part)
        self.bulk_size = position
        self._head.append(pack_bulk_row(code, row, layout, size, offset, bool(compressed)))

    def close_blocks(self) -> None:
        """Keeps the order of one env's results: what is added next comes after all that is there."""
        head = self._head
        for form in self._open:
            if form.rows != form.labelled:
                form.label = pack_label(form.code, form.rows, form.layout, sum(map(len, form.parts)))
            head.append(form.label)
            head += form.parts
            form.labelled, form.rows, form.parts = form.rows, [], []
        self._open = []

    def so_far(self) -> tuple[bytes, int]:
        """The head, and the size of the bulk."""
        self.close_blocks()
        return b"".join(self._head), self.bulk_size

    def finish(self) -> tuple[bytes, int]:
        """As `so_far`, and begins the next reply."""
        self.close_blocks()
        reply = b"".join(self._head), self.bulk_size
        self._head, self.bulk_size = [], 0
        return reply
