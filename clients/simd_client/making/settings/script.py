"""The main script, whose top level a worker may run, as multiprocessing's "spawn" has its processes do."""

from __future__ import annotations

import abc
import ast
import functools
import sys
import threading
import tokenize
from types import ModuleType
from typing import Any, Generic

from simd_client.daemons.import_path import is_installed

_made_an_env_unguarded = False


def main_module() -> ModuleType:
    return sys.modules["__main__"]


def syntax_of(module: ModuleType) -> ast.Module:
    """Empty if it has no source."""
    read = _read_script if module is main_module() else _read
    return read(getattr(module, "__file__", None))[1]


def _read(path: str | None) -> tuple[str, ast.Module]:
    try:
        with tokenize.open(path or "") as file:
            source = file.read()
        return source, ast.parse(source)
    except (OSError, SyntaxError, ValueError):
        return "", ast.Module([], [])


_read_script = functools.lru_cache(maxsize=None)(_read)  # Once, since people edit a script while it runs.


def note_env() -> None:
    """A script that makes any env outside its main guard would make it again in each worker."""
    global _made_an_env_unguarded
    line, frame = 0, sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if (frame.f_code.co_filename, frame.f_code.co_name) == (getattr(main_module(), "__file__", None), "<module>"):
            line = frame.f_lineno
        frame = frame.f_back
    guarded = (part for node in syntax_of(main_module()).body if _is_guard(node) for part in node.body)  # type: ignore[attr-defined]
    _made_an_env_unguarded |= not any(part.lineno <= line <= part.end_lineno for part in guarded)


def for_workers() -> dict[str, Any] | None:
    """None if it cannot be run without starting the program anew. It has no source if running it would set nothing."""
    main = main_module()
    name = getattr(main.__spec__, "name", "")
    if _made_an_env_unguarded or name.rpartition(".")[2] == "__main__":  # multiprocessing leaves those alone too.
        return None
    source, syntax = _read_script(main.__file__)
    sets_nothing = all(_is_guard(node) or _only_defines(node) for node in syntax.body)
    return {
        "source": "" if sets_nothing else source,
        "file": main.__file__,
        "package": main.__package__,
        "argv": list(sys.argv),
    }


def _is_guard(node: ast.stmt) -> bool:
    if not isinstance(node, ast.If):
        return False
    tests = node.test.values if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And) else [node.test]
    for test in tests:
        if isinstance(test, ast.Compare) and [type(op) for op in test.ops] == [ast.Eq]:
            sides = {
                getattr(side, "id", None) or getattr(side, "value", None) for side in (test.left, *test.comparators)
            }
            if sides == {"__name__", "__main__"}:
                return True
    return False


def _only_defines(node: ast.stmt) -> bool:
    """Such a top level is not run, which spares each worker the trainer's own imports, such as PyTorch."""
    if isinstance(node, ast.Import):
        return all(_is_library(alias.name) for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return not node.level and _is_library(node.module or "")
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return not node.decorator_list
    if isinstance(node, ast.ClassDef):  # A decorator, a metaclass or a base may register it.
        kind = getattr(main_module(), node.name, None)
        hooks = (base for base in getattr(kind, "__mro__", ())[1:] if "__init_subclass__" in vars(base))
        is_plain = type(kind) in (type, abc.ABCMeta) and set(hooks) <= {object, Generic}
        return is_plain and all("'dataclass'" in ast.dump(decorator) for decorator in node.decorator_list)
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Expr)):
        acts = (ast.Attribute, ast.Subscript)
        return not any(
            isinstance(part, ast.Call) or (isinstance(part, acts) and isinstance(part.ctx, ast.Store))
            for part in ast.walk(node)
        )
    return False


def _is_library(name: str) -> bool:
    module = sys.modules.get(name)
    return name.startswith(("simd.", "simd_client")) or name == "simd" or (module is not None and not is_own(module))


def is_own(module: object) -> bool:
    """Whether it is of the program's own code, and not installed."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not is_installed(file)
