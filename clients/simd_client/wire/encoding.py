"""Python values to a layout and its bytes.

One walk over a value collects its bytes and a hashable signature of its structure. Signatures repeat from
step to step, so protobuf runs only for a new one.
"""

from __future__ import annotations

import base64
import copy
import math
import struct
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, List, Union

import numpy as np

from simd_client.wire import classes, objects
from simd_client.wire.limits import MAX_DEPTH, MAX_LAYOUT_BYTES, LayoutCache
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.records import Placeholder, split_record
from simd_client.wire.simd_pb2 import Layout, Value
from simd_client.wire.spaces import Filled, is_custom_space, space_details

Buffer = Union[bytes, memoryview]
Signature = List[Any]
"""A token for each node of a layout, parents first: its kind alone, or a tuple that starts with it."""

_NONE, _BOOL, _INT, _FLOAT = Layout.NONE, Layout.BOOL, Layout.INT, Layout.FLOAT
_ARRAY, _TUPLE, _LIST, _DICT = Layout.ARRAY, Layout.TUPLE, Layout.LIST, Layout.DICT
_FLOAT64 = -1
_pack_int, _pack_float = struct.Struct("<q").pack, struct.Struct("<d").pack
_ndarray, _float64 = np.ndarray, np.float64
_PLAIN_TYPES: tuple[type, ...] = (int, float, str, bytes, tuple, list)
_COPIED = (dict, list, set, bytearray, OrderedDict, deque)
_PLAIN_DTYPES = "biufcSUMm"
_COPY_BELOW_BYTES = 8192
_ONLY_TEXT = {str}.issuperset

_layouts: LayoutCache[tuple[Any, ...], tuple[bytes, int]] = LayoutCache()


class _TooDeep(ValueError):
    pass


def encode(value: Any, lenient: bool = False, permission: Permission = PLAIN) -> tuple[bytes, bytes]:
    """The layout and data of `value`. What cannot travel is a TypeError, or a placeholder if `lenient`."""
    layout, _, parts = encode_parts(value, lenient, permission)
    return layout, b"".join(parts)


def to_base64(value: Any, lenient: bool = False, permission: Permission = PLAIN) -> str:
    """For JSON messages that must keep their exact types."""
    layout, data = encode(value, lenient, permission)
    return base64.b64encode(Value(layout=layout, data=data).SerializeToString()).decode()


def encode_parts(value: Any, lenient: bool = False, permission: Permission = PLAIN) -> tuple[bytes, int, list[Buffer]]:
    """The layout, the data's size, and the data in pieces. Large pieces may be views of the value's own arrays."""
    signature: Signature = []
    parts: list[Buffer] = []
    try:
        _walk((value,), signature, parts, 0, lenient, permission.dump)
    except _TooDeep:
        if not lenient:
            raise
        signature, parts = [], []
        _walk((_prune(value, (), permission.dump),), signature, parts, 0, lenient, permission.dump)
    key = tuple(signature)
    layout, size = _layouts.get(key) or _serialize(key, sum(map(len, parts)))
    return layout, size, parts


def row_layout(batch: Any) -> bytes:
    """The layout of each row of a numeric array."""
    key = ((_ARRAY if batch.ndim > 1 else Layout.SCALAR, batch.dtype, batch.shape[1:]),)
    return (_layouts.get(key) or _serialize(key, batch.itemsize * math.prod(batch.shape[1:])))[0]


def _walk(
    values: Iterable[Any], signature: Signature, parts: list[Buffer], depth: int, lenient: bool, dump: bool
) -> None:
    if depth >= MAX_DEPTH:
        raise _TooDeep(f"the value holds itself, or is nested more than {MAX_DEPTH} levels deep")
    for value in values:
        kind = type(value)
        if kind is bool:
            signature.append(_BOOL)
            parts.append(b"\1" if value else b"\0")
        elif kind is _float64 or kind is float:
            signature.append(_FLOAT if kind is float else _FLOAT64)
            parts.append(_pack_float(value))
        elif kind is _ndarray and (dtype := value.dtype).kind in _PLAIN_DTYPES:
            signature.append((_ARRAY, dtype, value.shape))
            if value.nbytes < _COPY_BELOW_BYTES:
                parts.append(value.tobytes())
            else:
                parts.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif kind is tuple or kind is list:
            signature.append((_TUPLE if kind is tuple else _LIST, len(value)))
            _walk(value, signature, parts, depth + 1, lenient, dump)
        elif kind is dict and not value:
            signature.append(_DICT)
        elif kind is dict and _ONLY_TEXT(map(type, value)):
            signature.append((_DICT, *value))
            _walk(value.values(), signature, parts, depth + 1, lenient, dump)
        elif kind is int and -(2**63) <= value < 2**63:
            signature.append(_INT)
            parts.append(_pack_int(value))
        elif value is None:
            signature.append(_NONE)
        else:
            _walk_rare(value, signature, parts, depth, lenient, dump)


def _walk_rare(value: Any, signature: Signature, parts: list[Buffer], depth: int, lenient: bool, dump: bool) -> None:
    kind = type(value)
    if kind is not value.__class__ and value.__class__ in _COPIED:  # It was read from an env, and writes through.
        _walk((copy.copy(value),), signature, parts, depth, lenient, dump)
    elif isinstance(value, np.generic) and value.dtype.kind in "biufcMm":
        signature.append((Layout.SCALAR, value.dtype, ()))
        parts.append(value.tobytes())
    elif kind is str or kind is bytes:
        raw = value.encode("utf-8", "surrogatepass") if kind is str else value
        signature.append((Layout.TEXT if kind is str else Layout.BYTES, len(raw)))
        parts.append(raw)
    elif kind is Filled:
        signature.append((Layout.FILLED, value.array.dtype, value.array.shape))
        parts.append(value.array.flat[:1].tobytes())
    elif kind is Placeholder:
        signature.append((Layout.OPAQUE, value.type_name))
    elif record := _pickle_record(value, lenient) if dump else split_record(value):
        signature.append((Layout.RECORD, len(record[1]), record[0], space_details(value, record[0])))
        _walk(record[1], signature, parts, depth + 1, lenient, dump)
    elif named := classes.split(value):
        signature.append((Layout.RECORD, 1, named[0], *named[1]))
        _walk(named[2:], signature, parts, depth + 1, True if named[0] == "enum" else lenient, dump)
    elif (plain := _plainer(value)) is not value:
        _walk((plain,), signature, parts, depth, lenient, dump)
    elif lenient:
        signature.append((Layout.OPAQUE, type_name(value)))
    else:
        raise TypeError(
            f"a {type_name(value)} cannot be sent: a named env takes only plain data. "
            "Build such objects in a factory, which runs in the worker, or give simd the env as a callable."
        )


def _pickle_record(value: Any, lenient: bool) -> tuple[str, tuple[Any, ...]] | None:
    record = split_record(value)
    if record and not is_custom_space(value):
        return record
    try:
        return objects.RECORD, (objects.dump(value),)
    except Exception as error:
        if lenient or record:
            return record
        raise TypeError(f"a {type_name(value)} cannot be sent, because it cannot be pickled: {error}") from None


def _plainer(value: Any) -> Any:
    """The nearest value of a type that travels, or `value` itself if there is none."""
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


def _prune(value: Any, ancestors: tuple[int, ...], dump: bool) -> Any:
    """`value` with placeholders where it holds itself or runs too deep."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value
    if not isinstance(value, (Mapping, list, tuple)):
        try:
            _walk((value,), [], [], 2 * len(ancestors) + 1, True, dump)
        except _TooDeep:
            return Placeholder(type_name(value))
        return value
    # A record takes two levels for each of its own.
    if id(value) in ancestors or 2 * len(ancestors) + 4 >= MAX_DEPTH:
        return Placeholder(type_name(value))
    ancestors += (id(value),)
    if isinstance(value, Mapping):
        return {key: _prune(item, ancestors, dump) for key, item in value.items()}
    return (list if isinstance(value, list) else tuple)(_prune(item, ancestors, dump) for item in value)


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _serialize(signature: tuple[Any, ...], size: int) -> tuple[bytes, int]:
    message = Layout()
    _describe(iter(signature), message)
    layout: bytes = message.SerializeToString()
    if len(layout) > MAX_LAYOUT_BYTES:
        raise ValueError("the value has too many separate items (the limit is about a million); use arrays")
    return _layouts.keep(signature, (layout, size), layout)


def _describe(tokens: Iterator[Any], node: Layout) -> None:
    token = next(tokens)
    if token == _FLOAT64:
        token = (Layout.SCALAR, np.dtype("<f8"), ())
    kind, *details = token if isinstance(token, tuple) else (token,)
    node.kind, items = kind, 0
    if kind in (_ARRAY, Layout.SCALAR, Layout.FILLED):
        node.dtype = details[0].str
        node.shape.extend(details[1])
    elif kind in (Layout.TEXT, Layout.BYTES):
        node.size = details[0]
    elif kind == Layout.OPAQUE:
        node.name = details[0]
    elif kind == Layout.RECORD:
        items, node.name, *keys = details
        node.keys.extend(keys if any(keys) else [])
    elif kind == _DICT:
        items = len(details)
        node.keys.extend(details)
    elif details:
        items = details[0]
    for _ in range(items):
        _describe(tokens, node.items.add())
