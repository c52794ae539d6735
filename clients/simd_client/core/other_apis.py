"""What the dm_env, DreamerV3 and PettingZoo forms of a remote env share."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces


class OtherApi:
    """Attributes that it lacks are the remote env's."""

    def __init__(self, env: Any, seed: int | None = None) -> None:
        vars(self).update(gymnasium_env=env, _seed=seed, _over=True)

    def _begin(self) -> tuple[Any, dict[str, Any]]:
        """These APIs take no seed, so the one that was given serves the first reset."""
        result: tuple[Any, dict[str, Any]] = self.gymnasium_env.reset(seed=self._seed)
        self._seed: int | None = None
        self._over = False
        return result

    def _advance(self, action: Any) -> tuple[Any, Any, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.gymnasium_env.step(action)
        self._over = bool(terminated or truncated)
        return observation, reward, bool(terminated), info

    def close(self) -> None:
        self.gymnasium_env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "gymnasium_env":
            raise AttributeError(name)
        return getattr(self.gymnasium_env, name)


def bounds_of(space: Any, api: str) -> tuple[tuple[int, ...], Any, Any, Any]:
    """Its shape, its dtype, and its smallest and largest values."""
    if isinstance(space, spaces.Box):
        return space.shape, space.dtype, space.low, space.high
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        count, start = space.n if isinstance(space, spaces.Discrete) else space.nvec, getattr(space, "start", 0)
        return space.shape or (), space.dtype, start, start + count - 1
    if isinstance(space, spaces.MultiBinary):
        return space.shape, space.dtype, 0, 1
    raise TypeError(f"{api} has no equivalent of the space {space}")
