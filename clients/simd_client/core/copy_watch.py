"""Notices a change that went around a copy's methods, as `heapq`'s and a write to `__dict__` do."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any, NamedTuple

from simd_client.wire.item_paths import attributes_of

MOST_WATCHED = 64
"""Each costs every call a little. An older copy is looked at only as it is dropped."""
_OWN_REFERENCES = 2
"""To an object's `__dict__`: the object's, and that of the call that counts them."""


class Content(NamedTuple):
    """What a copy holds directly. Only these two kinds of container are changed natively."""

    items: list[Any] | bytes | None
    attributes: dict[str, Any]

    @classmethod
    def of(cls, held: Any) -> Content:
        items = list.copy(held) if isinstance(held, list) else bytes(held) if isinstance(held, bytearray) else None
        return cls(items, attributes_of(held))


def _differs(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):  # An array has taken another's place.
        return one is not other and bool(one != other)
    return True


class Change(NamedTuple):
    held: Any
    origin: Any
    before: Content
    items: Any
    """None if they are as before."""
    names: list[str]
    is_late: bool
    """The env may have been called since."""


class CopyWatch:
    """For one session's copies, by their ids."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Content]] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._dropped: list[Change] = []
        self._kept: list[Any] = []
        """Those that are new, or whose `__dict__` is in use: that outlives its object, and may be written later."""

    @property
    def is_idle(self) -> bool:
        return not (self._watched or self._dropped)

    def note(self, held: Any, origin: Any) -> None:
        """It is now like the env's own, which `origin` names."""
        if held.__class__ not in (dict, set):
            self._known[id(held)], self._watched[id(held)] = (origin, Content.of(held)), weakref.ref(held)
            self._kept.append(held)
            if len(self._watched) > MOST_WATCHED:
                del self._watched[next(iter(self._watched))]

    def accept(self, held: Any) -> None:
        """Its changes are simd's own."""
        self._changes_in(held)

    def drop(self, held: Any) -> bool:
        """Says whether it has left a change behind."""
        changes = self._changes_in(held)
        self._dropped += changes
        self._known.pop(id(held), None)
        self._watched.pop(id(held), None)
        return bool(changes)

    def take_changes(self) -> list[Change]:
        """Each is given once."""
        changes = [change for one in self._live() for change in self._changes_in(one)]
        self._kept = [one for one in self._live() if sys.getrefcount(vars(one)) > _OWN_REFERENCES]
        dropped, self._dropped = self._dropped, []
        return dropped + changes

    def _live(self) -> list[Any]:
        return [held for reference in list(self._watched.values()) if (held := reference()) is not None]

    def _changes_in(self, held: Any) -> list[Change]:
        if id(held) not in self._known:
            return []
        (origin, before), now = self._known[id(held)], Content.of(held)
        if not _differs(now, before):
            return []
        self._known[id(held)] = origin, now
        old, new = before.attributes, now.attributes
        names = [name for name in old if name not in new or _differs(new[name], old[name])]
        names += [name for name in new if name not in old and not _is_a_cache(held, name)]
        items = now.items if _differs(now.items, before.items) else None
        is_late = id(held) not in self._watched
        return [Change(held, origin, before, items, names, is_late)] if names or items is not None else []


def _is_a_cache(held: Any, name: str) -> bool:
    """Classes store such attributes as they are read, and the env's own object does so for itself."""
    return name.startswith("_") or isinstance(getattr(type(held), name, None), functools.cached_property)
