"""A remote env in DreamerV3's style: `obs_space`, `act_space`, and a `step` that takes and gives dicts."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
from gymnasium import spaces

from simd_client import env as remote
from simd_client.core.other_apis import OtherApi, bounds_of

_FLAGS = ("is_first", "is_last", "is_terminal")


def make(env: Any, *, seed: int | None = None, space_type: Callable[..., Any] | None = None, **keywords: Any) -> Any:
    """As `simd_client.make`. `seed` is for the first reset. DreamerV3 itself wants `space_type=elements.Space`."""
    return DreamerEnv(remote.make(env, **keywords), seed, space_type or Space)


class Space(NamedTuple):
    """For whole numbers, `high` is one more than the largest."""

    dtype: Any
    shape: tuple[int, ...] = ()
    low: Any = None
    high: Any = None

    @property
    def discrete(self) -> bool:
        return np.dtype(self.dtype).kind in "biu"


class DreamerEnv(OtherApi):
    def __init__(self, env: Any, seed: int | None = None, space_type: Callable[..., Any] = Space) -> None:
        super().__init__(env, seed)
        observed = env.observation_space
        self._key = "image" if len(observed.shape or ()) == 3 else "vector"
        self._logs = env.metadata.get("dreamer_logs", {})  # A Dreamer env's own, which it gives in its info.
        parts = {**_flatten(observed, self._key), **self._logs}
        self._observed = {key: _space(part) for key, part in parts.items()}
        own = {"reward": Space(np.float32), **dict.fromkeys(_FLAGS, Space(bool))}
        acted = {key: _space(part) for key, part in _flatten(env.action_space, "action").items()}
        self.obs_space = {key: space_type(*space) for key, space in {**self._observed, **own}.items()}
        self.act_space = {key: space_type(*space) for key, space in {**acted, "reset": Space(bool)}.items()}

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        first, reward, terminated = bool(action["reset"]) or self._over, 0.0, False
        if first:
            observation, info = self._begin()
        else:
            chosen = _unflatten(self.gymnasium_env.action_space, action, "action")
            observation, reward, terminated, info = self._advance(chosen)
        values = {**_flatten(observation, self._key), **{key: info[key] for key in self._logs}}
        arrays = {key: np.asarray(values[key], space.dtype) for key, space in self._observed.items()}
        return {**arrays, "reward": np.float32(reward), **dict(zip(_FLAGS, (first, self._over, terminated)))}


def _flatten(nest: Any, name: str, prefix: str = "") -> dict[str, Any]:
    """The keys of nested dicts are joined with slashes. What is no dict goes by `name`."""
    if not isinstance(nest, (dict, spaces.Dict)):
        return {name: nest}
    parts = (_flatten(part, f"{prefix}{key}", f"{prefix}{key}/") for key, part in nest.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def _unflatten(space: Any, flat: dict[str, Any], name: str, prefix: str = "") -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unflatten(part, flat, f"{prefix}{key}", f"{prefix}{key}/") for key, part in space.items()}
    return int(flat[name]) if isinstance(space, spaces.Discrete) else flat[name]


def _space(space: Any) -> Space:
    shape, dtype, low, high = bounds_of(space, "DreamerV3")
    if dtype.kind == "f":
        return Space(dtype, shape, low, high)
    if isinstance(space, spaces.Discrete):
        return Space(np.dtype(np.int32), shape, int(low), int(high) + 1)
    if dtype.kind == "b" or np.any(high == np.iinfo(dtype).max):  # One more would not fit.
        return Space(dtype, shape)
    return Space(np.dtype(np.int32) if isinstance(space, spaces.MultiDiscrete) else dtype, shape, low, high + 1)
