"""The mutable things that an env was built with. Each knows how it was then, and whether it has changed."""

from __future__ import annotations

import contextlib
import functools
import pickle
import weakref
import zlib
from collections.abc import Collection, Iterable
from itertools import compress
from operator import ne
from typing import Any, Callable

import numpy as np

from simd.worker.carrying.kinds import HANDLE, KINDS, OBJECT, UNKNOWN
from simd.worker.carrying.native import CannotRestore, Native

COPIED_BYTES = 2**20
"""Of a larger array only a checksum is kept."""
ABSENT: Any = type("Absent", (), {})()


class Part:
    target: Any
    path = ""
    index = 0
    is_shared = False
    """It is watched, and not carried: it belongs to a class or a module, or no path leads to it in another build."""

    def views(self) -> list[Collection[Any]] | None:
        """Live collections, whose members stay the same objects while nothing changes. None if there are none."""
        return None

    def memory(self) -> dict[str, Any]:
        """The arrays that it owns, of which the env may keep views."""
        return {}

    def has_changed(self) -> bool:
        raise NotImplementedError


class _Weak(weakref.ref):  # type: ignore[type-arg]
    pass


class Container(Part):
    _keys: list[Any] | None = None
    """At the last look. They seldom change, so what follows from them is kept."""

    def __init__(self, target: Any, items: Iterable[tuple[Any, Any]], on_death: Callable[[], None]) -> None:
        self.target, self._on_death = target, on_death
        self.built: dict[Any, Any] = {}
        self.ids: dict[Any, int] = {}
        """Of what was built. With 0 in its place, a member always counts as changed."""
        for key, value in items:
            self.built[key], self.ids[key] = value, id(value)
            # An env that drops an object may count on its being finalized.
            if KINDS[type(value)] in (OBJECT, HANDLE, UNKNOWN) and type(value).__weakrefoffset__:
                self.built[key] = _Weak(value, functools.partial(self._lose, key))

    def _lose(self, key: Any, _: object) -> None:
        self.ids[key], self._keys = 0, None  # Another object may get its address.
        self._on_death()

    def as_built(self, key: Any) -> Any:
        value = self.built.get(key, ABSENT)
        if type(value) is _Weak and (value := value()) is None:
            raise CannotRestore
        return value


class Fields(Container):
    """An object's attributes, or a dict's entries. Each is carried by itself, so that the others stay as they are."""

    def __init__(self, fields: Any, on_death: Callable[[], None], is_dict: bool = False) -> None:
        super().__init__(fields, fields.items(), on_death)
        self.is_dict = is_dict
        self.seen: Collection[Any] = ()
        """The keys that had changed at the last look."""
        self.flags_of: dict[Any, list[Any]] = {}
        """By the key of a handle, the flags that changed when it appeared."""

    def drop(self) -> None:
        """Its object is gone, and what that held must be free to go too."""
        self.target, self.built, self.ids, self._keys = {}, {}, {}, None
        self._on_death()

    def name(self, key: Any) -> str:
        return f"{self.path}[{key!r}]" if self.is_dict else f"{self.path}.{key}"

    def views(self) -> list[Collection[Any]] | None:
        return [self.target, self.target.values()] if self.is_dict else [self.target.values()]

    def changed(self) -> dict[Any, Any]:
        fields = self.target
        if (keys := list(fields)) != self._keys:
            self._keys, self._ids_in_order = keys, list(map(self.ids.get, keys))
            self.removed = [key for key in self.ids if key not in fields]
        return dict(compress(fields.items(), map(ne, map(id, fields.values()), self._ids_in_order)))

    def has_changed(self) -> bool:
        return list(self.target) != list(self.ids) or bool(self.changed())


class Items(Container):
    """A list, a deque or a set. It is carried in full."""

    def __init__(self, target: Any, on_death: Callable[[], None]) -> None:
        super().__init__(target, enumerate(target), on_death)

    def views(self) -> list[Collection[Any]] | None:
        return [self.target]

    def has_changed(self) -> bool:
        return len(self.target) != len(self.ids) or list(map(id, self.target)) != list(self.ids.values())

    def fill(self, items: Iterable[Any]) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(items)


class Array(Part):
    def __init__(self, target: Any) -> None:
        self.target, self._built = target, self._mark(target)

    @staticmethod
    def _mark(array: Any) -> bytes | int:
        return array.tobytes() if array.nbytes <= COPIED_BYTES else zlib.crc32(np.ascontiguousarray(array).data)

    def has_changed(self) -> bool:
        return self._mark(self.target) != self._built

    def memory(self) -> dict[str, Any]:
        return {"": self.target} if self.target.flags.owndata else {}

    def put(self, changes: bytes | None) -> None:
        raw = self._built if changes is None else changes
        if isinstance(raw, bytes) and self.target.tobytes() != raw:
            self.target[...] = np.frombuffer(raw, self.target.dtype).reshape(self.target.shape)


class NativePart(Part):
    def __init__(self, target: Any, native: Native) -> None:
        self.target, self.native = target, native
        self._look = native.watch(target) if native.watch else functools.partial(native.read, target)
        self._built = None if native.always else native.read(target)

    def changes(self) -> Any:
        state = self._look()
        return None if state == self._built else state

    def has_changed(self) -> bool:
        return self.changes() is not None

    def memory(self) -> dict[str, Any]:
        return self.native.memory(self.target) if self.native.memory else {}

    def put(self, changes: Any) -> None:
        assert self.native.write
        if self._built is not None and self.has_changed():
            self.native.write(self.target, self._built)
        if changes is not None:
            self.native.write(self.target, changes)


class Opaque(Part):
    """What cannot be looked into. If it can be pickled, that says whether it has changed."""

    def __init__(self, target: Any, may_pickle: bool = True) -> None:
        self.target = target if may_pickle else None
        self._built = self._mark()
        if self._built is None:
            self.target = None

    def _mark(self) -> bytes | None:
        with contextlib.suppress(Exception):
            if self.target is not None and len(pickled := pickle.dumps(self.target)) <= COPIED_BYTES // 16:
                return pickled
        return None

    def has_changed(self) -> bool:
        """Or may have."""
        return self._built is None or self._mark() != self._built
