"""What the Gymnasium forms of envs with other APIs share."""

from __future__ import annotations

from typing import Any

import numpy as np

from simd.worker.building.compat import Env, gym


class ForeignEnv(Env):
    """Attributes that it lacks are read from, and written to, the env inside."""

    def __init__(self, inner: Any, render_mode: str | None, **own: Any) -> None:
        vars(self).update(foreign_env=inner, render_mode=render_mode, spec=None, **own)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.begin(seed, options)

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def render(self) -> Any:
        return self.foreign_env.render() if self.render_mode else None

    def close(self) -> None:
        if has(self.foreign_env, "close"):
            self.foreign_env.close()

    def _holder(self, name: str) -> Any:
        """Whose attribute that is. These APIs have no generator of Gymnasium's kind, so it keeps one itself."""
        return self if "np_random" in name else self.foreign_env

    def __getattr__(self, name: str) -> Any:
        holder = self if name.startswith(("__", "foreign_", "legacy_")) else self._holder(name)
        if holder is self:
            raise AttributeError(name)
        try:
            return getattr(holder, name)
        except ValueError as error:  # What DreamerV3's wrappers raise for a missing name.
            raise AttributeError(name) from error

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or self._holder(name) is self:
            super().__setattr__(name, value)
        else:
            setattr(self._holder(name), name, value)


def has(env: object, *names: str) -> bool:
    try:
        return all(hasattr(env, name) for name in names)
    except ValueError:  # What DreamerV3's wrappers raise for a missing name.
        return False


def box(shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is as wide as the dtype allows."""
    dtype, least, most = np.dtype(dtype), -np.inf, np.inf
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = least if low is None else low, most if high is None else high
    return gym.spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def dict_space(parts: dict[Any, Any]) -> Any:
    return gym.spaces.Dict(list(parts.items()))  # Given a dict, it would sort the keys.
