"""Results to the blocks of a reply. Each is encoded at once, since an env may reuse its arrays.

A layout that keeps coming is compiled to one function, which checks a value against it and packs its columns.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from simd_client.wire import decoding
from simd_client.wire.columns import lz4, pack_bulk_row, pack_label
from simd_client.wire.encoding import Buffer, encode_parts
from simd_client.wire.limits import LayoutCache, too_large
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.ops import ALWAYS_COMPRESS, COMPRESS

Packer = Callable[[Any], "bytes | None"]
"""The data that `encode` would give, or None if the value has another layout."""

_LARGE_ROW_BYTES = 8192
# Compiling takes about as long as it saves on so many rows.
_ROWS_BEFORE_COMPILING = 100
# Below this ratio, compressing takes longer than a fast network would.
_WORTHWHILE_RATIO = 2.0
_LONGEST_PAUSE = 256
_NUMBERS = {"?": bool, "<q": int, "<d": float}
_SCALARS = {"|b1": "?", "<i4": "i", "<i8": "q", "<f4": "f"}


class _Source:
    """Nothing that comes from a value is written into the source: keys and types reach it as constants."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.formats: list[str] = []
        self.columns: list[str] = []
        self.constants: dict[str, Any] = {"error": struct.error}
        self._variables = 0

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def require(self, name: str, kind: type, *otherwise: str) -> None:
        self.lines.append(f"if {' or '.join([f'type({name}) is not {self.constant(kind)}', *otherwise])}: return None")

    def unpack(self, source: str, nodes: list[decoding.Node]) -> bool:
        names = [f"v{self._variables + index}" for index in range(len(nodes))]
        self._variables += len(nodes)
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        return all(self.add(name, node) for name, node in zip(names, nodes))

    def add(self, name: str, node: decoding.Node) -> bool:
        """False if the node fits no column."""
        if isinstance(node, decoding.Dict):
            keys = f"tuple({name}) != {self.constant(tuple(node.items))}" if node.items else name
            self.require(name, dict, keys)
            return self.unpack(f"{name}.values()", list(node.items.values()))
        if isinstance(node, decoding.Sequence):
            self.require(name, node.build, f"len({name}) != {len(node.items)}")
            return self.unpack(name, node.items)
        if isinstance(node, (decoding.Number, decoding.Float64)):
            code = node.format.format if isinstance(node, decoding.Number) else "d"
            self.require(name, _NUMBERS.get(code, np.float64))
            self.formats.append(code[-1])
            self.columns.append(name)
            return True
        if not (isinstance(node, decoding.Array) and node.dtype.kind in "biufc"):
            return False
        if isinstance(node, decoding.Scalar):
            self.require(name, node.dtype.type)
            if node.dtype.str in _SCALARS:  # A scalar's tobytes() goes by way of an array.
                code = _SCALARS[node.dtype.str]
                if code == "f":  # A NaN may change its bits on the way.
                    self.lines.append(f"if ({name} := float({name})) != {name}: return None")
                self.formats.append(code)
                self.columns.append(name)
                return True
        else:
            dtype = self.constant(node.dtype)
            other_dtype = f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})"
            self.require(name, np.ndarray, other_dtype, f"{name}.shape != {self.constant(node.shape)}")
        self.formats.append(f"{node.span.stop - node.span.start}s")
        self.columns.append(f"{name}.tobytes()")
        return True


def compile_packer(layout: bytes) -> Packer | None:
    """None if the layout holds a value that fits no column."""
    source = _Source()
    if not source.add("value", decoding.plan_for(layout).root):
        return None
    pack = source.constant(struct.Struct("<" + "".join(source.formats)).pack)
    # Only an int beyond 64 bits gets past the checks and fails to pack.
    lines = [*source.lines, f"try: return {pack}({', '.join(source.columns)})", "except error: return None"]
    exec("\n ".join(["def packer(value):", *lines]), source.constants)
    return source.constants["packer"]  # type: ignore[no-any-return]


class _Compressor:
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
        self._compressor = _Compressor()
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
