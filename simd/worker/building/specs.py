"""Gymnasium specs that come from the trainer's registry. Each is loaded when it is first used."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable

from simd.worker.building.compat import gym

_NAMING = ("id", "namespace", "name", "version", "__class__", "__dict__")

used: list[str] = []
"""The ids that have been loaded."""


def register(env_id: str, load_fields: Callable[[], dict[str, Any]]) -> None:
    """Loading may import a simulator, and most ids are never asked for."""
    warnings.filterwarnings("ignore", ".*Overriding environment")  # As the import of its package does.
    spec = gym.registry[env_id] = _late_spec_type()(env_id)
    vars(spec)["load_fields"] = load_fields


@functools.lru_cache(maxsize=None)
def _late_spec_type() -> Any:
    class LateSpec(gym.envs.registration.EnvSpec):
        def __getattribute__(self, name: str) -> Any:
            if name not in _NAMING and "load_fields" in vars(self):
                vars(self).update(vars(self)["load_fields"]())
                del vars(self)["load_fields"]
                self.__class__ = gym.envs.registration.EnvSpec  # type: ignore[assignment]
                gym.registry[self.id] = self  # The trainer's stands, even if an import has registered it anew.
                used.append(self.id)
            return object.__getattribute__(self, name)

    return LateSpec
