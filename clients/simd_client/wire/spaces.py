"""Gymnasium spaces as records. Old gym's spaces go in too, and come out as Gymnasium's."""

from __future__ import annotations

import importlib
from collections import OrderedDict
from typing import Any, Callable, NamedTuple

import numpy as np


class Filled(NamedTuple):
    """An array whose elements are all the same, which travels as one element."""

    array: Any


def _spaces() -> Any:
    try:
        return importlib.import_module("gymnasium.spaces")
    except ImportError:
        return importlib.import_module("gym.spaces")


def _bound(array: Any) -> Any:
    # The bounds of a camera's space are as large as its frames.
    return Filled(array) if array.size > 64 and (array == array.flat[0]).all() else np.asarray(array)


def _dtype(space: Any) -> str | None:
    return None if space.dtype is None else np.dtype(space.dtype).str


_SPLIT: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "Box": lambda s: (_bound(s.low), _bound(s.high)),
    "Discrete": lambda s: (int(s.n), int(getattr(s, "start", 0)), _dtype(s)),
    "MultiDiscrete": lambda s: (s.nvec, getattr(s, "start", np.zeros_like(s.nvec))),
    "MultiBinary": lambda s: (s.n,),
    "Text": lambda s: (s.min_length, s.max_length, "".join(s.character_list)),
    "Dict": lambda s: (list(s.spaces), list(s.spaces.values())),
    "Tuple": lambda s: (list(s.spaces),),
    "OneOf": lambda s: (list(s.spaces),),
    "Sequence": lambda s: (s.feature_space, getattr(s, "stack", False)),
    "Graph": lambda s: (s.node_space, s.edge_space),
    "Space": lambda s: (s.shape, _dtype(s)),
    "GraphInstance": tuple,
}


def split_space(value: object) -> tuple[str, tuple[Any, ...]] | None:
    """The record of a space. It goes by class name, so that encoding imports neither library."""
    for base in type(value).__mro__:
        if base.__name__ in _SPLIT and base.__module__.startswith(("gymnasium.spaces", "gym.spaces")):
            return base.__name__, _SPLIT[base.__name__](value)
    return None


def _box(low: Any, high: Any) -> Any:
    if low.shape != high.shape:
        raise ValueError("a Box's bounds differ in shape")
    return _spaces().Box(low, high, low.shape, low.dtype)


def _discrete(n: int, start: int, dtype: str) -> Any:
    # Older releases lack these keywords, so they are passed only when they matter.
    keywords: dict[str, Any] = {"start": start} if start else {}
    if np.dtype(dtype) != np.int64:
        keywords["dtype"] = np.dtype(dtype).type
    return _spaces().Discrete(n, **keywords)


def _multi_discrete(nvec: Any, start: Any) -> Any:
    return _spaces().MultiDiscrete(nvec, dtype=nvec.dtype, **({"start": start} if start.any() else {}))


def _dict(keys: list[Any], spaces: list[Any]) -> Any:
    # A plain dict would be sorted, which permutes a flattened observation.
    space = _spaces().Dict(OrderedDict(zip(keys, spaces)))
    if hasattr(space, "sort_keys") and all(isinstance(key, str) for key in keys):
        space.sort_keys = keys == sorted(keys)
    return space


SPACE_BUILDERS: dict[str, Callable[..., Any]] = {
    "Box": _box,
    "Discrete": _discrete,
    "MultiDiscrete": _multi_discrete,
    "MultiBinary": lambda n: _spaces().MultiBinary(n),
    "Text": lambda shortest, longest, chars: _spaces().Text(longest, min_length=shortest, charset=chars),
    "Dict": _dict,
    "Tuple": lambda spaces: _spaces().Tuple(spaces),
    "OneOf": lambda spaces: _spaces().OneOf(spaces),
    "Sequence": lambda space, stack: _spaces().Sequence(space, **({"stack": True} if stack else {})),
    "Graph": lambda nodes, edges: _spaces().Graph(nodes, edges),
    "Space": lambda shape, dtype: _spaces().Space(shape, dtype),
    "GraphInstance": lambda nodes, edges, links: _spaces().GraphInstance(nodes, edges, links),
}
