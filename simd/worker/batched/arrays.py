"""Torch's and JAX's arrays to NumPy's and back. Neither library is imported unless the simulator has done so."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import numpy as np


def map_leaves(change: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`others` have the same structure."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, item, *[other[key] for other in others]) for key, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple([map_leaves(change, *items) for items in zip(tree, *others)])
    return change(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (Mapping, tuple)):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)
    else:
        yield tree


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def may_be_foreign() -> bool:
    return "torch" in sys.modules or "jax" in sys.modules


def to_numpy(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return _each_to_numpy(value) if value.dtype == object else value
    if kind is tuple or kind is list:
        return kind(map(to_numpy, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(to_numpy, value))
    if isinstance(value, Mapping):
        return {key: to_numpy(item) for key, item in value.items()}
    if _is_a(value, "torch", "Tensor"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if _is_a(value, "jax", "Array"):
        return np.asarray(value, np.float32 if str(value.dtype) == "bfloat16" else None)
    return value


_each_to_numpy = np.frompyfunc(to_numpy, 1, 1)


def converter_like(observations: Any) -> Callable[[Any], Any] | None:
    """What turns NumPy's arrays into the kind that `observations` hold, on their device. None if those are NumPy's."""
    for leaf in leaves(observations):
        if _is_a(leaf, "torch", "Tensor"):
            return _for_arrays(functools.partial(sys.modules["torch"].as_tensor, device=leaf.device))
        if _is_a(leaf, "jax", "Array"):
            return _for_arrays(sys.modules["jax"].numpy.asarray)
    return None


def _for_arrays(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return functools.partial(map_leaves, lambda leaf: convert(leaf) if isinstance(leaf, np.ndarray) else leaf)
