"""Gymnasium if it is installed, else old gym, and spaces in either: also for an env that declares none, as LIBERO's."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from simd.worker.carrying import generators
from simd.worker.faults import Unbuildable
from simd.worker.layers import nested_envs
from simd_client.wire.decoding import from_base64

if TYPE_CHECKING:
    import gymnasium as gym

    Env = gym.Env[Any, Any]
    Wrapper = gym.Wrapper[Any, Any, Any, Any]
else:
    gym = importlib.import_module("gymnasium" if importlib.util.find_spec("gymnasium") else "gym")
    Env, Wrapper = gym.Env, gym.Wrapper

__all__ = ["Env", "Wrapper", "gym"]


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Native code may have no signature.
        return {}


def has_info(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def legacy_seed(seed: int) -> Any:
    """NumPy's RandomState takes only 32 bits as one number."""
    return seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4)


def box(shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is as wide as the dtype allows."""
    dtype, least, most = np.dtype(dtype), -np.inf, np.inf
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = least if low is None else low, most if high is None else high
    return gym.spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def dict_space(parts: dict[Any, Any]) -> Any:
    return gym.spaces.Dict(list(parts.items()))  # Given a dict, it would sort the keys.


def supply_spaces(env: Any, declared: Mapping[str, Any]) -> None:
    """`declared` has what the env's table says of them, which wins."""
    for name, find in (("observation_space", _observation_space), ("action_space", _action_space)):
        if declared.get(name):
            setattr(env, name, _from_table(declared[name]))
        elif getattr(env, name, None) is None:
            setattr(env, name, find(env))


def _from_table(table: Mapping[str, Any]) -> Any:
    if table["encoded"]:
        return from_base64(table["encoded"])
    if table["spaces"]:
        return dict_space({key: _from_table(part) for key, part in table["spaces"].items()})
    if table["n"]:
        return gym.spaces.Discrete(table["n"])
    return box(tuple(table["shape"]), table["dtype"], table["low"], table["high"])


def _action_space(env: Any) -> Any:
    for layer in nested_envs(env):
        spec = getattr(layer, "action_spec", None)
        if isinstance(spec, (tuple, list)):
            low, high = map(np.asarray, spec)
            return box(low.shape, np.result_type(low, high, np.float32), low, high)
    raise Unbuildable(
        f"the factory returned a {type(env).__name__}, which has neither an action_space nor an action_spec. "
        'Give one in its table, such as "action_space": {"shape": [7], "low": -1, "high": 1}.'
    )


def _observation_space(env: Any) -> Any:
    if callable(getattr(env, "observation_spec", None)):  # robosuite's is an observation.
        return space_of(env.observation_spec())
    # The episodes that follow are those that the env would have had without this one.
    held = [value for layer in nested_envs(env) for value in getattr(layer, "__dict__", {}).values()]
    with generators.preserved(held):
        result = env.reset()
    return space_of(result[0] if has_info(result) else result)


def space_of(value: Any, where: str = "the observation") -> Any:
    if isinstance(value, Mapping):
        return dict_space({key: space_of(part, f"{where}[{key!r}]") for key, part in value.items()})
    if isinstance(value, tuple):
        return gym.spaces.Tuple([space_of(part, f"{where}[{index}]") for index, part in enumerate(value)])
    if isinstance(value, str):
        return gym.spaces.Space()  # Any text, such as a task's prompt. A batch of them is a tuple.
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise Unbuildable(
            f"the env has no observation_space, and none fits {where}, which is a {type(value).__name__}. "
            'Give "observation_space" in its table.'
        )
    return box(array.shape, array.dtype)
