"""Settings that this program keeps in modules, as `toysim.G = 1.6` does, for workers that do not run its script."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium

from simd_client.making.settings.script import is_own, main_module, syntax_of

_CHANGING_METHODS = ("update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "clear")
_SCALARS = (type(None), bool, int, float, str, bytes)
_PLAIN = (*_SCALARS, tuple, list, dict, set)


class Setting(NamedTuple):
    module: str
    path: str
    """From the module to the value, through any classes."""
    value: Any
    is_certain: bool
    """False if it may as well be the module's own record of this process, such as a flag that a window is open."""


def changed() -> list[Setting]:
    found = {(one.module, one.path): one for one in (*_unlike_their_source(), *_assigned_by_script())}
    return list(found.values())


def _assigned_by_script() -> Iterator[Setting]:
    for name, *path in _assigned_names(main_module()):
        owner, where = vars(main_module()).get(name), None
        if isinstance(owner, type):
            where = owner.__module__, owner.__qualname__.split(".")
        elif path or isinstance(owner, (dict, list, set)):
            where = _imported_from(name, owner)
        with contextlib.suppress(AttributeError):  # That line has not run.
            for part in path:
                where = (owner.__name__, []) if isinstance(owner, ModuleType) else where
                where, owner = where and (where[0], [*where[1], part]), getattr(owner, part)
            # The registry goes with each callable, less the ids that lead to simd.
            is_setting = (path or not isinstance(owner, type)) and owner is not gymnasium.registry
            if where and is_setting and _may_hold_settings(where[0]):
                yield Setting(where[0], ".".join(where[1]), owner, is_certain=True)


def _imported_from(name: str, value: Any) -> tuple[str, list[str]] | None:
    """The module and the name there, if the script has it by `from toysim import config`."""
    for module, original in _imports(main_module()).get(name, ()):
        if getattr(sys.modules.get(module), original, None) is value:
            return module, [original]
    return None


@functools.lru_cache(maxsize=None)
def _imports(script: ModuleType) -> dict[str, list[tuple[str, str]]]:
    found: dict[str, list[tuple[str, str]]] = {}
    for node in ast.walk(syntax_of(script)):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                found.setdefault(alias.asname or alias.name, []).append((node.module or "", alias.name))
    return found


def _may_hold_settings(name: str) -> bool:
    """The standard library's, such as `sys.path` and `os.environ`, reach workers in other ways or not at all."""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return bool(file) and not is_standard and not name.startswith(("__main__", "__mp_main__", "simd.", "simd_client"))


@functools.lru_cache(maxsize=None)
def _assigned_names(script: ModuleType) -> list[tuple[str, ...]]:
    """`a.b` for each `a.b = …`, `a.b[key] = …` and `a.b.update(…)`, and `a` for the last two forms of that."""
    names = []
    for node in ast.walk(syntax_of(script)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _CHANGING_METHODS:
            node = node.func.value  # type: ignore[attr-defined]
        elif isinstance(node, ast.Name) or not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        parts: list[str] = []
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            parts, node = [node.attr, *parts] if isinstance(node, ast.Attribute) else [], node.value
        if isinstance(node, ast.Name):
            names.append((node.id, *parts))
    return list(dict.fromkeys(names))


def _unlike_their_source() -> Iterator[Setting]:
    """The constants of the program's own modules, however they came to change."""
    for name, module in list(sys.modules.items()):
        if not (isinstance(module, ModuleType) and is_own(module) and _may_hold_settings(name)):
            continue
        for key, (first, is_rebound) in _literals(module).items():
            value = vars(module).get(key, first)
            if type(value) not in _PLAIN or _is_same(value, first):
                continue
            is_own_record = (is_rebound or not isinstance(first, _SCALARS)) and (first is True or not first)
            if not is_own_record or isinstance(value, _SCALARS):  # What began empty and has filled up is a cache.
                yield Setting(name, key, value, is_certain=not is_own_record)


def _is_same(value: Any, first: Any) -> bool:
    try:
        return bool(value == first)
    except ValueError:  # It holds an array.
        return False


@functools.lru_cache(maxsize=None)
def _literals(module: ModuleType) -> dict[str, tuple[Any, bool]]:
    """Each public name that its top level assigns just once, a literal, with whether its functions assign it too."""
    syntax, found = syntax_of(module), {}
    rebound = {name for node in ast.walk(syntax) if isinstance(node, ast.Global) for name in node.names}
    code = (node for node in syntax.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef)))
    names = [name for node in code for name in ast.walk(node) if isinstance(name, ast.Name)]
    stored = [name.id for name in names if isinstance(name.ctx, ast.Store)]
    for node in syntax.body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        value: Any = getattr(node, "value", None)
        is_several = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        for one, literal in zip(getattr(target, "elts", ()), value.elts) if is_several else [(target, value)]:
            if isinstance(one, ast.Name) and not one.id.startswith("_") and stored.count(one.id) == 1:
                with contextlib.suppress(ValueError, TypeError):
                    found[one.id] = ast.literal_eval(literal), one.id in rebound
    return found
