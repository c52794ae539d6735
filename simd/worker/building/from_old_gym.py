"""An old gym's env in Gymnasium's form."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from simd.worker.building.compat import gym
from simd.worker.building.foreign import ForeignEnv
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode


def is_modern(env: object) -> bool:
    if isinstance(env, ForeignEnv):
        return True
    if not (gym.__name__ == "gymnasium" and isinstance(env, gym.Env)):
        return False
    # Old envs are often ported by changing the import alone.
    accepted = _parameters(env.reset)
    return "seed" in accepted or any(one.kind is one.VAR_KEYWORD for one in accepted.values())


def _parameters(function: Any) -> Any:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def has_info(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


class LegacyEnv(ForeignEnv):
    """An env in the style of gym 0.21 or 0.26, or anything else with spaces, `reset` and `step`."""

    def __init__(self, old: Any, render_mode: str | None = None) -> None:
        core = getattr(old, "unwrapped", old)
        metadata = dict(getattr(old, "metadata", None) or {})
        metadata.setdefault("render_modes", metadata.get("render.modes", []))
        if "video.frames_per_second" in metadata:
            metadata.setdefault("render_fps", metadata["video.frames_per_second"])
        vars(self).update(
            legacy_env=old,
            legacy_core=core,
            observation_space=decode(*encode(old.observation_space)),
            action_space=decode(*encode(old.action_space)),
            metadata=metadata,
            render_mode=getattr(old, "render_mode", None) or render_mode,
            spec=None,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        accepted = _parameters(self.legacy_core.reset)
        if "seed" in accepted:
            result = self.legacy_env.reset(seed=seed, **({"options": options} if "options" in accepted else {}))
            return result if has_info(result) else (result, {})
        if seed is not None:
            self._seed_old_env(seed)
        # gym 0.26's wrappers cannot reset an env of the older style, which is why none is put around one.
        result = self.legacy_env.reset(**(options or {}))
        return result if has_info(result) and not self._observes_pairs() else (result, {})

    def _seed_old_env(self, seed: int) -> None:
        if callable(getattr(self.legacy_env, "seed", None)):
            self.legacy_env.seed(seed)
        elif hasattr(self.legacy_env, "action_spec"):  # robosuite has no way to seed, and draws from these two.
            np.random.seed(seed % 2**32)
            if isinstance(generator := getattr(self.legacy_core, "rng", None), np.random.Generator):
                generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state

    def _observes_pairs(self) -> bool:
        return isinstance(self.observation_space, gym.spaces.Tuple) and len(self.observation_space) == 2

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self.legacy_env.step(action)
        if len(result) == 5:
            return result  # type: ignore[no-any-return]
        observation, reward, done, info = result
        info = {} if info is None else info
        truncated = bool(done and info.get("TimeLimit.truncated", False))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None or not hasattr(self.legacy_core, "render"):
            return None
        by_argument = "mode" in _parameters(self.legacy_core.render)
        return self.legacy_env.render(mode=self.render_mode) if by_argument else self.legacy_env.render()

    @property
    def foreign_env(self) -> Any:
        return self.legacy_env

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.legacy_core.np_random

    def _holder(self, name: str) -> Any:
        layer = self.legacy_env
        while layer is not self.legacy_core and name not in vars(layer):
            layer = layer.env
        return layer
