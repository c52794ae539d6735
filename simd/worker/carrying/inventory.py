"""An env as it was built: every mutable thing that its layers own, each under a path that another build has too."""

from __future__ import annotations

import collections
import functools
import hashlib
import threading
import time
import types
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from simd.worker.carrying import kinds
from simd.worker.carrying.kinds import ATOMS, KINDS, NATIVES, fields_of, name_of
from simd.worker.carrying.native import size_of
from simd.worker.carrying.parts import Array, Fields, Items, NativePart, Opaque, Part
from simd.worker.layers import layers
from simd.worker.provenance import origin

# Looking at these many takes a few milliseconds, at every reset.
_MOST_ITEMS = 100_000
_MOST_ARRAY_BYTES = 16 * 10**6
_SMALL_ARRAY_BYTES = 4096
_JUST_NOW = 600.0
_LONGEST_PATH = 400


class Inventory:
    _views: list[Collection[Any]]
    _arrays: list[memoryview]
    _seen: object

    def __init__(self, env: Any, generators: dict[str, Any]) -> None:
        self.parts: list[Part] = []
        self.paths: dict[int, str] = {id(generator): name for name, generator in generators.items()}
        """By the id of each thing that a changed attribute may refer to."""
        self.hooked: dict[str, Any] = {}
        """The objects that hand over their own state."""
        self.constants: dict[str, int] = {}
        """A checksum of each of the user's floats and arrays, to tell those that a constructor drew at random."""
        self.modules: set[str] = set()
        """Those that its objects' code is in."""
        self._objects: dict[str, Any] = {name: (lambda one=one: one) for name, one in generators.items()}
        self._items = self._array_bytes = 0
        self._users_code: dict[Any, None] = {}
        self._layers = {id(layer) for layer in layers(env)}
        self._in_sets: list[tuple[str, Any, bool]] = []
        self.has_connections = False
        self._explore([(type(layer).__name__, layer, False) for layer in layers(env)], is_shared=False)
        self.users_code = list(self._users_code)
        """The user's classes and functions that it holds, and those that they can reach."""
        installed = {cls: None for layer in layers(env) for cls in type(layer).__mro__[:-1] if _is_third_party(cls)}
        of_classes = [(f"{cls.__module__}.{cls.__name__}", vars(cls)) for cls in installed]
        for path, namespace in [*_namespaces(self.users_code), *of_classes]:
            part = self._add(Fields(namespace, self._look_again), path, is_shared=True)
            variables = [pair for pair in namespace.items() if is_variable(*pair)]
            self._explore([(part.name(key), value, False) for key, value in variables], is_shared=True)
        named = set(self.paths)
        while self._in_sets:
            members, self._in_sets = self._in_sets, []
            self._explore(members, is_shared=True)
        self.unnamed = self.paths.keys() - named
        """The ids of what only sets hold. Their order, and so their paths, are others in another build."""
        for part in self.parts:
            part.is_shared |= id(part.target) in self.unnamed
        if self.users_code or installed:
            self._give_spaces_generators()
        self.by_path = {part.path: part for part in self.parts}
        self._still = [part for part in self.parts if _is_quick_to_compare(part)]
        """Those that have never changed, and are looked at all at once."""
        self._moving = [part for part in self.parts if not _is_quick_to_compare(part)]
        self._look_again()

    def _give_spaces_generators(self) -> None:
        """A space makes its generator at its first sample, which nothing could repeat."""
        for part in (part for part in self.parts if not part.is_shared):
            space = self.find(part.path)
            # A space with parts would seed those anew.
            if isinstance(part, Fields) and hasattr(type(space), "sample") and "spaces" not in part.built:
                getattr(space, "np_random", None)

    def find(self, path: str) -> Any:
        """None if this build has no such thing, or has dropped it."""
        return self._objects[path]() if path in self._objects else None

    def may_have_changed(self) -> list[Part]:
        if self._look() != self._seen:
            moved = {part for part in self._still if part.has_changed()}
            self._still = [part for part in self._still if part not in moved]
            self._moving = sorted({*self._moving, *moved}, key=lambda part: part.index)
            self._views = [view for part in self._still for view in part.views() or ()]
            self._arrays = [part.target.data for part in self._still if type(part) is Array]
            self._seen = self._look()
        return self._moving

    def _look(self) -> object:
        return list(map(id, chain.from_iterable(self._views))), list(map(len, self._views)), b"".join(self._arrays)

    def _look_again(self) -> None:
        self._views, self._arrays, self._seen = [], [], None

    def _explore(self, roots: list[tuple[str, Any, bool]], is_shared: bool) -> None:
        """Breadth first, so that each thing gets its shortest path."""
        queue = collections.deque(roots)
        while queue:
            path, value, is_users = queue.popleft()
            if is_users and not is_shared and (checksum := _checksum(value)):
                self.constants[path] = checksum
            if type(value) not in ATOMS and id(value) not in self.paths:
                if len(path) > _LONGEST_PATH:  # Or the paths of a long chain would take the square of its length.
                    path = f"{path[:60]}...{hashlib.sha256(path.encode(errors='replace')).hexdigest()[:16]}"
                while path in self._objects:
                    path += "'"
                try:
                    queue.extend(self._visit(path, value, is_users, is_shared))
                except Exception:
                    self._add(Opaque(value, may_pickle=False), path, is_shared)

    def _visit(self, path: str, value: Any, is_users: bool, is_shared: bool) -> Iterator[tuple[str, Any, bool]]:
        cls = type(value)
        kind = kinds.OBJECT if id(value) in self._layers or issubclass(cls, threading.local) else KINDS[cls]
        if kind == kinds.NAMED:
            self.modules.add(str(value.__module__))
            return
        is_immutable = kind == kinds.SCALAR or (kind == kinds.TUPLE and ATOMS.issuperset(map(type, value)))
        if is_immutable or cls.__name__ == "EnvSpec":  # A saved file could have a spec make any function.
            return
        if kind in (kinds.TUPLE, kinds.LIST, kinds.SET, kinds.DICT) and self._items + len(value) > _MOST_ITEMS:
            kind = kinds.UNKNOWN
        self.has_connections |= kind == kinds.HANDLE and kinds.is_connection(cls) and not is_shared
        self._remember(path, value, weakly=kind in (kinds.OBJECT, kinds.HANDLE, kinds.UNKNOWN))
        part: Part | None = None
        members: Any = ()
        if kind in (kinds.OBJECT, kinds.FUNCTION):
            yield from self._visit_object(path, value, is_shared)
        elif kind == kinds.METHOD:
            names = ("func", "args", "keywords") if isinstance(value, functools.partial) else ("__self__",)
            yield from ((f"{path}.{name}", getattr(value, name), False) for name in names)
        elif cls is types.BuiltinMethodType and KINDS[type(value.__self__)] != kinds.UNKNOWN:
            yield f"{path}.__self__", value.__self__, False  # `Random(1).random` is all that holds its generator.
        elif kind == kinds.DICT:
            part, members = Fields(value, self._look_again, is_dict=True), value.items()
            keys = (pair for pair in enumerate(value) if type(pair[1]) not in ATOMS)
            yield from ((f"{path}.keys()[{place}]", key, False) for place, key in keys)
        elif kind in (kinds.TUPLE, kinds.LIST, kinds.SET):
            part = None if isinstance(value, (tuple, frozenset)) else Items(value, self._look_again)
            members = () if kind == kinds.SET else enumerate(value)
            if kind == kinds.SET and not ATOMS.issuperset(map(type, value)):
                self._in_sets += ((f"{path}[{place}]", member, False) for place, member in enumerate(value))
        elif kind == kinds.ARRAY:
            part = self._array_part(value)
        elif kind == kinds.NATIVE and (kinds.is_extended_generator(cls) or not self._may_watch(size_of(value))):
            part = Opaque(value, may_pickle=False)
        elif kind == kinds.NATIVE:
            native = NATIVES[str(kinds.native_name(cls))]
            part = NativePart(value, native) if native.write else None
            is_shared &= not (native.always and native.make)  # A module's generator is as good as a global one.
        elif kind == kinds.ITERATOR:
            # It cannot be set in place, so it counts as a new value of whatever holds it.
            del self.paths[id(value)]
        elif kind == kinds.UNKNOWN:
            part = Opaque(value, may_pickle=KINDS[cls] == kinds.UNKNOWN and not hasattr(cls, "__del__"))
        if part:
            self._add(part, path, is_shared)
        if kind in _MAY_HAVE_ATTRIBUTES and getattr(value, "__dict__", None) and vars(value) is not value:
            yield from self._visit_object(f"{path}.__dict__", value, is_shared)
        for place, (key, member) in enumerate(members):
            self._items += 1
            if type(member) not in ATOMS or (is_users and kind == kinds.DICT):
                yield f"{path}[{key!r}]" if " at 0x" not in repr(key) else f"{path}[#{place}]", member, is_users

    def _visit_object(self, path: str, value: Any, is_shared: bool) -> Iterator[tuple[str, Any, bool]]:
        code = value if KINDS[type(value)] == kinds.FUNCTION else type(value)
        module, fields = str(code.__module__), fields_of(value)
        self.modules.update(str(one.__module__) for one in getattr(code, "__mro__", [code]))
        if hasattr(type(value), "simd_get_state"):
            self.hooked[path] = value
            inner = ((name, member) for name, member in fields.items() if hasattr(type(member), "step"))
            yield from ((f"{path}.{name}", member, False) for name, member in inner)
            fields = fields_of(value, only=("_np_random", "np_random", "_np_random_seed", *_SPACES))
        elif origin(module) == "user":
            self._users_code[code] = None
        if code is value and not fields:
            return
        part = self._add(Fields(fields, self._look_again), path, is_shared)
        if type(value).__weakrefoffset__:
            weakref.finalize(value, part.drop).atexit = False
        self._items += len(fields)
        for name, member in fields.items():
            if type(member) is float and abs(member - time.time()) < _JUST_NOW and not is_shared:
                part.ids[name] = 0  # When the run began, from which a log counts.
            if name != "_saved_kwargs":  # Gymnasium's copy of a wrapper's arguments, which nothing changes.
                yield part.name(name), member, origin(module) == "user"

    def _array_part(self, array: Any) -> Part | None:
        if not (array.flags.writeable or array.dtype.hasobject) or not array.size or kinds.is_foreign_memory(array):
            return None
        if array.dtype.hasobject or not self._may_watch(array.nbytes):
            return Opaque(array, may_pickle=array.size < _SMALL_ARRAY_BYTES)
        return Array(array)

    def _may_watch(self, size: int) -> bool:
        fits = self._array_bytes + size <= _MOST_ARRAY_BYTES
        self._array_bytes += size * fits
        return fits

    def _add(self, part: Any, path: str, is_shared: bool) -> Any:
        part.path, part.index, part.is_shared = path, len(self.parts), is_shared
        self.parts.append(part)
        for key, member in getattr(part, "built", {}).items():
            if KINDS[type(member)] == kinds.ITERATOR:
                part.ids[key] = 0
        return part

    def _remember(self, path: str, value: Any, weakly: bool) -> None:
        key, paths = id(value), self.paths
        paths[key] = path
        if weakly and type(value).__weakrefoffset__:
            self._objects[path] = weakref.ref(value, lambda _: paths.pop(key, None))
        else:
            self._objects[path] = lambda: value


_SPACES = ("observation_space", "action_space", "_observation_space", "_action_space")
_MAY_HAVE_ATTRIBUTES = (kinds.TUPLE, kinds.LIST, kinds.SET, kinds.DICT, kinds.ARRAY)


def _is_third_party(cls: type) -> bool:
    module = str(cls.__module__)
    return origin(module) == "library" and not module.startswith(("gymnasium.", "gym.", "simd."))


def _is_quick_to_compare(part: Part) -> bool:
    if type(part) is not Array:
        return part.views() is not None
    array = part.target
    return bool(array.nbytes <= _SMALL_ARRAY_BYTES and array.flags.c_contiguous and array.dtype.kind in "biufc")


def _checksum(value: Any) -> int | None:
    if type(value) is list and len(value) <= _SMALL_ARRAY_BYTES and {int, float}.issuperset(map(type, value)):
        return zlib.crc32(repr(value).encode())
    if issubclass(type(value), float):
        is_clock = value > 1 and any(abs(value - now) < 10 for now in (time.time(), time.monotonic()))
        return None if is_clock else zlib.crc32(value.hex().encode())
    is_numeric = issubclass(type(value), (np.ndarray, np.generic)) and value.dtype.kind in "biuf"
    if is_numeric and not kinds.is_foreign_memory(value):
        return zlib.crc32(value.flat[:_SMALL_ARRAY_BYTES].tobytes())
    return None


_CODE = (type, types.FunctionType, types.ModuleType)
_NOT_DATA = (kinds.FUNCTION, kinds.METHOD, kinds.NAMED, kinds.HANDLE)


def _namespaces(code: list[Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Of these classes and functions, and of the user's own that those can reach. `code` grows as they are found."""
    seen = set(map(id, code))
    for one in code:
        spaces: list[tuple[str, Mapping[str, Any]]] = []
        if isinstance(one, type):
            spaces.append((f"{one.__module__}.{one.__name__}", vars(one)))
        elif isinstance(one, types.ModuleType):
            spaces.append((one.__name__, vars(one)))
        else:
            spaces += [(one.__module__, one.__globals__), (name_of(one), _defaults(one))]
        found = list(one.__bases__) if isinstance(one, type) else []
        for path, variables in spaces:
            if variables and (isinstance(one, type) or id(variables) not in seen):
                seen.add(id(variables))
                found += variables.values()
                yield path, variables
        for other in map(_unwrapped, found):
            if issubclass(type(other), _CODE) and id(other) not in seen and origin(_module_of(other)) == "user":
                seen.add(id(other))
                code.append(other)


def is_variable(name: object, value: Any) -> bool:
    is_data = KINDS[type(value)] not in _NOT_DATA and not hasattr(type(value), "__get__")
    return is_data and not str(name).startswith(("__", "_abc_"))


def _unwrapped(value: Any) -> Any:
    """Not by isinstance, which asks a proxy for its class."""
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


def _module_of(code: Any) -> str:
    return str(vars(code).get("__name__") if issubclass(type(code), types.ModuleType) else code.__module__)


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    """Those that a call may change, as in `def draw(rng=default_rng(0))`."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = {**dict(zip(names[::-1], (function.__defaults__ or ())[::-1])), **(function.__kwdefaults__ or {})}
    return {name: value for name, value in given.items() if type(value) not in ATOMS}
