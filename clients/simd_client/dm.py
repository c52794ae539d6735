"""A remote env as a `dm_env.Environment`."""

from __future__ import annotations

from typing import Any

import dm_env
import numpy as np
from dm_env import specs
from gymnasium import spaces

from simd_client import env as remote

_KINDS = {kind.__name__: kind for kind in (specs.Array, specs.BoundedArray, specs.DiscreteArray, specs.StringArray)}


def make(env: Any, *, seed: int | None = None, **keywords: Any) -> DmEnv:
    """As `simd_client.make`. `seed` is for the first reset; for an env's own, write `kwargs={"seed": ...}`."""
    return DmEnv(remote.make(env, **keywords), seed)


class DmEnv(dm_env.Environment):  # type: ignore[misc]
    """A dm_env gives its own specs and discounts. For other envs they follow from the spaces and from `terminated`."""

    def __init__(self, env: Any, seed: int | None = None) -> None:
        self.gymnasium_env, self._seed, self._over = env, seed, True
        told = env.metadata.get("dm_env_specs")
        self._is_native = told is not None
        self._specs = {"reward": super().reward_spec(), "discount": super().discount_spec(), **_specs_from(told or {})}
        for name, space in (("observation", env.observation_space), ("action", env.action_space)):
            if not told or env.metadata["dm_env_spaces"][name] != space:  # Else no wrapper has changed it.
                self._specs[name] = _spec_of(space)

    def reset(self) -> dm_env.TimeStep:
        observation, _ = self.gymnasium_env.reset(seed=self._seed)
        self._seed, self._over = None, False
        return dm_env.restart(observation)

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._over:
            return self.reset()
        observation, reward, terminated, truncated, info = self.gymnasium_env.step(action)
        self._over = bool(terminated or truncated)
        discount = info.get("discount") if self._is_native else None
        return dm_env.TimeStep(
            dm_env.StepType.LAST if self._over else dm_env.StepType.MID,
            reward if self._is_native else np.float64(reward),
            float(not terminated) if discount is None else discount,
            observation,
        )

    def observation_spec(self) -> Any:
        return self._specs["observation"]

    def action_spec(self) -> Any:
        return self._specs["action"]

    def reward_spec(self) -> Any:
        return self._specs["reward"]

    def discount_spec(self) -> Any:
        return self._specs["discount"]

    def close(self) -> None:
        self.gymnasium_env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "gymnasium_env":
            raise AttributeError(name)
        return getattr(self.gymnasium_env, name)


def _specs_from(told: Any) -> Any:
    """The reverse of `_describe` in simd/worker/building/from_dm_env.py."""
    if isinstance(told, dict):
        return type(told)((key, _specs_from(value)) for key, value in told.items())
    if told and isinstance(told[0], str):
        return _KINDS[told[0]](**told[1])
    return type(told)(map(_specs_from, told))


def _spec_of(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _spec_of(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_spec_of, space))
    if isinstance(space, spaces.Box):
        return specs.BoundedArray(space.shape, space.dtype, space.low, space.high)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        count, start = space.n if isinstance(space, spaces.Discrete) else space.nvec, getattr(space, "start", 0)
        return specs.BoundedArray(space.shape, space.dtype, start, start + count - 1)
    if isinstance(space, spaces.MultiBinary):
        return specs.BoundedArray(space.shape, space.dtype, 0, 1)
    if isinstance(space, spaces.Text):
        return specs.StringArray(())
    raise TypeError(f"dm_env has no spec for the space {space}")
