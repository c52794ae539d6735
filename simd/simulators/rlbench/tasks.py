"""Task classes by name: RLBench's own, or `module:Class`."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
import sys
from typing import Any

from rlbench.backend.task import Task
from rlbench.utils import InvalidTaskName, name_to_task_class

from simd.simulators.rlbench.settings import parse_task


def find_task(name: Any, may_import: bool = True) -> Any:
    module, colon, class_name = parse_task(name).partition(":")
    if not colon:
        return _built_in(name)
    if not (may_import or module in sys.modules):
        raise ValueError(f"a reset option imports nothing, so first give {name!r} as the env's `task`")
    try:
        found = getattr(importlib.import_module(module), class_name, None)
    except ImportError as error:
        raise ValueError(f"cannot import the task {name!r}: {error}. Is its folder in the entry's `path`?") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ValueError(f"{module} has no subclass of RLBench's Task named {class_name}")
    return found


def _built_in(name: str) -> Any:
    try:
        return name_to_task_class(name)
    except InvalidTaskName as error:
        known = [module.name for module in pkgutil.iter_modules(importlib.import_module("rlbench.tasks").__path__)]
        near = difflib.get_close_matches(name.lower(), known, n=3)
        offer = f"Did you mean {' or '.join(near)}?" if near and name not in known else str(error)
        raise ValueError(f"RLBench has no task {name!r}. {offer}") from None
