"""A DreamerV3-style env in Gymnasium's form."""

from __future__ import annotations

from typing import Any

import numpy as np

from simd.worker.building.compat import gym
from simd.worker.building.foreign import ForeignEnv, box, dict_space, has

_NOT_OBSERVED = ("reward", "is_first", "is_last", "is_terminal")
_LOGS = ("log/", "log_")


class FromDreamer(ForeignEnv):
    """An env whose one action is named "action" takes it bare. Entries that are only for logs go to the info."""

    @staticmethod
    def fits(env: object) -> bool:
        return not has(env, "observation_space") and has(env, "obs_space", "act_space", "step")

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        observed = {key: space for key, space in inner.obs_space.items() if key not in _NOT_OBSERVED}
        acted = {key: space for key, space in inner.act_space.items() if key != "reset"}
        actions = {key: _space(space, is_action=True) for key, space in acted.items()}
        super().__init__(
            inner,
            render_mode,
            observation_space=dict_space({k: _space(s) for k, s in observed.items() if not k.startswith(_LOGS)}),
            action_space=actions["action"] if list(actions) == ["action"] else dict_space(actions),
            metadata={
                "render_modes": ["rgb_array"] if has(inner, "render") else [],
                "dreamer_logs": {key: _space(space) for key, space in observed.items() if key.startswith(_LOGS)},
            },
            foreign_idle={key: np.zeros(space.shape, space.dtype) for key, space in acted.items()},
        )

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        return self._split(self.foreign_env.step({**self.foreign_idle, "reset": True}))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = {"action": action} if list(self.foreign_idle) == ["action"] else action
        # Gymnasium's Discrete holds only int64, and DreamerV3's CheckSpaces wants the dtype that the env declared.
        cast = {
            key: np.asarray(actions[key], idle.dtype)[()]
            for key, idle in self.foreign_idle.items()
            if idle.dtype.kind in "iu" and not idle.shape
        }
        result = self.foreign_env.step({**actions, **cast, "reset": False})
        last = bool(result["is_last"])
        terminated = last and bool(result.get("is_terminal", True))
        observation, info = self._split(result)
        return observation, result["reward"], terminated, last and not terminated, info

    def _split(self, result: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        observation = {key: result[key] for key in self.observation_space.spaces}  # type: ignore[attr-defined]
        return observation, {k: v for k, v in result.items() if k not in observation and k not in _NOT_OBSERVED}


def _space(space: Any, is_action: bool = False) -> Any:
    """For whole numbers, these spaces leave out `high`, unless it is the largest that the dtype has."""
    dtype, shape, low, high = np.dtype(space.dtype), tuple(space.shape), space.low, space.high
    if dtype.kind in "SUO":
        return gym.spaces.Space(shape)
    if dtype.kind == "b":
        return box(shape, dtype)
    if dtype.kind == "f":
        return box(shape, dtype, low, high)
    if high is None or np.any(np.asarray(high) >= np.iinfo(dtype).max):
        return box(shape, dtype, low)
    if is_action and not shape:
        return gym.spaces.Discrete(int(high) - int(low), start=int(low))
    return box(shape, dtype, low, np.asarray(high) - 1)
