"""An evaluation's settings as JSON that is the same in every run of a script, so that a resume can be checked."""

from __future__ import annotations

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import json
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simd_client.evaluation.tasks import Task
from simd_client.making import options

_DEEPEST = 8
_SCALARS = (str, int, float, os.PathLike, enum.Enum)
# Where and how an env runs changes no result.
_NO_EFFECT = (options.ALL - {"kwargs"}) | {"stop_timeout", "max_restarts"}


def describe_job(tasks: Mapping[str, Task], episodes: int, keywords: dict[str, Any], **rest: Any) -> dict[str, Any]:
    described = {
        name: {
            "env": _describe(_effective(task.env) if isinstance(task.env, Mapping) else task.env),
            "options": task.options and _digest([_describe(task.options_for(index)) for index in range(episodes)]),
            "max_steps": _describe(task.max_steps),
            "success": _describe(task.success),
        }
        for name, task in tasks.items()
    }
    return {"episodes": episodes, **rest, "keywords": _describe(_effective(keywords)), "tasks": described}


def _effective(keys: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in keys.items() if name not in _NO_EFFECT}
    if "environment" in kept:  # It may hold secrets, and folders get shared.
        kept["environment"] = _digest(_describe(kept["environment"]))
    return kept


def _digest(described: Any) -> str:
    return _hash(json.dumps(described, sort_keys=True).encode())


def _hash(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def _describe(value: Any, depth: int = 0) -> Any:
    """Data by its content, a function by its name and what is bound to it, and any other object by its type."""
    inner = functools.partial(_describe, depth=depth + 1)
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, (np.generic, os.PathLike)):
        value = value.item() if isinstance(value, np.generic) else str(value)
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else repr(value)
    if isinstance(value, bytes):
        return _hash(value)
    if depth > _DEEPEST:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return list(map(inner, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(inner, value), key=str)
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return inner(array.tolist()) if array.dtype.hasobject else f"{array.shape} {_hash(array.tobytes())}"
    if isinstance(value, functools.partial):
        return {"function": inner(value.func), "arguments": inner(value.args), "keywords": inner(value.keywords)}
    if isinstance(value, types.MethodType):
        return {"function": inner(value.__func__), "of": inner(value.__self__)}
    if isinstance(value, types.FunctionType):
        return _describe_function(value, inner)
    if dataclasses.is_dataclass(value):
        return {field.name: inner(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    return type(value).__qualname__


def _describe_function(function: types.FunctionType, inner: Any) -> Any:
    code, parameters = function.__code__, inspect.signature(function).parameters.values()
    bound = {one.name: one.default for one in parameters if one.default is not one.empty}
    captured = inspect.getclosurevars(function)
    # A list or a set that it captures is more likely a log than a setting.
    bound.update((name, value) for name, value in captured.nonlocals.items() if not isinstance(value, (list, set)))
    steps = list(dis.get_instructions(code))
    if code.co_name == "<lambda>":  # Its name says nothing.
        constants = [constant for constant in code.co_consts if not isinstance(constant, (types.CodeType, type(None)))]
        bound["lambda"] = [*code.co_names, *constants, *(step.argval for step in steps if step.opname == "COMPARE_OP")]
    if code.co_name == "<lambda>" or function.__module__ == "__main__":
        written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
        read = _scalars_named({**captured.globals, **captured.nonlocals}, set(code.co_names) - written)
        bound.update((name, value) for name, value in read if name not in written)
    return {"function": code.co_name, **inner(bound)} if bound else code.co_name


def _scalars_named(variables: Mapping[str, Any], attributes: set[str]) -> Iterator[tuple[str, Any]]:
    """A script's settings, as in `lambda: Env(SIZE, args.level)`."""
    for name, value in variables.items():
        if isinstance(value, _SCALARS):
            yield name, value
        elif not isinstance(value, types.ModuleType):
            fields = getattr(value, "__dict__", {}).items()
            yield from (
                (f"{name}.{key}", one) for key, one in fields if key in attributes and isinstance(one, _SCALARS)
            )


def differences(stored: Any, asked: Any, path: str = "") -> Iterator[str]:
    if not (isinstance(stored, dict) and isinstance(asked, dict)):
        if stored != asked:
            yield f"{path} = {stored!r}, not {asked!r}"
        return
    for key in {**stored, **asked}:
        own = f"{path}.{key}" if path else key
        if key in stored and key in asked:
            yield from differences(stored[key], asked[key], own)
        else:
            yield f"{own} = {stored[key]!r}, which is now missing" if key in stored else f"no {own}, not {asked[key]!r}"
