"""The classes and functions that a state may name. It may come from a file, so only those that the env uses."""

from __future__ import annotations

import collections
import functools
import sys
import types
from typing import Any

from simd.worker.carrying import shared
from simd.worker.carrying.baseline import Baseline
from simd.worker.carrying.kinds import name_of, origin
from simd.worker.carrying.native import CannotRestore

PLAIN: tuple[type, ...] = (
    *(tuple, list, set, frozenset, dict, int, float, bool, str, object, types.SimpleNamespace),
    *(collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter),
)
_SPACES = ("gymnasium.spaces.", "gym.spaces.")


class EnvsCode:
    def __init__(self, baseline: Baseline) -> None:
        self._users = baseline.users_code
        self._modules = {module for module in baseline.modules if origin(module) != "python"}

    def has_function(self, code: Any) -> bool:
        """Whether it may be called: it is in a module of the env's, or the user's code names it."""
        return code.__module__ in self._modules or any(code is one for one in self._users)

    def has_class(self, cls: type) -> bool:
        """Whether an object of it may be made, also where the env's code has only imported or mentioned it."""
        is_known = any(cls is one for one in self._globals) or cls.__name__ in shared.mentioned_in(self._users)
        return self.has_function(cls) or cls.__module__.startswith(_SPACES) or is_known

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
