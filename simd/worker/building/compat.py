"""Gymnasium if it is installed, else old gym, and helpers that work alike with every release of either."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import gymnasium as gym

    Env = gym.Env[Any, Any]
    Wrapper = gym.Wrapper[Any, Any, Any, Any]
else:
    gym = importlib.import_module("gymnasium" if importlib.util.find_spec("gymnasium") else "gym")
    Env, Wrapper = gym.Env, gym.Wrapper

__all__ = ["Env", "Wrapper", "box", "dict_space", "gym", "has_info", "parameters_of"]


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Native code may have no signature.
        return {}


def has_info(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def box(shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is as wide as the dtype allows."""
    dtype, least, most = np.dtype(dtype), -np.inf, np.inf
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = least if low is None else low, most if high is None else high
    return gym.spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def dict_space(parts: dict[Any, Any]) -> Any:
    return gym.spaces.Dict(list(parts.items()))  # Given a dict, it would sort the keys.
