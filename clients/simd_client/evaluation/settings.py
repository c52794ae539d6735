"""An evaluation's settings as JSON that is the same in every run of a script. No code is read."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import os
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from simd_client.evaluation.tasks import Rules, Task
from simd_client.making import options
from simd_client.wire.trees import to_numpy

_DEEPEST = 8
# Where and how an env runs changes no result.
_NO_EFFECT = (options.ALL - {"kwargs"}) | {"stop_timeout", "max_restarts"}
_FUNCTION = "function name"


def describe_run(
    tasks: Mapping[str, Task], rules: Rules, keywords: dict[str, Any], seed: int, policy_id: str | None, episodes: int
) -> dict[str, Any]:
    described = {
        name: {
            "env": _without_texts(_describe(_effective(task.env))),
            "options": task.options and _digest([_describe(task.options_for(index)) for index in range(episodes)]),
            "max_steps": _describe(task.max_steps),
            "success": _rule(task.success),
            "run_to_limit": task.run_to_limit,
        }
        for name, task in tasks.items()
    }
    return {
        "episodes": episodes,
        "seed": seed,
        "policy_id": policy_id,
        "stop_on_success": bool(rules.stop_on_success),
        "metrics": {name: _rule(how) for name, how in (rules.metrics or {}).items()},
        "keywords": _hashed(_describe(_effective(keywords))),
        "tasks": described,
    }


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    tasks = {
        name: {
            **task,
            "env": _without_texts(task["env"]),
            "success": _hashed(task["success"]) or "any",
            "run_to_limit": False,
        }
        for name, task in stored["tasks"].items()
    }
    return {**stored, "policy_id": None, "metrics": {}, "keywords": _hashed(stored["keywords"]), "tasks": tasks}


def is_function(described: Any) -> bool:
    """Format 1 described functions by their bytecode, so there they cannot be compared."""
    return _FUNCTION in (described if isinstance(described, dict) else json.dumps(described))


def _rule(given: Any) -> Any:
    return given if isinstance(given, str) else _hashed(_describe(given))


def _effective(keys: Any) -> Any:
    if not isinstance(keys, Mapping):
        return keys
    kept = {name: value for name, value in keys.items() if name not in _NO_EFFECT}
    return {**kept, "environment": _digest(_describe(kept["environment"]))} if "environment" in kept else kept


def _without_texts(env: Any) -> Any:
    """Any text may be a secret, and folders get shared. Only the env's name stays readable."""
    if not isinstance(env, dict):
        return env
    return {key: one if key in ("id", "factory") and isinstance(one, str) else _hashed(one) for key, one in env.items()}


def _hashed(described: Any) -> Any:
    if isinstance(described, dict):
        return {key: _hashed(value) for key, value in described.items()}
    if isinstance(described, list):
        return list(map(_hashed, described))
    return _digest(described) if isinstance(described, str) else described


def _digest(described: Any) -> str:
    return _hash(json.dumps(described, sort_keys=True).encode())


def _hash(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"


def _describe(value: Any, depth: int = 0) -> Any:
    """Data by its content, a function by its name and the plain values bound to it, and anything else by its type."""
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
        array = np.asarray(to_numpy(value))
        return inner(array.tolist()) if array.dtype.hasobject else f"{array.shape} {_hash(array.tobytes())}"
    if isinstance(value, functools.partial):
        return {"function": inner(value.func), "arguments": inner(value.args), "keywords": inner(value.keywords)}
    if isinstance(value, types.MethodType):
        return {"function": inner(value.__func__), "of": inner(value.__self__)}
    if isinstance(value, types.FunctionType):
        assigned = (cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        bound = [*(value.__defaults__ or ()), *assigned]
        # A list or a dict may be a log. What such a value changes, the replay of an episode shows.
        return {_FUNCTION: value.__name__, "values": inner([one for one in bound if np.isscalar(one)])}
    if dataclasses.is_dataclass(value):
        return {field.name: inner(getattr(value, field.name, None)) for field in dataclasses.fields(value)}
    return type(value).__qualname__
