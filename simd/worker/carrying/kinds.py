"""What kind of thing a value is, and whether it belongs to this process, as far as carrying it goes."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import os
import re
import threading
import types
from collections import ChainMap
from collections.abc import Collection, Iterator
from typing import Any, Callable, MutableMapping, TypeVar

import numpy as np

from simd.simulators import all_of
from simd.worker.carrying import generators, native
from simd.worker.provenance import origin

# The numbers are stored in saved envs.
ATOM, SCALAR, TUPLE, LIST, SET, DICT, ARRAY, OBJECT, FUNCTION, METHOD, NATIVE, NAMED, ITERATOR = range(13)
HANDLE = 13
"""It belongs to its process, and holds nothing that a later episode needs."""
UNKNOWN = 14
"""It may hold anything, and cannot be looked into."""

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# A simulator's `carrying` module may add to these, by class name.
NATIVES = dict(ChainMap(native.NATIVES, generators.NATIVES, *all_of("carrying", "NATIVES").values()))
"""How to read and write a class that keeps its state natively."""
_SKIPPED = dict(ChainMap(*all_of("carrying", "SKIPPED").values()))
"""A function that gives the attributes of an object that are caches, or that every reset builds anew."""
_HANDLES = {
    *("_io._IOBase", "_csv", "csv", "mmap", "tempfile", "logging", "socket", "ssl", "select", "selectors", "zmq"),
    *("grpc", "subprocess", "multiprocessing", "psutil", "threading", "_thread", "concurrent", "asyncio", "weakref"),
    *("ctypes.CDLL", "_ctypes.CFuncPtr", "pyglet", "glfw", "OpenGL", "matplotlib", "tqdm", "re.Pattern"),
    *(f"pygame.{name}" for name in ("Surface", "surface", "Clock", "time", "font", "freetype")),
    *("builtins.module", "builtins.builtin_function_or_method", "numpy.ufunc", "functools._lru_cache_wrapper"),
    *("gymnasium.envs.registration.EnvSpec", "gym.envs.registration.EnvSpec", "typing._Final"),
    *("builtins.mappingproxy", "typing.TypeVar", "types.GenericAlias", "types.UnionType"),
    *(name for names in all_of("carrying", "HANDLES").values() for name in names),
}
# Python objects that stand for something in a simulator, by numbers that hold in one process only.
_UNKNOWN = {"_io.StringIO", "_io.BytesIO", "Box2D", "controller", "vehicle", "pyrep", "rlbench", "traci"}
_UNKNOWN |= {"pybullet_utils", "dm_control.mjcf", "xml", "lxml", "pandas", "numpy.ma"}
_CONNECTIONS = {"socket", "ssl", "zmq", "grpc", "subprocess", "multiprocessing.process", "multiprocessing.connection"}
_ITERATORS = {"builtins.list_iterator", "builtins.tuple_iterator", "builtins.range_iterator"}
_ITERATORS |= {"itertools.count", "itertools.cycle"}
_BY_BASE: tuple[tuple[Any, int], ...] = (
    ((type, enum.Enum), NAMED),
    (np.generic, SCALAR),
    (np.ndarray, ARRAY),
    (tuple, TUPLE),
    ((list, collections.deque), LIST),
    ((set, frozenset), SET),
    (dict, DICT),
    (types.FunctionType, FUNCTION),
    ((types.MethodType, functools.partial), METHOD),
    (types.SimpleNamespace, OBJECT),
)
_Result = TypeVar("_Result")
_cached: Callable[[Callable[[Any], _Result]], Callable[[Any], _Result]] = functools.lru_cache(maxsize=None)


def name_of(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"


class _Kinds(dict):  # type: ignore[type-arg]
    def __missing__(self, cls: type) -> int:
        kind = self[cls] = _classify(cls)
        return kind


KINDS: dict[type, int] = _Kinds.fromkeys(ATOMS, ATOM)
"""By class."""


def _classify(cls: type) -> int:
    if native_name(cls):
        return NATIVE
    if name_of(cls) in _ITERATORS:
        return ITERATOR
    if not (issubclass(cls, (type, enum.Enum)) or (hasattr(cls, "step") and hasattr(cls, "observation_space"))):
        for names, kind in ((_UNKNOWN, UNKNOWN), (_HANDLES, HANDLE)):
            if _is_among(cls, names) and not _skipping(cls):
                is_extended = "__init__" in vars(cls) and origin(str(cls.__module__)) == "user"  # It may hold data.
                return UNKNOWN if is_extended else kind
    for bases, kind in _BY_BASE:
        if issubclass(cls, bases):
            return kind
    makers = (vars(base).get("__new__") for base in cls.__mro__[:-1])
    is_python = all(maker is None or isinstance(maker, staticmethod) for maker in makers)
    has_fields = cls.__dictoffset__ or hasattr(cls, "__slots__") or cls is object
    return OBJECT if is_python and has_fields else UNKNOWN


def _is_among(cls: type, names: set[str]) -> bool:
    """Whether it or a base class is named there, or is in a package that is."""
    paths = (name_of(base).split(".") for base in cls.__mro__)
    return any(".".join(path[: end + 1]) in names for path in paths for end in range(len(path)))


@_cached
def native_name(cls: type) -> str | None:
    if cls.__module__.startswith("jax") and hasattr(cls, "block_until_ready"):  # They do not derive from jax.Array.
        return "jax.Array"
    return next((name for name in map(name_of, cls.__mro__) if name in NATIVES), None)


@_cached
def is_extended_generator(cls: type) -> bool:
    """A subclass of a random generator, whose state may be in attributes of its own."""
    is_own = name_of(cls) == native_name(cls) or cls.__module__.startswith("numpy.")
    return native_name(cls) in generators.NATIVES and not is_own


@_cached
def is_connection(cls: type) -> bool:
    """A handle behind which another program may keep state."""
    return _is_among(cls, _CONNECTIONS)


@_cached
def _skipping(cls: type) -> Any:
    return next(filter(None, map(_SKIPPED.get, map(name_of, cls.__mro__))), None)


def is_foreign_memory(array: Any) -> bool:
    """Whether it lies in a mapped file or in shared memory, which other processes write to."""
    while isinstance(array, np.ndarray):
        array = array.base
    return type(array.obj if type(array) is memoryview else array).__name__ == "mmap"


def fields_of(value: Any, only: Collection[str] | None = None) -> MutableMapping[Any, Any]:
    """An object's attributes, or the variables that a function closes over. Writes reach the original."""
    cls = type(value)
    if cls is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        return _Fields({}, {name: (types.CellType.cell_contents, cell) for name, cell in cells})
    has_dict = cls.__dictoffset__ or issubclass(cls, threading.local)
    skipping, slots, own = _skipping(cls), _slots(cls), vars(value) if has_dict else {}
    if not (skipping or slots or only):
        return own
    in_slots = {slot.__name__: (slot, value) for slot in slots}
    return _Fields(own, in_slots, only or (skipping(value) if skipping else ()), bool(only))


@_cached
def _slots(cls: type) -> list[Any]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


class _Fields(MutableMapping[str, Any]):
    def __init__(
        self, own: dict[str, Any], slots: dict[str, Any], names: Collection[str] = (), are_kept: bool = False
    ) -> None:
        """It has either those `names` alone, or all others."""
        self._own, self._slots, self._names, self._are_kept = own, slots, names, are_kept

    def __getitem__(self, name: str) -> Any:
        if name not in self._slots:
            return self._own[name]
        slot, owner = self._slots[name]
        try:
            return slot.__get__(owner)
        except (AttributeError, ValueError):  # It is not set.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name][0].__set__(self._slots[name][1], value)
        else:
            self._own[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._slots:
            self._slots[name][0].__delete__(self._slots[name][1])
        else:
            del self._own[name]

    def __iter__(self) -> Iterator[str]:
        names = (*self._own, *self._slots)
        return (name for name in names if (name in self._names) == self._are_kept and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


_NUMBERS = re.compile(r"(?<!\d)\d{4,7}(?!\d)")
_DESCRIPTOR = re.compile(r"(^|_)(fds?|fileno)$")
_PORTS, _PIDS = range(1024, 65536), range(256, 2**22)


class Ownership:
    """What is this process's own, by the kernel's word: a pid, a port, a descriptor, a temporary path."""

    def __init__(self) -> None:
        self.folders = {os.path.dirname(os.environ.get("SIMD_INSTANCE_FOLDER", ""))} - {""}
        """Those that end with this process."""
        self._ordinary: set[object] = set()
        """Names that have held another number. A count that passes the pid on its way up is still a count."""
        self._own: set[tuple[object, int]] = set()

    def holds(self, name: object, value: int | str) -> bool:
        if isinstance(value, str):
            if "/" in value and any(folder in value for folder in self.folders):
                return True
            return any(self.holds((name, place), int(n)) for place, n in enumerate(_NUMBERS.findall(value[:200])))
        if name in self._ordinary or value < 3:
            return False
        is_own = (name, value) in self._own or _is_own(name, value)
        self._own.add((name, value)) if is_own else self._ordinary.add(name)
        return is_own


def _is_own(name: object, number: int) -> bool:
    # Any small count equals some descriptor, so that takes a name too.
    if _DESCRIPTOR.search(str(name)) and os.path.exists(f"/proc/self/fd/{number}"):
        return True
    with contextlib.suppress(OSError):
        if number in _PIDS and os.getpgid(number) == os.getpgrp():
            return True
    return number in _PORTS and number in _ports_in_use()


def _ports_in_use() -> set[int]:
    """At either end of this process's sockets."""
    held = set()
    ports: set[int] = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{fd}"))
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            for columns in map(str.split, lines):
                if f"socket:[{columns[9]}]" in held:
                    ports.update(int(address.rpartition(":")[2], 16) for address in columns[1:3])
    return ports
