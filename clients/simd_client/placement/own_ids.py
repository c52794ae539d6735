"""Gymnasium ids that this program registered. A worker has not, so their specs go along with them, as data."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, registry

KEYWORD = "simd_spec"
"""The worker's Gymnasium adapter takes it out of the env's arguments."""

taken_over: dict[str, EnvSpec] = {}
"""The original specs of the ids that now lead to simd."""

_SCALARS = (type(None), bool, int, float, str, bytes, np.ndarray)


def original(env_id: str) -> EnvSpec | None:
    spec = taken_over.get(env_id) or registry.get(env_id)
    return None if spec is None or str(spec.entry_point).startswith("simd_client.") else spec


def is_stock(spec: EnvSpec) -> bool:
    """Whether Gymnasium registers it itself, in every worker too. Others may reuse its classes under new ids."""
    return str(spec.entry_point).startswith("gymnasium.") and f'"{spec.id}"' in _stock_source()


@functools.lru_cache(maxsize=None)
def _stock_source() -> str:
    return inspect.getsource(gymnasium.envs)


def keywords_for(spec: EnvSpec) -> dict[str, Any] | None:
    """What a worker in this interpreter needs to build it, or None if that cannot be said in data."""
    if is_stock(spec):
        return {}
    entry_point = _import_name(spec.entry_point)
    if not entry_point or spec.additional_wrappers or not _is_data(spec.kwargs):
        return None
    fields = ("id", "kwargs", "max_episode_steps", "reward_threshold", "nondeterministic", "disable_env_checker")
    told = {name: getattr(spec, name) for name in (*fields, "order_enforce")}
    folder = _folder_with(entry_point.partition(":")[0].partition(".")[0])
    return {KEYWORD: {**told, "entry_point": entry_point, "folder": folder}} if folder else None


def _import_name(entry_point: Any) -> str | None:
    if isinstance(entry_point, str):
        return entry_point
    module, name = getattr(entry_point, "__module__", ""), getattr(entry_point, "__qualname__", "")
    return f"{module}:{name}" if entry_point and getattr(sys.modules.get(module), name, None) is entry_point else None


def _folder_with(package: str) -> str | None:
    """The entry of sys.path that it comes from. A script cannot be imported without running it."""
    try:
        found = None if package in ("__main__", "__mp_main__") else importlib.util.find_spec(package)
    except ValueError:  # A module that was made in memory.
        return None
    place = found and next(iter(found.submodule_search_locations or ()), found.origin)
    return str(Path(place).absolute().parent) if place else None


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_data, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    return type(value) in _SCALARS or isinstance(value, np.generic)
