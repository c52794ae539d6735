"""A remote env as a `dm_env.Environment`."""

from __future__ import annotations

from typing import Any

import dm_env
import numpy as np
from dm_env import specs
from gymnasium import spaces

from simd_client import env as remote
from simd_client.core.other_apis import OtherApi, bounds_of

_KINDS = {kind.__name__: kind for kind in (specs.Array, specs.BoundedArray, specs.DiscreteArray, specs.StringArray)}


def make(env: Any, *, seed: int | None = None, **keywords: Any) -> DmEnv:
    """As `simd_client.make`. `seed` is for the first reset; for an env's own, write `kwargs={"seed": ...}`."""
    return DmEnv(remote.make(env, **keywords), seed)


class DmEnv(OtherApi, dm_env.Environment):  # type: ignore[misc]
    """A dm_env gives its own specs and discounts. For other envs they follow from the spaces and from `terminated`."""

    def __init__(self, env: Any, seed: int | None = None) -> None:
        super().__init__(env, seed)
        told = env.metadata.get("dm_env_specs")
        self._is_native = told is not None
        self._specs = {"reward": super().reward_spec(), "discount": super().discount_spec(), **_specs_from(told or {})}
        for name, space in (("observation", env.observation_space), ("action", env.action_space)):
            if not told or env.metadata["dm_env_spaces"][name] != space:  # Else no wrapper has changed it.
                self._specs[name] = _spec_of(space)

    def reset(self) -> dm_env.TimeStep:
        return dm_env.restart(self._begin()[0])

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._over:
            return self.reset()
        observation, reward, terminated, info = self._advance(action)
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


def _specs_from(told: Any) -> Any:
    """The reverse of `_describe_dm_spec` in simd/worker/building/other_apis.py."""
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
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype)
    if isinstance(space, spaces.Text):
        return specs.StringArray(())
    return specs.BoundedArray(*bounds_of(space, "dm_env"))
