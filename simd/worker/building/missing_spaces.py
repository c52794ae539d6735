"""Spaces for an env that declares none, such as LIBERO's or a bare robosuite env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.worker.building.compat import box, dict_space, gym, has_info
from simd.worker.carrying import generators
from simd.worker.faults import Unbuildable
from simd.worker.layers import nested_envs
from simd_client.wire.decoding import from_base64


def supply(env: Any, declared: Mapping[str, Any]) -> None:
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
