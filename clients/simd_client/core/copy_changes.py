"""Makes each change to a copy of an attribute in the env first, and then brings the copy up to date."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, MappingView, Sequence
from typing import Any, Callable, Protocol

from simd_client.core.copy_watch import MOST_WATCHED, Change
from simd_client.core.session import Session
from simd_client.wire.encoding import encode
from simd_client.wire.item_paths import attributes_of

CONTAINERS = (dict, list, set, collections.deque, bytearray)
_METHODS = (
    "add append appendleft clear difference_update discard extend extendleft insert intersection_update move_to_end "
    "pop popitem popleft remove reverse rotate sort symmetric_difference_update update"
)
_OPERATORS = {
    "__iadd__": "extend",
    "__ior__": "update",
    "__isub__": "difference_update",
    "__iand__": "intersection_update",
    "__ixor__": "symmetric_difference_update",
    "__imul__": "__imul__",  # The worker refuses it.
}


class Place(Protocol):
    """Where the env holds what the copy stands for."""

    @property
    def session(self) -> Session: ...
    def attribute(self, name: str) -> Place: ...
    def item(self, key: Any) -> Place: ...
    def read(self) -> Any: ...
    def write(self, value: Any) -> None: ...
    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def require_in_place(self) -> bool: ...
    def out_of_date(self) -> RuntimeError: ...


def changing_methods(base: type) -> dict[str, Callable[..., Any]]:
    """By name, what a copy of that class does instead of changing itself. Each takes the copy and its place."""
    changes: dict[str, Any] = {"__setattr__": _set_attribute, "__delattr__": functools.partial(_call, "__delattr__")}
    if issubclass(base, CONTAINERS):
        changes.update({name: functools.partial(_call, name) for name in _METHODS.split()})
        changes.update({name: functools.partial(_operate, method) for name, method in _OPERATORS.items()})
        changes.update(__setitem__=_set_item, __delitem__=_delete_item, setdefault=_set_default)
    return {name: change for name, change in changes.items() if hasattr(base, name)}


def pass_on(change: Change, place: Place) -> None:
    """One that went around those methods."""
    held, attributes = change.held, attributes_of(change.held)
    if change.is_late:
        raise RuntimeError(f"over {MOST_WATCHED} lists and objects were read after it. Read it again")
    values = {name: attributes[name] for name in change.names if name in attributes}
    if len(values) < len(change.names):
        raise RuntimeError("attributes cannot be deleted")
    place.require_in_place()
    if change.items is not None:
        require_unchanged(held.__class__(change.before.items), place)
        _set_item(held, place, slice(None), change.items)
        place.session.copies.accept(held)
    for name, value in values.items():
        place.attribute(name).write(value)
        object.__setattr__(held, name, place.attribute(name).read())
        place.session.copies.accept(held)


def require_unchanged(held: Any, place: Place) -> None:
    now = place.read()
    if held != now if isinstance(held, set) else encode(held, lenient=True) != encode(now, lenient=True):
        raise place.out_of_date()


def _set_attribute(held: Any, place: Place, name: str, value: Any) -> None:
    place.attribute(name).write(value)
    held.__class__.__setattr__(held, name, place.attribute(name).read())


def _set_item(held: Any, place: Place, key: Any, value: Any) -> None:
    place.item(key).write(_listed(value) if isinstance(key, slice) else value)
    if isinstance(key, slice):
        _refresh(held, place)
    else:
        held.__class__.__setitem__(held, key, place.item(key).read())


def _delete_item(held: Any, place: Place, key: Any) -> None:
    if isinstance(key, slice):
        _set_item(held, place, key, [])
    else:
        _call("pop", held, place, key)


def _set_default(held: Any, _: Place, key: Any, default: Any = None) -> Any:
    if key not in held:
        held[key] = default
    return held[key]


def _call(name: str, held: Any, place: Place, /, *args: Any, **kwargs: Any) -> Any:
    result = place.attribute(name).call(list(map(_listed, args)), kwargs)
    _refresh(held, place)
    return result


def _operate(name: str, held: Any, place: Place, other: Any) -> Any:
    _call(name, held, place, other)
    return held


def _listed(value: Any) -> Any:
    is_lazy = isinstance(value, (Iterator, MappingView))
    return list(value) if is_lazy else value


def _refresh(held: Any, place: Place) -> None:
    now, base = place.read(), held.__class__
    base.clear(held)
    if isinstance(held, dict):
        for key, item in now.items():
            base.__setitem__(held, key, item)
    else:
        (base.update if isinstance(held, set) else base.extend)(held, now)
