"""A remote env in DreamerV3's style: `obs_space`, `act_space`, and a `step` that takes and gives dicts."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
from gymnasium import spaces

from simd_client import env as remote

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


class DreamerEnv:
    def __init__(self, env: Any, seed: int | None = None, space_type: Callable[..., Any] = Space) -> None:
        self.gymnasium_env, self._seed, self._over = env, seed, True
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
            observation, info = self.gymnasium_env.reset(seed=self._seed)
            self._seed, self._over = None, False
        else:
            chosen = _unflatten(self.gymnasium_env.action_space, action, "action")
            observation, reward, terminated, truncated, info = self.gymnasium_env.step(chosen)
            self._over = bool(terminated or truncated)
        values = {**_flatten(observation, self._key), **{key: info[key] for key in self._logs}}
        arrays = {key: np.asarray(values[key], space.dtype) for key, space in self._observed.items()}
        return {**arrays, "reward": np.float32(reward), **dict(zip(_FLAGS, (first, self._over, bool(terminated))))}

    def close(self) -> None:
        self.gymnasium_env.close()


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
    if isinstance(space, spaces.Box):
        if space.dtype.kind == "f":
            return Space(space.dtype, space.shape, space.low, space.high)
        if space.dtype.kind == "b" or (space.high == np.iinfo(space.dtype).max).any():  # One more would not fit.
            return Space(space.dtype, space.shape)
        return Space(space.dtype, space.shape, space.low, space.high + 1)
    if isinstance(space, spaces.Discrete):
        return Space(np.dtype(np.int32), (), int(space.start), int(space.start + space.n))
    if isinstance(space, spaces.MultiDiscrete):
        start = getattr(space, "start", 0)
        return Space(np.dtype(np.int32), space.shape, start, start + space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return Space(space.dtype, space.shape, 0, 2)
    raise TypeError(f"a DreamerV3-style env cannot have the space {space}")
