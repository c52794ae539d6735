"""What a module's source says about the names that it sets. Each is read once, since people edit code while it runs."""

from __future__ import annotations

import ast
import contextlib
import functools
import tokenize
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

_CHANGING_METHODS = ("update", "append", "extend", "insert", "add", "setdefault", "pop", "remove", "clear")


class Source(NamedTuple):
    assigned: list[tuple[str, ...]]
    """`a.b` for each `a.b = …`, `a.b[key] = …` and `a.b.update(…)`, and `a` for the last two forms of that."""
    imported: dict[str, list[tuple[str, str]]]
    """For each name that a `from` statement binds: the module, and the name there."""
    literals: dict[str, Any]
    """Each name that the top level assigns just once, a literal."""
    filled_on_demand: set[str]
    """Those that begin empty, and that a function sets if they still are. Each process does that for itself."""


@functools.lru_cache(maxsize=None)
def source_of(module: ModuleType) -> Source:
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
