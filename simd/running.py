"""Runs a script for `simd run`, as Python would. It imports no library before the script does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import inspect
import json
import os
import pkgutil
import runpy
import sys
import warnings
from types import ModuleType
from typing import Any

from simd.worker.building.import_hooks import after_import

# The module that defines a class: its name, and the module that has simd's subclass of it.
_SUBPROCESS = {
    "gymnasium.vector.async_vector_env": ("AsyncVectorEnv", "simd_client.drop_in"),
    "stable_baselines3.common.vec_env.subproc_vec_env": ("SubprocVecEnv", "simd_client.sb3"),
}
_SYNC = {
    "gymnasium.vector.sync_vector_env": ("SyncVectorEnv", "simd_client.drop_in"),
    "stable_baselines3.common.vec_env.dummy_vec_env": ("DummyVecEnv", "simd_client.sb3"),
}


def main() -> None:
    settings, program = json.loads(sys.argv[1]), sys.argv[2:]
    for module, (name, home) in {**_SUBPROCESS, **(_SYNC if settings["sync"] else {})}.items():
        after_import(module, functools.partial(_replace, name, home, settings["keywords"]))
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # The public ones leave __main__ empty after.
    if program[0] == "-m":
        sys.argv[:], sys.path[:0] = ["-m", *program[2:]], [os.getcwd()]
        run_module(program[1])
        return
    sys.argv[:], path = program, os.path.abspath(program[0])
    if pkgutil.get_importer(path):  # A folder or a zip file.
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader, namespace = importlib.machinery.SourceFileLoader("__main__", path), vars(sys.modules["__main__"])
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)


def _replace(name: str, home: str, keywords: dict[str, Any], module: ModuleType) -> None:
    """Has the class make simd's subclass of it, so that no name need be rebound, and isinstance() still holds."""
    original, is_sync = getattr(module, name), module.__name__ in _SYNC
    names = list(inspect.signature(original.__init__).parameters)

    def new(cls: type, env_fns: Any = (), *args: Any, **kwargs: Any) -> Any:
        if cls is not original or (is_sync and isinstance(env_fns, (list, tuple)) and any(map(_holds_env, env_fns))):
            return object.__new__(cls)
        if {**dict(zip(names[2:], args)), **kwargs}.get("worker"):
            warnings.warn("an AsyncVectorEnv with a custom worker is not served by simd", stacklevel=2)
            return object.__new__(cls)
        served = getattr(importlib.import_module(home), name)
        begin = functools.partialmethod(served.__init__, **keywords)
        return object.__new__(type(name, (served,), {"__init__": begin, "__module__": home}) if env_fns else cls)

    original.__new__ = staticmethod(new)


def _holds_env(factory: Any) -> bool:
    """As in `lambda: env`. The script may go on using that very object, so it must stay in this process."""
    code = getattr(factory, "__code__", None)
    if code is None:
        return False
    held = [*(factory.__defaults__ or ()), *map(factory.__globals__.get, code.co_names)]
    for cell in factory.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            held.append(cell.cell_contents)
    return any(isinstance(value, sys.modules["gymnasium"].Env) for value in held)
