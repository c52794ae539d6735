"""Enums, named tuples and paths, which travel as data beside the name of their class.

A reader imports nothing for that name. Where the class is not loaded, it makes one that compares equal.
Pickles of those hold this module's name.
"""

from __future__ import annotations

import collections
import enum
import functools
import pathlib
import sys
from typing import Any, Callable

_PURE_PATHS = {kind.__name__: kind for kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def split(value: Any) -> tuple[str, tuple[str, ...], Any] | None:
    """The record's name, its keys, and its one item."""
    kind: Any = type(value)
    if isinstance(value, enum.Enum):
        also = "value" if isinstance(value, (int, float, str)) else ""
        return "enum", (kind.__module__, kind.__qualname__, value.name or "", also), value.value
    if isinstance(value, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return "namedtuple", (kind.__module__, kind.__qualname__, *kind._fields), tuple(value)
    if isinstance(value, pathlib.PurePath):
        return "path", ("pathlib", kind.__name__), str(value)
    return None


def _loaded(module: str, name: str, base: type) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _member(module: str, class_name: str, name: str, also: str, value: Any) -> Any:
    """`also` is set if the member is its value too, as an IntEnum's is."""
    if kind := _loaded(module, class_name, enum.Enum):
        return kind[name] if name in kind.__members__ else kind(value)
    data_type = {"type": type(value)} if also and type(value) in (int, float, str) else {}
    make: Any = _UnloadedEnum
    kind = make(
        class_name.rpartition(".")[2], {name or str(value): value}, module=module, qualname=class_name, **data_type
    )
    for method in ("__eq__", "__ne__", "__reduce_ex__"):  # Ahead of the data type's.
        setattr(kind, method, vars(_UnloadedEnum)[method])
    return kind(value)


class _UnloadedEnum(enum.Enum):
    def __eq__(self, other: object) -> bool:
        if isinstance(other, enum.Enum):
            return split(self) == split(other)
        return isinstance(self, (int, float, str)) and bool(self.value == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce_ex__(self, protocol: object) -> Any:
        named: Any = split(self)
        return _member, (*named[1], self.value)


def _named_tuple(module: str, name: str, *rest: Any) -> Any:
    *fields, values = rest
    if not isinstance(values, tuple):
        raise ValueError("a named tuple's values must be a tuple")
    kind = _loaded(module, name, tuple)
    is_same = getattr(kind, "_fields", None) == tuple(fields)
    return (kind if is_same else _unloaded_tuple(module, name, tuple(fields)))._make(values)


@functools.lru_cache(maxsize=256)
def _unloaded_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    kind = make(name.rpartition(".")[2], fields, rename=True, module=module)
    kind.__qualname__, kind.__reduce__ = name, lambda self: (_named_tuple, (module, name, *fields, tuple(self)))
    return kind


def _path(_: str, name: str, text: str) -> pathlib.PurePath:
    return _PURE_PATHS.get(name, pathlib.Path)(text)


BUILDERS: dict[str, Callable[..., Any]] = {"enum": _member, "namedtuple": _named_tuple, "path": _path}
"""Each takes the record's keys, and then its item."""
