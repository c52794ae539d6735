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
_NO_SETTINGS = (ModuleType, enum.Enum)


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
        **{place: (value, False) for module in (script, *own.values()) for place, value in _maybe_set_by(module)},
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
    for name, *path in (*source.assigned, *source.set_by_name):
        for home, parts, value in _resolve(module, name, path):
            is_namespace = isinstance(value, (type, ModuleType))
            if (name, *path) in source.set_by_name:
                is_setting = not is_namespace
            else:
                is_setting = bool(path) or isinstance(value, (dict, list, set))
            # The registry goes with each callable, less the ids that lead to simd.
            if is_setting and value is not gymnasium.registry:
                yield (home, ".".join(parts)), value


def _maybe_set_by(module: ModuleType) -> Iterator[tuple[tuple[str, str], Any]]:
    """All the public data of each module or class in which it sets an attribute by a computed name."""
    for name, *path in _source_of(module).set_by_name:
        for home, parts, owner in _resolve(module, name, path):
            if isinstance(owner, ModuleType):
                home, parts = owner.__name__, []
            for key, value in list(vars(owner).items()) if isinstance(owner, (type, ModuleType)) else ():
                if not key.startswith("_") and _is_setting(value):
                    yield (home, ".".join([*parts, key])), value


def _resolve(module: ModuleType, name: str, path: list[str]) -> Iterator[tuple[str, list[str], Any]]:
    """Each value in another module that a dotted name may stand for, after that module and the path from it."""
    starts = [(module.__name__, name), *_source_of(module).imported.get(name, ())]
    for home, first in starts:
        value: Any = sys.modules.get(home)
        value, parts = (getattr(value, "__dict__", {}).get(first), [first]) if first else (value, [])
        if value is None:
            continue
        if isinstance(value, type):
            home, parts = value.__module__, value.__qualname__.split(".")
        with contextlib.suppress(AttributeError):  # That line has not run.
            for part in path:
                home, parts = (value.__name__, [part]) if isinstance(value, ModuleType) else (home, [*parts, part])
                value = getattr(value, part)
            if home != module.__name__ or isinstance(value, ModuleType):
                yield home, parts, value


def _data_in(module: ModuleType) -> Iterator[tuple[str, tuple[Any, bool]]]:
    """Its globals and its classes' attributes, each with whether it differs from a literal in the source."""
    source = _source_of(module)
    for name, value in list(vars(module).items()):
        if name.startswith("__") or (value is True and name in source.done_flags):
            continue
        if name in source.literals:
            first = source.literals[name]
            if not _is_same(value, first):  # What began empty may hold this process's own objects.
                is_cache = not first and (isinstance(first, (dict, list, set)) or name in source.set_if_unset)
                yield name, (value, not is_cache)
        elif isinstance(value, type) and value.__module__ == module.__name__:
            for key, held in list(vars(value).items()):
                if not key[0] == key[-1] == "_" and _is_setting(held):
                    yield f"{name}.{key}", (held, False)
        elif _is_setting(value):
            yield name, (value, False)


def _is_setting(value: object) -> bool:
    """Data, or the script's code. The worker's own import gives all other code."""
    if isinstance(value, (type, FunctionType)):
        return value.__module__ == "__main__"
    is_method = hasattr(type(value), "__get__") and not isinstance(value, functools.partial)
    return not (is_method or isinstance(value, _NO_SETTINGS) or value is gymnasium.registry)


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
    set_by_name: list[tuple[str, ...]]
    """`a.b` for each `setattr(a.b, name, …)` whose name is computed."""
    imported: dict[str, list[tuple[str, str]]]
    """For each name that an import binds, in any scope: the module, and the name there, if it is a `from`."""
    literals: dict[str, Any]
    """Each name that the top level assigns just once, a literal."""
    set_if_unset: set[str]
    """Those that a function tests, and then sets to what it makes without its arguments. Any process can do so."""
    done_flags: set[str]
    """Those of them that it sets to True, beside a call. Such a flag tells what this process has done."""


@functools.lru_cache(maxsize=None)
def _source_of(module: ModuleType) -> Source:
    """Each is read once, since people edit code while it runs."""
    try:
        with tokenize.open(getattr(module, "__file__", None) or "") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return Source([], [], {}, {}, set(), set())
    nodes = list(ast.walk(tree))
    imported: dict[str, list[tuple[str, str]]] = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported.setdefault(alias.asname or alias.name, []).append((node.module or "", alias.name))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                imported.setdefault(alias.asname or name, []).append((name, ""))
    targets = dict.fromkeys(_assigned(nodes))
    assigned, by_name = [one for one in targets if one[-1]], [one[:-1] for one in targets if not one[-1]]
    lazy = [one for node in nodes if isinstance(node, ast.FunctionDef) for one in _set_if_unset(node)]
    flags = {name for name, is_flag in lazy if is_flag}
    return Source(assigned, by_name, imported, dict(_literals(tree)), {name for name, _ in lazy}, flags)


def _set_if_unset(function: ast.FunctionDef) -> Iterator[tuple[str, bool]]:
    nodes = list(ast.walk(function))
    tested = {name for node in nodes if isinstance(node, ast.If) for name in _names_in(node.test)}
    tested &= {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "cls"}
    does_more = any(isinstance(node, ast.Call) for node in nodes)
    for node in nodes:
        if isinstance(node, ast.Assign) and not arguments & _names_in(node.value):
            is_flag = does_more and getattr(node.value, "value", None) is True
            yield from ((name, is_flag) for name in tested & _names_in(node.targets[0]))


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _assigned(nodes: list[ast.AST]) -> Iterator[tuple[str, ...]]:
    """A computed name is given as an empty one."""
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _CHANGING_METHODS:
            node = node.func.value  # type: ignore[attr-defined]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and len(node.args) == 3:
            owner, name, _ = node.args
            node = ast.Attribute(owner, str(name.value) if isinstance(name, ast.Constant) else "")
        elif isinstance(node, ast.Name) or not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        parts: list[str] = []
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            parts, node = [node.attr, *parts] if isinstance(node, ast.Attribute) else [], node.value
        if isinstance(node, ast.Name):
            yield (node.id, *parts)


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
