"""The settings that this program keeps in modules and classes, as `toysim.G = 1.6` does."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import io
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium

from simd_client.daemons.trainer import is_installed
from simd_client.wire import pickling

_MOST_BYTES, _MOST_IN_ALL = 10**7, 3 * 10**7
_DATA_PACKAGES = frozenset(
    "__main__ builtins types argparse collections datetime decimal fractions pathlib functools "  # noqa: SIM905
    "numpy omegaconf ml_collections".split()
)
_NO_SETTINGS = (ModuleType, type, FunctionType, property, classmethod, staticmethod, enum.Enum)


class Setting(NamedTuple):
    module: str
    path: str
    """From the module to the value, through any classes. With a dot at its end, the value is added to a dict."""
    pickled: bytes | None
    """None if the value cannot travel."""
    is_changed: bool
    """For certain. Any other may well be what the worker's own import gives."""


def is_own(module: object) -> bool:
    """Whether it is of the program's own code, and not installed."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not is_installed(file)


def settings() -> list[Setting]:
    modules = {name: module for name, module in list(sys.modules.items()) if _may_hold_settings(name, module)}
    own = {name: module for name, module in modules.items() if is_own(module)}
    script = sys.modules["__main__"]
    found = {
        **{place: (value, False) for place, value in _registered_classes(modules, [script, *own.values()])},
        **{place: (value, False) for module in own.values() for place, value in _assigned_by(module)},
        **{(name, path): held for name, module in own.items() for path, held in _data_in(module)},
        **{place: (value, True) for place, value in _assigned_by(script)},
    }
    pickled = (
        Setting(*place, _pickled(value, is_changed or place[1].endswith(".")), is_changed)
        for place, (value, is_changed) in found.items()
        if place[0] in modules
    )
    return [setting for setting in _within_a_request(list(pickled)) if setting.pickled or setting.is_changed]


def _within_a_request(found: list[Setting]) -> list[Setting]:
    """The largest are left out, and first those that may not have changed."""
    total = sum(len(one.pickled or b"") for one in found)
    for index in sorted(range(len(found)), key=lambda at: (found[at].is_changed, -len(found[at].pickled or b""))):
        if total > _MOST_IN_ALL and len(found[index].pickled or b"") > 10**5:
            total, found[index] = total - len(found[index].pickled or b""), found[index]._replace(pickled=None)
    return found


def _may_hold_settings(name: str, module: object) -> bool:
    """The standard library's, such as `sys.path` and `os.environ`, reach workers in other ways or not at all."""
    file = getattr(module, "__dict__", {}).get("__file__")
    is_standard = str(file).startswith(_STANDARD) and "-packages" not in str(file)
    return bool(file) and not is_standard and name.partition(".")[0] not in _NOT_SETTINGS


_STANDARD = sysconfig.get_path("stdlib")
_NOT_SETTINGS = ("__main__", "__mp_main__", "simd", "simd_client")


def _assigned_by(module: ModuleType) -> Iterator[tuple[tuple[str, str], Any]]:
    """What it assigns in other modules."""
    source = _source_of(module)
    for name, *path in source.assigned:
        owner, where = vars(module).get(name), None
        if isinstance(owner, type):
            where = owner.__module__, owner.__qualname__.split(".")
        elif path or isinstance(owner, (dict, list, set)):
            homes = source.imported.get(name, ())
            where = next(((m, [n]) for m, n in homes if getattr(sys.modules.get(m), n, homes) is owner), None)
        if not (where or isinstance(owner, ModuleType)):
            continue
        with contextlib.suppress(AttributeError):  # That line has not run.
            for part in path:
                where = (owner.__name__, []) if isinstance(owner, ModuleType) else where
                where, owner = where and (where[0], [*where[1], part]), getattr(owner, part)
            # The registry goes with each callable, less the ids that lead to simd.
            is_setting = (path or not isinstance(owner, type)) and owner is not gymnasium.registry
            if where and is_setting and where[0] != module.__name__:
                yield (where[0], ".".join(where[1])), owner


def _data_in(module: ModuleType) -> Iterator[tuple[str, tuple[Any, bool]]]:
    """Its globals and its classes' attributes, each with whether it differs from a literal in the source."""
    source = _source_of(module)
    for name, value in list(vars(module).items()):
        if name in source.filled_on_demand or name.startswith("__") or value is gymnasium.registry:
            continue
        if name in source.literals:
            first = source.literals[name]
            if not _is_same(value, first):  # What began as an empty container may hold this process's own objects.
                yield name, (value, bool(first) or not isinstance(first, (dict, list, set)))
        elif isinstance(value, type) and value.__module__ == module.__name__:
            for key, held in list(vars(value).items()):
                if not (key[0] == key[-1] == "_" or isinstance(held, _NO_SETTINGS) or hasattr(type(held), "__get__")):
                    yield f"{name}.{key}", (held, False)
        elif not isinstance(value, _NO_SETTINGS):
            yield name, (value, False)


def _is_same(value: Any, first: Any) -> bool:
    try:
        return type(value) is type(first) and bool(value == first)
    except (ValueError, RuntimeError):  # It holds an array or a tensor.
        return False


def _registered_classes(modules: dict[str, Any], own: list[ModuleType]) -> Iterator[tuple[tuple[str, str], Any]]:
    """The program's classes in a library's table, as robosuite and ManiSkill keep their tasks by name."""
    defined = ((one, module) for module in own for one in list(vars(module).values()) if type(one) is not ModuleType)
    classes = {id(one) for one, module in defined if isinstance(one, type) and one.__module__ == module.__name__}

    def is_programs(entry: Any) -> bool:
        return id(entry) in classes or (type(entry).__name__ == "EnvSpec" and id(vars(entry).get("cls")) in classes)

    for name, module in modules.items() if classes else ():
        for key, table in list(vars(module).items()):
            if type(table) is dict and key.isupper() and not is_own(module) and any(map(is_programs, table.values())):
                yield (name, f"{key}."), {label: entry for label, entry in table.items() if is_programs(entry)}


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise ValueError("it is too large")
        return super().write(data)


class _Pickler(pickling.CodePickler):
    takes_objects = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, (gymnasium.Env, gymnasium.vector.VectorEnv)):
            raise TypeError("loading it would build an env")
        is_data = kind.__module__.partition(".")[0] in _DATA_PACKAGES or issubclass(kind, (type, dict, enum.Enum))
        if not (self.takes_objects or (kind is not object and (is_data or is_own(sys.modules.get(kind.__module__))))):
            raise TypeError("it is a library's object")
        return super().reducer_override(value)


def _pickled(value: Any, takes_objects: bool) -> bytes | None:
    file = _BoundedFile()
    pickler = _Pickler(file, 4)
    pickler.takes_objects = takes_objects
    try:
        pickler.dump(value)
    except Exception:  # A class's own __reduce__ may raise anything.
        return None
    return file.getvalue()


_CHANGING_METHODS = ("update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "clear")


class Source(NamedTuple):
    """What a module's source says about the names that it sets."""

    assigned: list[tuple[str, ...]]
    """`a.b` for each `a.b = …`, `a.b[key] = …` and `a.b.update(…)`, and `a` for the last two forms of that."""
    imported: dict[str, list[tuple[str, str]]]
    """For each name that a `from` statement binds: the module, and the name there."""
    literals: dict[str, Any]
    """Each name that the top level assigns just once, a literal."""
    filled_on_demand: set[str]
    """Those that begin empty, and that a function sets if they still are. Each process does that for itself."""


@functools.lru_cache(maxsize=None)
def _source_of(module: ModuleType) -> Source:
    """Each is read once, since people edit code while it runs."""
    try:
        with tokenize.open(getattr(module, "__file__", None) or "") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return Source([], {}, {}, set())
    nodes = list(ast.walk(tree))
    imported: dict[str, list[tuple[str, str]]] = {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            imported.setdefault(alias.asname or alias.name, []).append((node.module or "", alias.name))  # type: ignore[attr-defined]
    literals = dict(_literals(tree))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    on_demand = {name for function in functions for name in _tested_and_set(function) if not literals.get(name, True)}
    return Source(list(dict.fromkeys(_assigned(nodes))), imported, literals, on_demand)


def _assigned(nodes: list[ast.AST]) -> Iterator[tuple[str, ...]]:
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _CHANGING_METHODS:
            node = node.func.value  # type: ignore[attr-defined]
        elif isinstance(node, ast.Name) or not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        parts: list[str] = []
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            parts, node = [node.attr, *parts] if isinstance(node, ast.Attribute) else [], node.value
        if isinstance(node, ast.Name):
            yield (node.id, *parts)


def _tested_and_set(function: ast.FunctionDef) -> set[str]:
    nodes = list(ast.walk(function))
    tests = (node.test for node in nodes if isinstance(node, ast.If) and not isinstance(node.body[0], ast.Raise))
    tested = {name.id for test in tests for name in ast.walk(test) if isinstance(name, ast.Name)}
    rebound = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return tested & (rebound | {path[0] for path in _assigned(nodes)}) if tested else tested


def _literals(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    code = (node for node in tree.body if not isinstance(node, (ast.FunctionDef, ast.ClassDef)))
    names = [name for node in code for name in ast.walk(node) if isinstance(name, ast.Name)]
    stored = [name.id for name in names if isinstance(name.ctx, ast.Store)]
    for node in tree.body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        value: Any = getattr(node, "value", None)
        is_several = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        for one, literal in zip(getattr(target, "elts", ()), value.elts) if is_several else [(target, value)]:
            if isinstance(one, ast.Name) and stored.count(one.id) == 1:
                with contextlib.suppress(ValueError, TypeError):
                    yield one.id, ast.literal_eval(literal)
