"""A `dm_env.Environment` in Gymnasium's form."""

from __future__ import annotations

import string
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.worker.building.compat import gym
from simd.worker.building.foreign import ForeignEnv, box, dict_space, has
from simd.worker.faults import Unbuildable

_LONGEST_TEXT = 2**16


class FromDmEnv(ForeignEnv):
    @staticmethod
    def fits(env: object) -> bool:
        # Many wrappers of these derive from nothing.
        is_like_one = not has(env, "observation_space") and has(env, "observation_spec", "action_spec", "reset", "step")
        return is_like_one and callable(env.action_spec)  # type: ignore[attr-defined]  # robosuite's is a pair.

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        names = [name for name in ("observation", "action", "reward", "discount") if hasattr(inner, f"{name}_spec")]
        specs = {name: getattr(inner, f"{name}_spec")() for name in names}
        observed, acted = _space(specs["observation"]), _space(specs["action"])
        metadata = {
            "render_modes": ["rgb_array"] if hasattr(inner, "physics") or hasattr(inner, "render") else [],
            "dm_env_specs": _describe(specs),
            "dm_env_spaces": {"observation": observed, "action": acted},
        }
        if hasattr(inner, "control_timestep"):
            metadata["render_fps"] = round(1 / inner.control_timestep())
        super().__init__(inner, render_mode, observation_space=observed, action_space=acted, metadata=metadata)

    def begin(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        # dm_env has no way to seed. These are where dm_control's composer and its suite keep their generators.
        inner = self.foreign_env
        for generator in (getattr(inner, "random_state", None), getattr(getattr(inner, "task", None), "random", None)):
            if seed is not None and isinstance(generator, np.random.RandomState):
                generator.seed(seed if seed < 2**32 else np.random.SeedSequence(seed).generate_state(4))
        return inner.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = self.foreign_env.step(action)
        terminated = step.last() and _is_zero(step.discount)
        reward = 0.0 if step.reward is None else step.reward
        return step.observation, reward, terminated, step.last() and not terminated, {"discount": step.discount}

    def render(self) -> Any:
        if self.render_mode and not hasattr(self.foreign_env, "render"):
            physics = self.foreign_env.physics
            return physics.render(camera_id=0 if physics.model.ncam else -1)
        return super().render()


def _is_zero(discount: Any) -> bool:
    if isinstance(discount, (Mapping, list, tuple)):
        return all(map(_is_zero, discount.values() if isinstance(discount, Mapping) else discount))
    return discount is not None and not np.any(discount)


def _space(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return dict_space({key: _space(part) for key, part in spec.items()})
    if isinstance(spec, (list, tuple)):
        return gym.spaces.Tuple([_space(part) for part in spec])
    if hasattr(spec, "num_values"):
        return gym.spaces.Discrete(spec.num_values)
    if hasattr(spec, "string_type"):
        return gym.spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    if np.dtype(spec.dtype).kind not in "biuf":
        raise Unbuildable(f"Gymnasium has no space for the dm_env spec {spec}")
    return box(spec.shape, spec.dtype, getattr(spec, "minimum", None), getattr(spec, "maximum", None))


def _describe(spec: Any) -> Any:
    """The specs as data, since a space would lose their names and kinds. Each is its class's name and arguments."""
    if isinstance(spec, Mapping):
        kind = OrderedDict if isinstance(spec, OrderedDict) else dict
        return kind((key, _describe(part)) for key, part in spec.items())
    if isinstance(spec, (list, tuple)):
        return (list if isinstance(spec, list) else tuple)(map(_describe, spec))
    if hasattr(spec, "string_type"):
        return "StringArray", {"shape": spec.shape, "name": spec.name}
    arguments = {"dtype": np.dtype(spec.dtype).str, "name": spec.name}
    if hasattr(spec, "num_values"):
        return "DiscreteArray", {**arguments, "num_values": spec.num_values}
    if hasattr(spec, "minimum"):
        return "BoundedArray", {**arguments, "shape": spec.shape, "minimum": spec.minimum, "maximum": spec.maximum}
    return "Array", {**arguments, "shape": spec.shape}
