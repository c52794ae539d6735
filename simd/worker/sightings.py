"""Which object was at each path when a client read it, so that a later write through that path can be checked."""

from __future__ import annotations

import collections
import itertools
import os
import types
import weakref
from collections.abc import Iterable
from typing import Any, Callable, Tuple

import numpy as np

from simd_client.wire import objects
from simd_client.wire.item_paths import attributes_of, item_path

Stamp = Tuple[bytes, str, int]
"""Names a read: the process, the path, and a number that rises."""

_MOST_PARTS = 10_000
_LEAVES = (int, float, str, bytes, type(None), np.ndarray, np.generic)


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Sightings:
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
