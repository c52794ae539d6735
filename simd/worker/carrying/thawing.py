"""Puts frozen changes into a newly built env, in place, so that whatever refers to a thing still does.

The data may come from a file. So nothing is imported, no constructor runs, and only the env's own code can be named.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import MutableMapping
from typing import Any, Callable

import numpy as np

from simd.worker.carrying import kinds
from simd.worker.carrying.freezing import BUILT, EMPTIED, FLOAT64, OWN, SCALARS, SEEN, VIEW
from simd.worker.carrying.inventory import Inventory
from simd.worker.carrying.kinds import HANDLE, KINDS, NATIVES, UNKNOWN, fields_of, name_of
from simd.worker.carrying.native import CannotRestore, new_array
from simd.worker.carrying.parts import ABSENT, Array, Container, Fields, Items, NativePart, Part
from simd.worker.provenance import origin

PLAIN: tuple[type, ...] = (
    *(tuple, list, set, frozenset, dict, int, float, bool, str, object, types.SimpleNamespace),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_SPACES = ("gymnasium.spaces.", "gym.spaces.")
_ITERATORS: dict[str, Any] = {"iter": iter, "count": itertools.count, "cycle": itertools.cycle}


class Thawer:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._parts = inventory, inventory.by_path
        self._made: dict[tuple[Any, int], Any] = {}
        self._reused: set[int] = set()
        self._slot: Any = None
        self._code = EnvsCode(inventory.users_code, inventory.modules)
        self.own: set[tuple[str, Any]] = set()
        """The attributes that were left as this process has them, by their part's path and their key."""
        self.unread: set[str] = set()

    def put(self, changes: dict[str, Any]) -> None:
        """Also undoes what has changed here and not there."""
        parts = {*self._inventory.may_have_changed(), *(self._parts[path] for path in changes if path in self._parts)}
        for part in sorted(parts, key=lambda part: part.index):
            # Whatever fails here shows when the result is held against the record.
            with contextlib.suppress(Exception):
                if not part.is_shared:
                    self._put(part, changes.get(part.path))

    def _put(self, part: Part, changes: Any) -> None:
        """Makes it as it was built, but for `changes`."""
        if isinstance(part, (Array, NativePart)):
            part.put(changes)
        elif isinstance(part, Container) and changes is not None and len(changes) == 1:
            self._put_contents(part, changes)
        elif isinstance(part, Fields):
            self._put_fields(part, changes)
        elif isinstance(part, Items) and part.has_changed():
            part.fill(list(map(part.as_built, part.built)))

    def _put_fields(self, part: Fields, changes: Any) -> None:
        fields = part.target
        frozen, removed, flags_of, *order = changes or ({}, (), None)
        for key, flags in (flags_of or {}).items():
            if key not in part.changed():  # This process has yet to open that handle, and its flags must say so.
                self.own.update((part.path, flag) for flag in flags)
                self.unread.update(map(part.name, flags))
        for key in [*frozen, *(key for key in {**part.ids, **fields} if key not in frozen)]:
            if (part.path, key) in self.own:
                continue
            self._slot = (part.path, key)
            try:
                if key in frozen:
                    value = self._thaw(frozen[key], fields.get(key, ABSENT))
                else:
                    value = ABSENT if key in removed else part.as_built(key)
            except Exception:
                if frozen.get(key) == (HANDLE,):
                    self.own.add((part.path, key))
                continue
            if value is ABSENT:
                fields.pop(key, None)
            elif fields.get(key, ABSENT) is not value:
                fields[key] = value
        for key in order[0] if order else part.ids if part.is_dict else ():
            if key in fields:
                fields[key] = fields.pop(key)

    def _put_contents(self, part: Part, changes: Any) -> None:
        self._slot, frozen = (part.path, part.path.rpartition(".")[2]), changes[0]
        if frozen[0] == EMPTIED:
            return
        self._keep(frozen[1], part.target)
        if isinstance(part, Items):
            part.fill(self._members(frozen[4], part.target))
        else:
            pairs = self._pairs(frozen[4], part.target)
            part.target.clear()
            MutableMapping.update(part.target, pairs)  # A Counter's own would count them.

    def _thaw(self, frozen: Any, present: Any = ABSENT) -> Any:
        """`present` is what this process has in that place."""
        return _THAWERS[frozen[0]](self, present, *frozen[1:]) if type(frozen) is tuple else frozen

    def _keep(self, number: int, value: Any) -> Any:
        self._made[self._slot, number] = value
        return value

    def _may_reuse(self, present: Any) -> bool:
        """Only what this process made since it was built, and only once."""
        is_free = id(present) not in self._inventory.paths and id(present) not in self._reused
        self._reused.add(id(present))
        return is_free

    def _own(self, present: Any) -> Any:
        if present is ABSENT or present is None:
            raise CannotRestore
        return present

    def _built(self, _: Any, path: str) -> Any:
        return self._own(self._inventory.find(path))

    def _view(self, _: Any, path: str, name: str, offset: int, shape: Any, strides: Any, dtype: str) -> Any:
        if np.dtype(dtype).hasobject:
            raise CannotRestore
        return np.ndarray(shape, dtype, self._parts[path].memory()[name], offset, strides)

    def _array(self, present: Any, number: int, *state: Any) -> Any:
        if len(state) == 1:
            return self._keep(number, new_array(state[0]))
        array = self._keep(number, np.empty(state[0], object))
        for place, member in enumerate(self._members(state[1], ())):
            array.reshape(-1)[place] = member
        return array

    def _members(self, frozen: Any, present: Any) -> Any:
        if type(frozen) is tuple:
            return list(new_array(frozen[1]) if frozen[0] == SCALARS else frozen[1])
        held = list(present) if KINDS[type(present)] in (kinds.TUPLE, kinds.LIST) else []
        return [self._thaw(*pair) for pair in zip(frozen, itertools.chain(held, itertools.repeat(ABSENT)))]

    def _pairs(self, frozen: Any, present: Any) -> Any:
        if type(frozen) is tuple:
            return frozen[1]
        held = present if isinstance(present, dict) else {}
        return [(key := self._thaw(name), self._thaw(value, held.get(key, ABSENT))) for name, value in frozen]

    def _items(self, present: Any, number: int, name: str, maxlen: int | None, frozen: Any) -> Any:
        cls = self._code.class_named(name)
        base: Any = next(one for one in (tuple, frozenset, list, set, collections.deque) if issubclass(cls, one))
        if base in (tuple, frozenset):
            return base.__new__(cls, self._members(frozen, present))
        items = self._keep(number, base.__new__(cls))
        base.__init__(items, self._members(frozen, present), *([maxlen] if base is collections.deque else []))
        return items

    def _dict(self, present: Any, number: int, name: str, factory: Any, frozen: Any) -> Any:
        table = self._keep(number, self._blank(name, kinds.DICT))
        if isinstance(table, collections.defaultdict):
            table.default_factory = self._thaw(factory, getattr(present, "default_factory", ABSENT))
        MutableMapping.update(table, self._pairs(frozen, present))
        return table

    def _object(self, present: Any, number: int, name: str, frozen: dict[str, Any]) -> Any:
        if name_of(type(present)) == name and self._may_reuse(present):
            return self._fill(self._keep(number, present), frozen, is_new=False)
        return self._fill(self._keep(number, self._blank(name, kinds.OBJECT)), frozen, is_new=True)

    def _function(self, present: Any, number: int, name: str, frozen: dict[str, Any]) -> Any:
        if type(present) is types.FunctionType and name_of(present) == name and self._may_reuse(present):
            return self._fill(self._keep(number, present), frozen, is_new=False)
        if frozen:
            raise CannotRestore
        return self._keep(number, self._code.function(name))

    def _fill(self, target: Any, frozen: dict[str, Any], is_new: bool) -> Any:
        fields = fields_of(target)
        for key in [key for key in fields if key not in frozen]:
            del fields[key]
        for key, value in frozen.items():
            with contextlib.suppress(*(() if is_new else (CannotRestore,))):
                fields[key] = self._thaw(value, fields.get(key, ABSENT))
        return target

    def _method(self, _: Any, frozen: Any, name: str | None) -> Any:
        if name is None:
            function, args, keywords = self._thaw(frozen)
            return functools.partial(function, *args, **keywords)
        method = getattr(self._thaw(frozen), name)
        if type(method) is not types.MethodType or not self._code.has_function(method.__func__):
            raise CannotRestore
        return method

    def _native(self, present: Any, number: int, name: str, state: Any) -> Any:
        native = NATIVES[name]
        if native.write and kinds.native_name(type(present)) == name and self._may_reuse(present):
            with contextlib.suppress(ValueError, TypeError):  # Such as a generator with other bits.
                native.write(present, state)
                return self._keep(number, present)
        if native.make is None:
            raise CannotRestore
        return self._keep(number, native.make(state))

    def _named(self, _: Any, name: str, member: str | None) -> Any:
        cls: Any = self._code.class_named(name)
        if member is None and not (cls in PLAIN or issubclass(cls, np.generic) or self._code.has_function(cls)):
            raise CannotRestore
        return cls if member is None else cls.__members__[member]

    def _iterator(self, _: Any, number: int, maker: str, frozen: Any) -> Any:
        arguments, *state = self._thaw(frozen)
        if maker != "count" and len(arguments) != 1:  # With two, `iter` calls the first.
            raise CannotRestore
        iterator = _ITERATORS[maker](*arguments)
        if state:
            iterator.__setstate__(*state)
        return self._keep(number, iterator)

    def _blank(self, name: str, kind: int) -> Any:
        cls: Any = self._code.class_named(name)
        if KINDS[cls] != kind or hasattr(cls, "__del__") or not (cls in PLAIN or self._code.has_class(cls)):
            raise CannotRestore
        return next(base for base in cls.__mro__ if base in PLAIN).__new__(cls)


_THAWERS: dict[int, Callable[..., Any]] = {
    kinds.SCALAR: lambda _, present, state: new_array(state)[()],
    FLOAT64: lambda _, present, number: np.float64(number),
    kinds.TUPLE: Thawer._items,
    kinds.LIST: Thawer._items,
    kinds.SET: Thawer._items,
    kinds.DICT: Thawer._dict,
    kinds.ARRAY: Thawer._array,
    kinds.OBJECT: Thawer._object,
    kinds.FUNCTION: Thawer._function,
    kinds.METHOD: Thawer._method,
    kinds.NATIVE: Thawer._native,
    kinds.NAMED: Thawer._named,
    kinds.ITERATOR: Thawer._iterator,
    HANDLE: Thawer._own,
    UNKNOWN: Thawer._own,
    OWN: Thawer._own,
    BUILT: Thawer._built,
    VIEW: Thawer._view,
    SEEN: lambda thawer, present, key: thawer._made[key],
    EMPTIED: lambda thawer, present, empty: thawer._thaw(empty) if present is ABSENT or present is None else present,
}


class EnvsCode:
    """A state may have come from a file, so it may name only what the env uses."""

    def __init__(self, users_code: list[Any], modules: set[str]) -> None:
        self._users = users_code
        self._modules = {module for module in modules if origin(module) != "python"}

    def has_function(self, code: Any) -> bool:
        """Whether it may be called: it is the user's, or in a module of the env's."""
        return code.__module__ in self._modules or any(code is one for one in self._users)

    def has_class(self, cls: type) -> bool:
        """Whether an object of it may be made, also where the env's code has only imported it."""
        is_known = any(cls is one for one in self._globals)
        functions = (one for one in self._users if type(one) is types.FunctionType)
        is_known = is_known or any(cls.__name__ in one.__code__.co_names for one in functions)
        return is_known or self.has_function(cls) or cls.__module__.startswith(_SPACES)

    def function(self, name: str) -> Any:
        functions = (one for one in (*self._users, *self._globals) if type(one) is types.FunctionType)
        found = {one for one in functions if name_of(one) == name and self.has_function(one)}
        if len(found) != 1 or name.startswith("simd."):  # Beside its wrappers are functions that build envs.
            raise CannotRestore
        return found.pop()

    def class_named(self, name: str) -> type:
        """Among those that are loaded. A class that came with a callable is in no module."""
        found = [cls for cls in self._classes.get(name, ()) if cls in PLAIN or origin(str(cls.__module__)) != "python"]
        if not found:
            raise CannotRestore
        return next((cls for cls in found if any(cls is one for one in self._users)), found[-1])

    @functools.cached_property
    def _globals(self) -> list[Any]:
        """Of the env's modules, and of the modules of the same packages that those have imported."""
        modules = filter(None, map(sys.modules.get, self._modules))
        held = [one for module in modules for one in vars(module).values()]
        packages = {module.partition(".")[0] for module in self._modules} - {"simd"}
        near = [one for one in held if type(one) is types.ModuleType and one.__name__.partition(".")[0] in packages]
        return [*held, *(one for module in near for one in vars(module).values())]

    @functools.cached_property
    def _classes(self) -> dict[str, list[type]]:
        found: list[type] = [object]
        seen, by_name = {id(object)}, collections.defaultdict(list)
        for cls in found:
            by_name[name_of(cls)].append(cls)
            subclasses: list[type] = type.__subclasses__(cls)
            found += [subclass for subclass in subclasses if id(subclass) not in seen]
            seen.update(map(id, subclasses))
        return by_name
