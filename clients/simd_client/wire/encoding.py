"""Python values to a layout and its bytes.

One walk over a value collects its bytes and a hashable signature of its structure. Signatures repeat from
step to step, so protobuf runs only for a new one.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Mapping
from typing import Any, Union

import numpy as np

from simd_client.wire.limits import MAX_DEPTH, MAX_LAYOUT_BYTES
from simd_client.wire.records import Placeholder, split_record
from simd_client.wire.simd_pb2 import Layout
from simd_client.wire.spaces import Filled

Buffer = Union[bytes, memoryview]
Signature = tuple[Any, ...]

_NONE, _BOOL, _INT, _FLOAT = (Layout.NONE,), (Layout.BOOL,), (Layout.INT,), (Layout.FLOAT,)
_FLOAT64 = (Layout.SCALAR, np.dtype("<f8"), ())
_ARRAY, _TUPLE, _LIST, _DICT = Layout.ARRAY, Layout.TUPLE, Layout.LIST, Layout.DICT
_pack_int, _pack_float = struct.Struct("<q").pack, struct.Struct("<d").pack
_ndarray, _float64 = np.ndarray, np.float64
_PLAIN_TYPES: tuple[type, ...] = (int, float, str, bytes, tuple, list)
_PLAIN_DTYPES = "biufcSUMm"
_COPY_BELOW_BYTES = 8192
_CACHED_LAYOUTS, _CACHED_LAYOUT_BYTES = 512, 65536

_layouts: dict[Signature, bytes] = {}


class _TooDeep(ValueError):
    pass


def encode(value: Any, lenient: bool = False) -> tuple[bytes, bytes]:
    """The layout and data of `value`. What cannot travel is a TypeError, or a placeholder if `lenient`."""
    layout, parts = encode_parts(value, lenient)
    return layout, b"".join(parts)


def encode_rows(batch: Any) -> tuple[bytes, list[bytes]] | None:
    """The rows' one layout and each row's data; None unless `batch` is a numeric array with rows."""
    if type(batch) is not np.ndarray or batch.dtype.kind not in "biuf" or not batch.size or not batch.ndim:
        return None
    if not batch.dtype.isnative:  # Its scalars would be native.
        return None
    shape, raw = batch.shape, batch.tobytes()
    signature = (_ARRAY if len(shape) > 1 else Layout.SCALAR, batch.dtype, shape[1:])
    size = len(raw) // shape[0]
    rows = [raw[start : start + size] for start in range(0, len(raw), size)]
    return _layouts.get(signature) or _serialize(signature), rows


def encode_parts(value: Any, lenient: bool = False) -> tuple[bytes, list[Buffer]]:
    """As `encode`, with the data in pieces that may still be views of the value's own arrays."""
    parts: list[Buffer] = []
    try:
        signature = _walk(value, parts, 1, lenient)
    except _TooDeep:
        if not lenient:
            raise
        parts = []
        signature = _walk(_prune(value, ()), parts, 1, lenient)
    return _layouts.get(signature) or _serialize(signature), parts


def _walk(value: Any, parts: list[Buffer], depth: int, lenient: bool) -> Signature:
    kind = type(value)
    if kind is _float64:
        parts.append(_pack_float(value))
        return _FLOAT64
    if kind is _ndarray and value.dtype.kind in _PLAIN_DTYPES:
        if value.nbytes < _COPY_BELOW_BYTES:
            parts.append(value.tobytes())
        else:
            parts.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return (_ARRAY, value.dtype, value.shape)
    if kind is bool:
        parts.append(b"\1" if value else b"\0")
        return _BOOL
    if kind is float:
        parts.append(_pack_float(value))
        return _FLOAT
    if kind is int and -(2**63) <= value < 2**63:
        parts.append(_pack_int(value))
        return _INT
    if value is None:
        return _NONE
    if kind is tuple:
        return (_TUPLE, _walk_items(value, parts, depth, lenient))
    if kind is dict:
        for key in value:
            if type(key) is not str:
                break
        else:
            return (_DICT, _walk_items(value.values(), parts, depth, lenient), tuple(value))
    elif kind is list:
        return (_LIST, _walk_items(value, parts, depth, lenient))
    return _walk_rare(value, parts, depth, lenient)


def _walk_items(items: Any, parts: list[Buffer], depth: int, lenient: bool) -> Signature:
    if depth >= MAX_DEPTH:
        raise _TooDeep(f"the value holds itself, or is nested more than {MAX_DEPTH} levels deep")
    depth += 1
    return tuple([_walk(item, parts, depth, lenient) for item in items])


def _walk_rare(value: Any, parts: list[Buffer], depth: int, lenient: bool) -> Signature:
    kind = type(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcMm":
        parts.append(value.tobytes())
        return (Layout.SCALAR, value.dtype, ())
    if kind is str or kind is bytes:
        raw = value.encode("utf-8", "surrogatepass") if kind is str else value
        parts.append(raw)
        return (Layout.TEXT if kind is str else Layout.BYTES, len(raw))
    if kind is Filled:
        parts.append(value.array.flat[:1].tobytes())
        return (Layout.FILLED, value.array.dtype, value.array.shape)
    if kind is Placeholder:
        return (Layout.OPAQUE, value.type_name)
    record = split_record(value)
    if record:
        return (Layout.RECORD, _walk_items(record[1], parts, depth, lenient), record[0])
    plain = _plainer(value)
    if plain is not value:
        return _walk(plain, parts, depth, lenient)
    if lenient:
        return (Layout.OPAQUE, type_name(value))
    raise TypeError(
        f"a {type_name(value)} cannot be sent: simd carries plain data and pickles nothing. "
        "Build such objects in a factory, which runs in the worker."
    )


def _plainer(value: Any) -> Any:
    """The nearest value of a type that travels, or `value` itself if there is none."""
    if isinstance(value, enum.Enum):
        return value.value
    for base in _PLAIN_TYPES:
        if isinstance(value, base):
            return base(value)
    if isinstance(value, Mapping):
        return dict(value)
    if type(value) is not np.ndarray and hasattr(type(value), "__array__"):
        try:
            return np.asarray(value)
        except (TypeError, ValueError, RuntimeError):  # A tensor on a GPU, or one that needs gradients.
            pass
    return value


def _prune(value: Any, ancestors: tuple[int, ...]) -> Any:
    """`value` with placeholders where it holds itself or runs too deep."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    if not isinstance(value, (Mapping, list, tuple)):
        try:
            _walk(value, [], 2 * len(ancestors) + 2, True)
        except _TooDeep:
            return Placeholder(type_name(value))
        return value
    # A record takes two levels for each of its own.
    if id(value) in ancestors or 2 * len(ancestors) + 4 >= MAX_DEPTH:
        return Placeholder(type_name(value))
    ancestors += (id(value),)
    if isinstance(value, Mapping):
        return {key: _prune(item, ancestors) for key, item in value.items()}
    return (list if isinstance(value, list) else tuple)(_prune(item, ancestors) for item in value)


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _serialize(signature: Signature) -> bytes:
    message = Layout()
    _describe(signature, message)
    layout: bytes = message.SerializeToString()
    if len(layout) > MAX_LAYOUT_BYTES:
        raise ValueError("the value has too many separate items (the limit is about a million); use arrays")
    if len(layout) <= _CACHED_LAYOUT_BYTES:
        if len(_layouts) >= _CACHED_LAYOUTS:
            _layouts.clear()
        _layouts[signature] = layout
    return layout


def _describe(signature: Signature, node: Layout) -> None:
    node.kind = kind = signature[0]
    if kind in (Layout.ARRAY, Layout.SCALAR, Layout.FILLED):
        node.dtype = signature[1].str
        node.shape.extend(signature[2])
    elif kind in (Layout.TEXT, Layout.BYTES):
        node.size = signature[1]
    elif kind == Layout.OPAQUE:
        node.name = signature[1]
    elif len(signature) > 1:
        for item in signature[1]:
            _describe(item, node.items.add())
        if kind == Layout.DICT:
            node.keys.extend(signature[2])
        elif kind == Layout.RECORD:
            node.name = signature[2]
