"""A layout and its bytes back to Python values.

A layout is checked once and becomes a plan, in which every leaf knows its offset. Plans are cached.
"""

from __future__ import annotations

import base64
import binascii
import functools
import math
import pickle
import re
import struct
from typing import Any, Callable

import numpy as np
from google.protobuf.message import DecodeError

from simd_client.wire import classes, objects
from simd_client.wire.encoding import Buffer
from simd_client.wire.limits import MAX_DEPTH, MAX_FILLED_BYTES, MAX_LAYOUT_BYTES, MAX_NODES, LayoutCache
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.records import BUILDERS, MAY_HOLD_RANGES, Placeholder
from simd_client.wire.simd_pb2 import Layout, Value
from simd_client.wire.spaces import SPACE_BUILDERS, add_details

_DTYPE = re.compile(r"[<>|][biufcSUMm][1-9]\d{0,8}(\[\w{1,8}\])?", re.ASCII)
_NUMBERS = {
    Layout.BOOL: (struct.Struct("?"), np.dtype(bool)),
    Layout.INT: (struct.Struct("<q"), np.dtype("<i8")),
    Layout.FLOAT: (struct.Struct("<d"), np.dtype("<f8")),
}
_unpack_float = _NUMBERS[Layout.FLOAT][0].unpack_from
_MOST_DOUBLINGS = 6


class Malformed(ValueError):
    """The bytes are not a value."""


class Node:
    __slots__ = ()
    span = slice(0, 0)
    """A leaf's bytes."""

    def read(self, data: Buffer) -> Any:
        """A fresh value, which shares nothing with `data`."""
        raise NotImplementedError

    def column(self, data: Buffer, count: int, stride: int) -> Any:
        """A view of this node in `count` values that lie end to end; None unless it is a number or an array of them."""
        return None

    def rows(self, data: Buffer, count: int, stride: int) -> list[Any]:
        """As `read`, for each of those values."""
        view = memoryview(data)
        return [self.read(view[index * stride : (index + 1) * stride]) for index in range(count)]


class Constant(Node):
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self, data: Buffer) -> Any:
        return self.value


class Number(Node):
    __slots__ = ("dtype", "format", "offset", "span")
    shape = ()

    def __init__(self, format: struct.Struct, dtype: np.dtype[Any], offset: int) -> None:
        self.format, self.dtype, self.offset = format, dtype, offset
        self.span = slice(offset, offset + format.size)

    def read(self, data: Buffer) -> Any:
        return self.format.unpack_from(data, self.offset)[0]

    def column(self, data: Buffer, count: int, stride: int) -> Any:
        return np.ndarray(count, self.dtype, data, self.offset, stride)

    def rows(self, data: Buffer, count: int, stride: int) -> list[Any]:
        return self.column(data, count, stride).tolist()  # type: ignore[no-any-return]


class Blob(Node):
    __slots__ = ("span", "text")

    def __init__(self, span: slice, text: bool) -> None:
        self.span, self.text = span, text

    def read(self, data: Buffer) -> Any:
        return str(data[self.span], "utf-8", "surrogatepass") if self.text else bytes(data[self.span])


class Array(Node):
    __slots__ = ("_strides", "dtype", "offset", "shape", "span")

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> None:
        self.dtype, self.shape, self.offset = dtype, shape, offset
        self.span = slice(offset, offset + math.prod(shape) * dtype.itemsize)
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._strides = strides if dtype.kind in "biufc" and 0 not in shape and len(shape) < 32 else None

    def read(self, data: Buffer) -> Any:
        return np.ndarray(self.shape, self.dtype, data, self.offset).copy()

    def column(self, data: Buffer, count: int, stride: int) -> Any:
        if self._strides is None:
            return None
        return np.ndarray((count, *self.shape), self.dtype, data, self.offset, (stride, *self._strides))

    def rows(self, data: Buffer, count: int, stride: int) -> list[Any]:
        if self._strides is None or (type(self) is Array and not self.shape):  # A 0-d array is no scalar.
            return super().rows(data, count, stride)
        return list(self.column(data, count, stride).copy())


class Scalar(Array):
    __slots__ = ()

    def read(self, data: Buffer) -> Any:
        return np.ndarray((), self.dtype, data, self.offset)[()]


class Float64(Scalar):
    """The commonest member of an info, by a quicker way."""

    __slots__ = ()

    def read(self, data: Buffer) -> Any:
        return np.float64(_unpack_float(data, self.offset)[0])


class FilledArray(Node):
    __slots__ = ("element", "shape", "span")

    def __init__(self, element: Array, shape: tuple[int, ...]) -> None:
        self.element, self.shape, self.span = element, shape, element.span

    def read(self, data: Buffer) -> Any:
        return np.full(self.shape, self.element.read(data))


class Sequence(Node):
    __slots__ = ("build", "items")

    def __init__(self, build: type, items: list[Node]) -> None:
        self.build, self.items = build, items

    def read(self, data: Buffer) -> Any:
        return self.build([item.read(data) for item in self.items])


class Dict(Node):
    __slots__ = ("items",)

    def __init__(self, items: dict[str, Node]) -> None:
        self.items = items

    def read(self, data: Buffer) -> Any:
        return {key: item.read(data) for key, item in self.items.items()}

    def rows(self, data: Buffer, count: int, stride: int) -> list[Any]:
        if count == 1:
            return [self.read(data)]
        columns = [item.rows(data, count, stride) for item in self.items.values()]
        return [dict(zip(self.items, row)) for row in zip(*columns)] if columns else [{} for _ in range(count)]


class Record(Node):
    __slots__ = ("build", "details", "items", "name")

    def __init__(self, name: str, items: list[Node], details: str, build: Any) -> None:
        self.name, self.items, self.details, self.build = name, items, details, build

    def read(self, data: Buffer) -> Any:
        items = [item.read(data) for item in self.items]
        try:
            built = self.build(*items)
            return add_details(built, self.name, self.details) if self.details else built
        except Warning:  # The user has made it an error.
            raise
        except Exception as error:  # The builders are other libraries' constructors.
            raise Malformed(f"cannot build a {self.name} here: {error}") from error


def _doublings(records: tuple[str, ...]) -> int:
    """Each of these spaces may keep a batched copy of all that it holds."""
    return records.count("Sequence") + records.count("Graph")


class Plan:
    """How to read any data that has one layout."""

    def __init__(self, layout: bytes, may_load: bool = False) -> None:
        if len(layout) > MAX_LAYOUT_BYTES:
            raise Malformed(f"the layout is over the limit of {MAX_LAYOUT_BYTES} bytes")
        try:
            message = Layout.FromString(layout) if layout else Layout(kind=Layout.NONE)
        except DecodeError as error:
            raise Malformed(f"the layout does not parse: {error}") from None
        self.size, self.holds_pickles, self._may_load = 0, False, may_load
        self.placeholders: set[str] = set()
        self.modules: set[str] = set()
        """Those of the classes that it names."""
        self._nodes = self._filled_bytes = 0
        self.root = self._node(message, 1, ())

    def check(self, data: Buffer, count: int = 1) -> Node:
        if len(data) != self.size * count:
            raise Malformed(f"the layout describes {self.size * count} bytes, but {len(data)} came")
        return self.root

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size

    def _node(self, layout: Layout, depth: int, within: tuple[str, ...]) -> Node:
        """`within` names the records around it, less plain containers. Their builders may expand what they get."""
        self._nodes += 1
        if depth > MAX_DEPTH or self._nodes > MAX_NODES:
            raise Malformed(f"the layout is over the limit of {MAX_DEPTH} levels or {MAX_NODES} items")
        kind = layout.kind
        if kind == Layout.NONE:
            return Constant(None)
        if kind in _NUMBERS:
            return Number(*_NUMBERS[kind], self._take(_NUMBERS[kind][0].size))
        if kind in (Layout.TEXT, Layout.BYTES):
            return Blob(slice(self._take(layout.size), self.size), kind == Layout.TEXT)
        if kind in (Layout.ARRAY, Layout.SCALAR, Layout.FILLED):
            return self._array(layout, within)
        if kind == Layout.OPAQUE:
            self.placeholders.add(layout.name)
            return Constant(Placeholder(layout.name))
        if kind == Layout.RECORD:
            if layout.name not in BUILDERS or (layout.name == "range" and within):
                raise Malformed(f"unexpected record {layout.name[:80]!r}")
            within += () if layout.name in MAY_HOLD_RANGES else (layout.name,)
            if _doublings(within) > _MOST_DOUBLINGS:
                raise Malformed(f"Sequence and Graph spaces are nested more than {_MOST_DOUBLINGS} deep")
        items = [self._node(item, depth + 1, within) for item in layout.items]
        if kind == Layout.RECORD and layout.name in classes.BUILDERS:
            self.modules.update(layout.keys[:1])
            return Record(layout.name, items, "", functools.partial(classes.BUILDERS[layout.name], *layout.keys))
        if kind == Layout.RECORD:
            is_pickle = layout.name == objects.RECORD
            self.holds_pickles |= is_pickle
            details = layout.keys[0] if layout.keys and layout.name in SPACE_BUILDERS else ""
            build = pickle.loads if is_pickle and self._may_load else BUILDERS[layout.name]
            return Record(layout.name, items, details, build)
        if kind in (Layout.LIST, Layout.TUPLE):
            return Sequence(list if kind == Layout.LIST else tuple, items)
        if kind == Layout.DICT and len(layout.keys) == len(items):
            return Dict(dict(zip(layout.keys, items)))
        raise Malformed(f"a node of kind {kind} is unknown, or its keys do not match its items")

    def _array(self, layout: Layout, within: tuple[str, ...]) -> Node:
        try:
            if not _DTYPE.fullmatch(layout.dtype):
                raise TypeError
            dtype = np.dtype(layout.dtype)
        except (TypeError, ValueError):
            raise Malformed(f"unknown dtype {layout.dtype[:80]!r}") from None
        if len(layout.shape) > 32:
            raise Malformed("an array has more than 32 dimensions")
        shape = tuple(layout.shape)
        size = math.prod(shape) * dtype.itemsize
        if within and within[-1] != "Box" and (layout.kind == Layout.FILLED or (not size and sum(shape) > 2**14)):
            raise Malformed(f"a {within[-1]} cannot hold a long array that takes no bytes")
        if layout.kind == Layout.ARRAY:
            return Array(dtype, shape, self._take(size))
        if layout.kind == Layout.SCALAR:
            return (Float64 if layout.dtype == "<f8" else Scalar)(dtype, (), self._take(dtype.itemsize))
        self._filled_bytes += size << _doublings(within)
        if self._filled_bytes > MAX_FILLED_BYTES:
            raise Malformed(f"filled arrays are over the limit of {MAX_FILLED_BYTES} bytes")
        return FilledArray(Array(dtype, (), self._take(dtype.itemsize)), shape)


_plans: list[LayoutCache[bytes, Plan]] = [LayoutCache(), LayoutCache()]
"""Those that refuse pickles, and those that load them."""


def plan_for(layout: bytes, permission: Permission = PLAIN) -> Plan:
    plans = _plans[permission.load]
    return plans.get(layout) or plans.keep(layout, Plan(layout, permission.load), layout)


def decode(layout: bytes, data: Buffer, permission: Permission = PLAIN) -> Any:
    root = plan_for(layout, permission).check(data)
    try:
        return root.read(data)
    except Malformed:
        raise
    except (ValueError, OverflowError, SystemError) as error:  # Bad text, or a shape that NumPy refuses.
        raise Malformed(f"the data does not fit its layout: {error}") from None


def from_base64(text: str, permission: Permission = PLAIN, need: Callable[[str], object] = str) -> Any:
    """`need` is first told the module of each class that the value names."""
    try:
        value = Value.FromString(base64.b64decode(text, validate=True))
    except (binascii.Error, DecodeError) as error:
        raise Malformed(f"not a base64 Value: {error}") from None
    for module in plan_for(value.layout, permission).modules:
        need(module)
    return decode(value.layout, value.data, permission)
