"""Resetting some envs of a batch."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from simd.worker.batched.arrays import map_leaves

KEY = "reset_mask"
_MOST_FUNCTIONS = 200


def are_read_by(layers: Iterable[Any]) -> bool:
    """Whether a `reset` of theirs names the option, or something that it calls does.

    Trying would not do: a simulator that lacks masks, such as Gymnasium's CartPole, silently resets every env.
    """
    waiting = [(layer, function) for layer in layers for function in _methods(layer, "reset")]
    seen: set[CodeType] = set()
    while waiting and len(seen) < _MOST_FUNCTIONS:
        owner, function = waiting.pop(0)
        for code in _with_nested(function.__code__):
            if code in seen:
                continue
            seen.add(code)
            named = [function.__globals__.get(name) for name in code.co_names]
            if any(type(value) is str and value == KEY for value in (*code.co_consts, *named)):
                return True
            waiting += [(owner, inspect.unwrap(value)) for value in named if inspect.isfunction(value)]
            for name in code.co_names:
                waiting += [(owner, method) for method in _methods(owner, name)]
                held = getattr(owner, "__dict__", {}).get(name)
                waiting += [(held, method) for method in _methods(held, "reset")]
        waiting = [pair for pair in waiting if inspect.isfunction(pair[1])]
    return False


def _methods(owner: Any, name: str) -> list[Any]:
    found = [vars(base).get(name) for base in type(owner).__mro__]
    return list(filter(inspect.isfunction, [inspect.unwrap(one) for one in found if inspect.isfunction(one)]))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def fill_in(mask: Any, result: tuple[Any, Any], latest: Any) -> tuple[Any, Any]:
    """A row for every env, from a reset that returned only those under the mask, as envpool's does."""

    def over(some: Any, others: Any) -> Any:
        whole = np.array(others)
        whole[mask] = some
        return whole

    def spread(infos: Mapping[str, Any]) -> dict[str, Any]:
        whole: dict[str, Any] = {}
        for key, value in infos.items():
            if isinstance(value, Mapping):
                value = spread(value)
            elif isinstance(value, np.ndarray) and value.shape[:1] == (mask.sum(),):
                value = over(value, np.zeros((len(mask), *value.shape[1:]), value.dtype))
            whole[key] = value
            if not key.startswith("_"):
                whole.setdefault(f"_{key}", mask.copy())
        return whole

    return map_leaves(over, result[0], latest), spread(result[1])
