"""A value that was read from an env is a copy. Here it is made to pass its changes on, or to refuse them."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import operator
import sys
import weakref
from collections.abc import Iterator, MappingView
from typing import Any, Callable, NamedTuple, Protocol

import gymnasium
import numpy as np

from simd_client.wire.encoding import encode
from simd_client.wire.item_paths import item_path
from simd_client.wire.records import Placeholder

_CONTAINERS = (dict, list, set, collections.deque, bytearray)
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


class Source(Protocol):
    """The env that a value came from."""

    @property
    def is_open(self) -> bool: ...
    def read(self, path: str) -> Any: ...
    def write(self, path: str, value: Any) -> None: ...
    def call(self, path: str, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def handle(self, path: str, type_name: str) -> Any: ...


class _Place(NamedTuple):
    source: Source
    path: str


_places: dict[int, _Place] = {}
"""By the id of a copy, which so holds nothing of simd's."""


def bind(value: Any, source: Source, path: str, within: tuple[int, ...] = ()) -> Any:
    """`value`, or a copy of it, whose changes go to `path` in the env."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif torch and isinstance(value, torch.Tensor):
        with torch.inference_mode():  # Such a tensor refuses changes in place.
            return value.clone()
    elif isinstance(value, Placeholder):
        return source.handle(path, value.type_name)
    elif id(value) in within or (_is_generator(value) and path not in ("np_random", "_np_random")):
        return source.handle(path, type(value).__name__)
    elif isinstance(value, tuple):
        items = [bind(item, source, item_path(path, index), within) for index, item in enumerate(value)]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    elif isinstance(value, _CONTAINERS) or _is_plain_object(value):
        within += (id(value),)
        try:
            bound: Any = copy.copy(_Reduced(value, type(value), _bound_type(value.__class__)))
        except Exception:  # Its class has its own way of being made.
            return source.handle(path, type(value).__name__)
        if isinstance(value, (dict, list, collections.deque)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(item, (int, float, str)):
                    bound[key] = bind(item, source, item_path(path, key), within)
        for name, item in getattr(value, "__dict__", {}).items():
            vars(bound)[name] = bind(item, source, f"{path}.{name}", within)
        _places[id(bound)] = _Place(source, path)
        weakref.finalize(bound, _places.pop, id(bound), None).atexit = False
        return bound
    return value


def _is_generator(value: Any) -> bool:
    return isinstance(value, (np.random.Generator, np.random.RandomState))


def _is_plain_object(value: Any) -> bool:
    has_state = hasattr(value, "__dict__") or hasattr(type(value), "__dataclass_fields__")
    return has_state and not (callable(value) or isinstance(value, (enum.Enum, BaseException, gymnasium.Space)))


class _Reduced:
    """Copies or pickles as `value` does, but with one class for another."""

    def __init__(self, value: Any, old: type, new: type) -> None:
        make, arguments, *rest = value.__class__.__reduce_ex__(value, 4)
        if make is not old and old not in [one for one in arguments[:1] if isinstance(one, type)]:
            raise TypeError("it is not made by its class")
        self.parts = (new if make is old else make), tuple(new if one is old else one for one in arguments), *rest

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.parts


@functools.lru_cache(maxsize=None)
def _bound_type(base: Any) -> type:
    def passing_on(name: str, change: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            place = _places.get(id(self))
            if place is None or not place.source.is_open:
                return getattr(base, name)(self, *args, **kwargs)
            if isinstance(self, _CONTAINERS):
                _require_unchanged(self, place)
            return change(self, place, *args, **kwargs)

        return method

    changes: dict[str, Any] = {"__setattr__": _set_attribute, "__delattr__": functools.partial(_call, "__delattr__")}
    if issubclass(base, _CONTAINERS):
        changes.update({name: functools.partial(_call, name) for name in _METHODS.split()})
        changes.update({name: functools.partial(_operate, method) for name, method in _OPERATORS.items()})
        changes.update(__setitem__=_set_item, __delitem__=_delete_item, setdefault=_set_default)
    members: dict[str, Any] = {
        name: passing_on(name, change) for name, change in changes.items() if hasattr(base, name)
    }
    members.update(
        __class__=property(lambda _: base),
        __reduce_ex__=lambda self, _: _Reduced(self, type(self), base).parts,
        __copy__=lambda self: copy.copy(_Reduced(self, type(self), base)),
        __module__=base.__module__,
        __qualname__=base.__qualname__,
    )
    return type(base.__name__, (base,), members)


def _require_unchanged(held: Any, place: _Place) -> None:
    """Else the env may have put another object there since, or moved this one."""
    now = place.source.read(place.path)
    if held != now if isinstance(held, set) else encode(held, lenient=True) != encode(now, lenient=True):
        raise RuntimeError(f"the env's {place.path} has changed since this copy of it was read. Read it again")


def _set_attribute(held: Any, place: _Place, name: str, value: Any) -> None:
    place.source.write(f"{place.path}.{name}", value)
    held.__class__.__setattr__(held, name, place.source.read(f"{place.path}.{name}"))


def _set_item(held: Any, place: _Place, key: Any, value: Any) -> None:
    place.source.write(path := item_path(place.path, key), _listed(value) if isinstance(key, slice) else value)
    if isinstance(key, slice):
        _refresh(held, place)
    else:
        held.__class__.__setitem__(held, key, place.source.read(path))


def _delete_item(held: Any, place: _Place, key: Any) -> None:
    if isinstance(key, slice):
        _set_item(held, place, key, [])
    else:
        _call("pop", held, place, key)


def _set_default(held: Any, _: _Place, key: Any, default: Any = None) -> Any:
    if key not in held:
        held[key] = default
    return held[key]


def _call(name: str, held: Any, place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    result = place.source.call(f"{place.path}.{name}", list(map(_listed, args)), kwargs)
    _refresh(held, place)
    return result


def _operate(name: str, held: Any, place: _Place, other: Any) -> Any:
    _call(name, held, place, other)
    return held


def _listed(value: Any) -> Any:
    is_lazy = isinstance(value, (Iterator, MappingView))
    return list(value) if is_lazy else value


def _refresh(held: Any, place: _Place) -> None:
    now, base = place.source.read(place.path), held.__class__
    base.clear(held)
    if isinstance(held, dict):
        for key, item in now.items():
            base.__setitem__(held, key, item)
    else:
        (base.update if isinstance(held, set) else base.extend)(held, now)
