"""A client's reads, writes and calls, by dotted path, through the env's wrappers."""

from __future__ import annotations

import collections
import itertools
import os
import types
import weakref
from collections.abc import Iterable
from typing import Any, Callable, ClassVar, Tuple

import numpy as np

from simd.worker.layers import layers, outermost
from simd_client.wire import objects, space_watch
from simd_client.wire.encoding import encode_parts, type_name
from simd_client.wire.item_paths import attributes_of, item_path, key_in

Stamp = Tuple[bytes, str, int]
"""Names a read: the process, the path, and a number that rises."""

_MOST_PARTS = 10_000
_LEAVES = (int, float, str, bytes, type(None), np.ndarray, np.generic)
_OF_THE_CORE = ("np_random", "_np_random", "np_random_seed", "_np_random_seed")


def _owner_of_space(env: Any, name: str) -> Any:
    stack = list(map(outermost, layers(env)))
    return next((layer for layer in stack if vars(layer).get(f"_{name}", vars(layer).get(name)) is not None), stack[-1])


def _part(owner: Any, name: str) -> Any:
    return owner[key_in(name)] if name.startswith("[") else getattr(owner, name)


class Attributes:
    changes: ClassVar[dict[object, None]] = {}
    """The different things that clients have done to this process's envs: any may have begun a recording."""

    def __init__(self, env: Any, allowed: dict[str, list[str]] | None, permission: objects.Permission) -> None:
        self._env, self._allowed, self.permission = env, allowed, permission
        self.space_watch = space_watch.SpaceWatch(None, permission)
        self._sightings = _Sightings(lambda path: _part(*self._walk(path.split("."))), permission.dump)
        self.altered = False
        """A client may have changed the env in a way that no reset undoes."""

    def get(self, asked: str | tuple[str, str, Stamp]) -> tuple[Any, ...]:
        """The kind of what is at a path, that value or its type's name, and the read's stamp.

        A read through an object that the client holds also gives that one's path and stamp. With no path of its own,
        it only asks whether that object is in place.
        """
        path = asked[0] if isinstance(asked, tuple) else asked
        if isinstance(asked, tuple):
            is_in_place = self._sightings.is_in_place(*asked[1:])
            if is_in_place is False or not path:
                return "in_place", is_in_place
        owner, name = self._find(path, "attributes", "methods")
        value = _part(owner, name)
        kind, shown = self._show(path, value)
        return kind, shown, self._sightings.note(path, owner, value, is_copied=kind == "value")

    def _show(self, path: str, value: Any) -> tuple[str, Any]:
        if callable(value):
            return "callable", type_name(value)
        self._permit(path, "attributes")
        if not isinstance(value, (dict, list, tuple)):
            try:
                encode_parts(value, False, self.permission if objects.is_value(value) else objects.PLAIN)
            except (TypeError, ValueError):
                return "object", type_name(value)
        return "value", value

    def set(self, path: str, value: Any) -> None:
        is_of_a_space = isinstance(path, str) and path in space_watch.PATHS
        if not is_of_a_space or isinstance(value, str) == (path in space_watch.NAMES):
            owner, name = self._find(path, "attributes")
        elif path not in space_watch.NAMES:
            self.space_watch.apply(outermost(self._env), path, value)
            return
        else:
            self._permit(path, "attributes")
            owner, name = _owner_of_space(self._env, path), path
        self._note_change(path, value if isinstance(value, bool) else value is None)  # A setter may raise halfway.
        if name.startswith("["):
            owner[key_in(name)] = value
        else:
            setattr(owner, name, value)

    def call(self, path: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        """The result, and by position or name the array arguments that the method wrote into."""
        value = _part(*self._find(path, "attributes", "methods"))
        self._permit(path, "methods" if callable(value) else "attributes")
        if not callable(value):
            return value, {}
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._note_change(path, *(one for one in given.values() if isinstance(one, bool)))
        before = {key: array.tobytes() for key, array in given.items() if isinstance(array, np.ndarray)}
        result = value(*args, **kwargs)
        return result, {key: given[key] for key, raw in before.items() if given[key].tobytes() != raw}

    def _note_change(self, *change: object) -> None:
        self.altered = True
        self.changes[id(self), change] = None

    def _permit(self, path: str, *lists: str) -> None:
        if self._allowed is not None and not any(path in self._allowed[name] for name in lists):
            raise AttributeError(f"{path!r} is not among this env's allowed_{lists[0]}, and the daemon is restricted")

    def _find(self, path: object, *lists: str) -> tuple[Any, str]:
        """The object that has the path's last name, and that name."""
        if not isinstance(path, str):
            raise TypeError(f"an attribute path is text, not {type_name(path)}")
        names = path.split(".")
        if any(not name or name.startswith("__") for name in names):
            raise AttributeError(f"{path!r} is refused: a path may hold no empty name and no dunder")
        self._permit(path, *lists)
        return self._walk(names)

    def _walk(self, names: list[str]) -> tuple[Any, str]:
        # Not hasattr: wrappers before Gymnasium 1.0 forward reads, but not writes.
        owners = (layer for layer in layers(self._env) if names[0] in vars(layer) or hasattr(type(layer), names[0]))
        core = getattr(self._env, "unwrapped", self._env)  # A batched simulator need not have Gymnasium's base.
        owner = core if names[0] in _OF_THE_CORE else next(owners, core)
        if names[0] == "_np_random" and len(names) > 1:
            names[0] = "np_random"  # Which makes one, in a process that has not been reset yet.
        for name in names[:-1]:
            owner = _part(owner, name)
        return owner, names[-1]


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _Sightings:
    """Which object was at each path when a client read it, so that a later write through that path can be checked."""

    def __init__(self, look_up: Callable[[str], Any], objects_cross: bool) -> None:
        self._look_up, self._objects_cross = look_up, objects_cross
        self._process, self._numbers = os.urandom(8), itertools.count()
        self._by_read: dict[str, dict[str, tuple[Callable[[], Any], int]]] = {}
        """By the path that was read, and then by each part's: the object, and the first read that found it there."""
        self._shrunk_at: dict[str, int] = {}
        """By the path that was read: the latest read that missed a part of the one before."""

    def note(self, path: str, owner: Any, value: Any, is_copied: bool) -> Stamp:
        number, before = next(self._numbers), self._by_read.pop(path, {})
        if not isinstance(value, _LEAVES):
            parts = self._parts(path, value) if is_copied else [(path, value)]
            self._by_read[path] = {
                at: before[at] if at in before and before[at][0]() is part else (_reference(part), number)
                for at, part in [(path.rpartition(".")[0], owner), *parts]
            }
        if before.keys() - self._by_read.get(path, {}).keys():
            self._shrunk_at[path] = number
        return self._process, path, number

    def _parts(self, path: str, value: Any) -> list[tuple[str, Any]]:
        found, entered = [(path, value)], set()
        for at, part in found:
            if id(part) in entered or len(found) >= _MOST_PARTS or callable(part) or type(part) is types.ModuleType:
                continue
            entered.add(id(part))
            items: Iterable[tuple[Any, Any]] = ()
            if isinstance(part, (dict, list, tuple, collections.deque)):
                items = part.items() if isinstance(part, dict) else enumerate(part)
            names = attributes_of(part) if self._objects_cross or objects.is_value(part) else {}
            inner = itertools.chain(
                ((item_path(at, key), item) for key, item in items if not isinstance(item, _LEAVES)),
                ((f"{at}.{name}", item) for name, item in names.items() if not isinstance(item, _LEAVES)),
            )
            found += itertools.islice(inner, _MOST_PARTS - len(found))
        return found

    def is_in_place(self, path: str, stamp: Stamp) -> bool | None:
        """Whether the path leads to the object that it did at that read. None if this process cannot know."""
        process, read, number = stamp
        if process != self._process:
            return None
        sightings = self._by_read.get(read, {})
        if path not in sightings:
            return False if number < self._shrunk_at.get(read, 0) else None
        then, since = sightings[path]
        try:
            now = _reference(self._look_up(path))
            if now() is not None and now() is then() and since <= number:
                return True
            if now() is self._look_up(path):
                return False
        except (AttributeError, LookupError):
            return False
        owner = path.rpartition(".")[0]  # Each read makes it anew, as with a method or a view, so its owner decides.
        return not owner or owner not in sightings or self.is_in_place(owner, stamp)
