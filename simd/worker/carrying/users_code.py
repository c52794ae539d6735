"""The env's code: the variables that it keeps outside its objects, and what of it a state may name."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from simd.worker.carrying import kinds
from simd.worker.carrying.kinds import name_of
from simd.worker.carrying.native import CannotRestore
from simd.worker.provenance import origin

PLAIN: tuple[type, ...] = (
    *(tuple, list, set, frozenset, dict, int, float, bool, str, object, types.SimpleNamespace),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_SPACES = ("gymnasium.spaces.", "gym.spaces.")
_CODE = (type, types.FunctionType, types.ModuleType)
_NOT_DATA = (kinds.FUNCTION, kinds.METHOD, kinds.NAMED, kinds.HANDLE)


def namespaces(code: list[Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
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
    is_data = kinds.KINDS[type(value)] not in _NOT_DATA and not hasattr(type(value), "__get__")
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
    return {name: value for name, value in given.items() if type(value) not in kinds.ATOMS}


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
        if len(found) != 1:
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
