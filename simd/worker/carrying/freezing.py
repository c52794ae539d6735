"""Changed values as data, in built-in types only. An atom is itself, and all else is a tuple that starts with a tag."""

from __future__ import annotations

import bisect
import collections
import enum
import functools
import warnings
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, Callable

import numpy as np

from simd.worker.carrying import kinds
from simd.worker.carrying.inventory import Inventory, is_variable
from simd.worker.carrying.kinds import ATOMS, HANDLE, KINDS, NATIVES, UNKNOWN, Ownership, fields_of, name_of
from simd.worker.carrying.native import array_state, size_of, size_of_state
from simd.worker.carrying.parts import ABSENT, Array, Fields, NativePart, Opaque, Part

LIMIT_BYTES = 16 * 10**6
"""Of all that one env carries."""
GROWING_LIMIT_BYTES = 10**6
"""Of one list, set, table, text or bytes, which is how leaks grow."""

# Tags beside the kinds. The numbers are stored in saved envs.
BUILT, SEEN, VIEW, COPY, SCALARS, EMPTIED, FLOAT64, OWN = range(20, 28)

_ITEM_BYTES = 32  # About what Python takes for a number in a list.
_FEW = 16
_NUMBERS = frozenset({type(None), bool, float})
_INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)


class _TooLarge(Exception):
    pass


class Freezer:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._paths, self._ownership = inventory, inventory.paths, Ownership()
        self._slot: Any = None
        self.has_run = False
        """The env has been called since it was built."""

    def changes(self) -> dict[str, Any]:
        """By the path of each part that has any."""
        self.missing: set[str] = set()
        """What has changed, and is not carried."""
        self.unread: set[str] = set()
        """What cannot be looked into, and so may have changed."""
        self.has_connections = self._inventory.has_connections
        self.handles = 0
        """How many things there were that only the env itself can make again."""
        self._room, self._count = LIMIT_BYTES, 0
        self._seen: dict[int, tuple[Any, int]] = {}
        self._too_large: dict[int, Any] = {}
        """What took long to prove so, and is not walked again for each attribute that leads to it."""
        found = {}
        for part in self._inventory.may_have_changed():
            try:
                if isinstance(part, Opaque):
                    if self.has_run and part.has_changed():
                        self.unread.add(part.path)
                elif part.is_shared:
                    self._name_changes(part)
                elif (changes := self._changes_of(part)) is not None:
                    found[part.path] = changes
            except Exception:  # Too large, or another thread is changing it.
                self.missing.add(part.path)
        self._too_large = {}
        return found

    def _name_changes(self, part: Part) -> None:
        if isinstance(part, Fields) and not part.is_dict:
            changed = (key for key, value in part.changed().items() if self._matters(key, value, part.built))
            self.missing.update(map(part.name, changed))
        elif part.has_changed():
            self.missing.add(part.path)

    def _matters(self, key: Any, value: Any, built: dict[Any, Any]) -> bool:
        if type(value) in ATOMS and type(built.get(key)) is type(value) and built.get(key, ABSENT) == value:
            return False
        is_own = type(value) in (int, str) and self._ownership.holds(key, value)
        return is_variable(key, value) and not is_own

    def _changes_of(self, part: Part) -> Any:
        if isinstance(part, Fields) and not part.is_dict:
            changed = part.changed()
            return self._attributes(part, changed) if changed or part.removed else None
        if isinstance(part, NativePart):
            if (state := part.changes()) is not None and not part.native.always:
                self._take(size_of_state(state))
            return state
        if not part.has_changed():
            return None
        if isinstance(part, Array):
            self._take(part.target.nbytes)
            return part.target.tobytes()
        # A few names are like an object's attributes. Any other dict is a table, and is carried in full.
        if isinstance(part, Fields) and _is_record(part.target) and _is_record(part.ids):
            return (*self._attributes(part, part.changed()), list(part.target))
        return self.contents(part)

    def _attributes(self, part: Fields, changed: dict[Any, Any]) -> tuple[Any, ...]:
        """Freezes `changed` in place."""
        handles = self.handles
        for key, value in changed.items():
            if type(value) is np.float64:
                changed[key] = (FLOAT64, float(value))
            elif type(value) not in _NUMBERS and (type(value) is not int or self._ownership.holds(key, value)):
                changed[key] = self._attribute(part, key, value)
        flags = self._flags_of_handles(part, changed) if self.handles != handles else None
        part.seen = changed
        return changed, part.removed, flags

    def _flags_of_handles(self, part: Fields, frozen: dict[Any, Any]) -> dict[Any, list[Any]]:
        handles = [key for key, value in frozen.items() if holds(value, HANDLE, UNKNOWN, OWN)]
        flags = [key for key, value in frozen.items() if type(value) is bool and key not in part.seen]
        return {key: part.flags_of.setdefault(key, flags) for key in handles}

    def contents(self, part: Part) -> tuple[Any, ...]:
        contents = self._dict if isinstance(part.target, dict) else self._items
        return (self._attribute(part, part.path.rpartition(".")[2], part.target, contents),)

    def one(self, part: Fields, key: Any) -> Any:
        return self._attribute(part, key, part.target[key]) if key in part.target else (EMPTIED,)

    def _attribute(self, part: Part, key: Any, value: Any, freeze: Any = None) -> Any:
        """It fails alone. With `freeze`, it is all of the part."""
        room, known = self._room, len(self._seen)
        self._slot, self._count = (part.path, key), 0
        self._lacks: set[str] | None = None
        try:
            frozen = (freeze or self._value)(value, key)
        except (_TooLarge, RecursionError, ValueError, TypeError, RuntimeError, NotImplementedError):
            self._room, self._lacks = room, self.missing
            while len(self._seen) > known:
                self._seen.popitem()
            frozen = (EMPTIED, self._empty(value))
        if self._lacks is not None:
            self._lacks.add(part.name(key) if isinstance(part, Fields) and not freeze else part.path)
        return frozen

    def _empty(self, value: Any) -> Any:
        """What stands for a leak, so that the env can go on adding to it."""
        if KINDS[type(value)] in (kinds.LIST, kinds.SET):
            return (KINDS[type(value)], 0, name_of(type(value)), getattr(value, "maxlen", None), [])
        if KINDS[type(value)] == kinds.DICT:
            return (kinds.DICT, 0, name_of(type(value)), self._value(getattr(value, "default_factory", None), ""), [])
        return value[:0] if type(value) in (str, bytes) else (UNKNOWN,)

    def _take(self, size: int) -> None:
        if size > self._room:
            raise _TooLarge
        self._room -= size

    def _value(self, value: Any, key: Any) -> Any:
        cls = type(value)
        kind = KINDS[cls]
        if kind == kinds.ATOM:
            if (cls is int or cls is str) and self._ownership.holds(key, value):
                return self._leave(OWN)
            if cls is str or cls is bytes:
                self._take(len(value) if len(value) <= GROWING_LIMIT_BYTES else LIMIT_BYTES + 1)
            return value
        if kind == kinds.SCALAR:
            return (FLOAT64, float(value)) if cls is np.float64 else (kind, array_state(np.asarray(value)))
        if (path := self._paths.get(id(value))) is not None:
            if id(value) in self._inventory.unnamed:
                raise ValueError("another build cannot tell which of a set's members it is")
            return (BUILT, path)
        if (seen := self._seen.get(id(value))) is not None:
            return (SEEN, seen)
        if id(value) in self._too_large:
            raise _TooLarge
        known = len(self._seen)
        try:
            return _FREEZERS[kind](self, value, key)
        except _TooLarge:
            if len(self._seen) > known + _FEW:
                self._too_large[id(value)] = value
            raise

    def _leave(self, tag: int) -> tuple[int]:
        self.handles += 1
        if tag == UNKNOWN:
            self._lacks = self.unread
        return (tag,)

    def _handle(self, handle: Any, _: Any) -> Any:
        self.has_connections |= kinds.is_connection(type(handle))
        if type(handle).__module__ == "tempfile" and type(path := getattr(handle, "name", None)) is str:
            self._ownership.folders.add(path)
        return self._leave(HANDLE)

    def _number(self, value: Any) -> int:
        """So that whatever else refers to it gets the same object."""
        self._count += 1
        self._seen[id(value)] = (self._slot, self._count)
        return self._count

    def _array(self, array: Any, key: Any) -> Any:
        if array.base is not None:
            if kinds.is_foreign_memory(array):
                return self._leave(HANDLE)
            if view := self._view(array):
                return view
        if array.dtype.hasobject:
            return (kinds.ARRAY, self._number(array), array.shape, self._members(array.ravel().tolist(), key))
        self._take(array.nbytes + _ITEM_BYTES)
        return (kinds.ARRAY, self._number(array), array_state(array))

    def _view(self, array: Any) -> tuple[Any, ...] | None:
        """If it looks into an array or a simulator that the env was built with."""
        address = _address(array)
        start, size, path, name = self._memory[bisect.bisect(self._memory, (address + 1,)) - 1]
        if not (start <= address < start + size and array.size):
            return None
        return (VIEW, path, name, address - start, array.shape, array.strides, array.dtype.str)

    @functools.cached_property
    def _memory(self) -> list[tuple[int, int, str, str]]:
        """The address, size, path and name of each such array, after an empty one that is below them all."""
        hosts = ((part.path, name, host) for part in self._inventory.parts for name, host in part.memory().items())
        return [(0, 0, "", ""), *sorted((_address(host), host.nbytes, path, name) for path, name, host in hosts)]

    def _items(self, items: Any, key: Any) -> Any:
        kind, maxlen = KINDS[type(items)], getattr(items, "maxlen", None)
        if getattr(items, "__dict__", None):  # Only its members are carried.
            self._lacks = self.unread
        number = 0 if isinstance(items, (tuple, frozenset)) else self._number(items)
        bounded = maxlen is not None or (kind == kinds.TUPLE and len(items) <= _FEW)
        return (kind, number, name_of(type(items)), maxlen, self._limited(bounded, self._members, items, key))

    def _dict(self, table: Any, key: Any) -> Any:
        head = (kinds.DICT, self._number(table), name_of(type(table)))
        factory = self._value(table.default_factory, "") if isinstance(table, collections.defaultdict) else None
        return (*head, factory, self._limited(_is_record(table), self._pairs, table, key))

    def _limited(self, is_bounded: bool, freeze: Any, container: Any, key: Any) -> Any:
        spare = 0 if is_bounded else max(self._room - GROWING_LIMIT_BYTES, 0)
        self._room -= spare
        self._take(_ITEM_BYTES * (len(container) + 1))
        frozen = freeze(container, key)
        self._room += spare
        return frozen

    def _members(self, items: Any, key: Any) -> Any:
        if len(items) > _FEW:
            classes = set(map(type, items))
            if self._are_plain(items, classes):
                return (COPY, set(items) if isinstance(items, (set, frozenset)) else list(items))
            if len(classes) == 1 and issubclass(cls := classes.pop(), (np.inexact, np.bool_, *_INTEGERS)):
                return (SCALARS, array_state(np.fromiter(items, cls, len(items))))
        ordered = sorted(items, key=repr) if isinstance(items, (set, frozenset)) else items
        return [self._value(item, key) for item in ordered]

    def _pairs(self, table: Any, key: Any) -> Any:
        columns = (table, table.values())
        if len(table) > _FEW and all(self._are_plain(column, set(map(type, column))) for column in columns):
            return (COPY, list(table.items()))
        self._take(_ITEM_BYTES * len(table))
        return [(self._value(name, None), self._value(value, name)) for name, value in table.items()]

    def _are_plain(self, items: Iterable[Any], classes: set[type]) -> bool:
        """Whether they are atoms, or tuples of those, which need no Python for each."""
        if classes == {tuple}:
            items = list(chain.from_iterable(items))
            classes = set(map(type, items))
            self._take(8 * len(items))
        if not classes <= ATOMS:
            return False
        if str in classes or bytes in classes:
            self._take(sum(len(item) for item in items if type(item) in (str, bytes)))
        return True

    def _object(self, value: Any, _: Any) -> Any:
        number, fields, kind = self._number(value), fields_of(value), KINDS[type(value)]
        self._take(2 * _ITEM_BYTES * (len(fields) + 1))
        self.handles += hasattr(value.__class__, "__del__") if kind == kinds.OBJECT else "<" in value.__qualname__
        frozen = {name: self._value(member, name) for name, member in fields.items()}
        return (kind, number, name_of(value if kind == kinds.FUNCTION else type(value)), frozen)

    def _method(self, value: Any, key: Any) -> Any:
        if isinstance(value, functools.partial):
            return (kinds.METHOD, self._value((value.func, value.args, value.keywords), key), None)
        return (kinds.METHOD, self._value(value.__self__, key), value.__name__)

    def _native(self, value: Any, key: Any) -> Any:
        name = kinds.native_name(type(value)) or ""
        native = NATIVES[name]
        if kinds.is_extended_generator(type(value)):
            return self._leave(UNKNOWN)
        if not native.always and size_of(value) > (GROWING_LIMIT_BYTES if type(value) is bytearray else self._room):
            raise _TooLarge
        state = native.read(value)
        if type(state) is str and self._ownership.holds(key, state):
            return self._leave(OWN)
        if not (native.always and native.make):
            self._take(size_of_state(state))
        self.handles += native.make is None
        return (kinds.NATIVE, self._number(value), name, state)

    def _named(self, value: Any, _: Any) -> Any:
        is_member = isinstance(value, enum.Enum)
        return (kinds.NAMED, name_of(type(value) if is_member else value), value.name if is_member else None)

    def _iterator(self, iterator: Any, key: Any) -> Any:
        with warnings.catch_warnings():  # Python 3.14 no longer tells of itertools'.
            warnings.simplefilter("ignore", DeprecationWarning)
            maker, *rest = iterator.__reduce__()
        self._seen[id(rest)] = (rest, 0)  # Keeps other objects from getting their addresses.
        return (kinds.ITERATOR, self._number(iterator), maker.__name__, self._value(tuple(rest), key))


_FREEZERS: dict[int, Callable[[Freezer, Any, Any], Any]] = {
    kinds.TUPLE: Freezer._items,
    kinds.LIST: Freezer._items,
    kinds.SET: Freezer._items,
    kinds.DICT: Freezer._dict,
    kinds.ARRAY: Freezer._array,
    kinds.OBJECT: Freezer._object,
    kinds.FUNCTION: Freezer._object,
    kinds.METHOD: Freezer._method,
    kinds.NATIVE: Freezer._native,
    kinds.NAMED: Freezer._named,
    kinds.ITERATOR: Freezer._iterator,
    HANDLE: Freezer._handle,
    UNKNOWN: lambda freezer, *_: freezer._leave(UNKNOWN),
}


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _is_record(table: Collection[Any]) -> bool:
    return len(table) <= _FEW and {str}.issuperset(map(type, table))


def holds(frozen: Any, *tags: int) -> bool:
    """Whether something in it was left behind as one of those."""
    if type(frozen) is tuple and len(frozen) == 1 and type(frozen[0]) is int:
        return frozen[0] in tags
    members = frozen.values() if type(frozen) is dict else frozen if type(frozen) in (tuple, list) else ()
    return any(holds(member, *tags) for member in members)
