"""Envs in the style of old gym, dm_env, DreamerV3 and PettingZoo, in Gymnasium's form."""

from __future__ import annotations

import string
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.worker.building.compat import Env, box, dict_space, gym, has_info, legacy_seed, parameters_of
from simd.worker.faults import Unbuildable
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode


class ForeignEnv(Env):
    """Attributes that it lacks are read from, and written to, the env inside."""

    def __init__(self, inner: Any, render_mode: str | None, **own: Any) -> None:
        vars(self).update(foreign_env=inner, render_mode=render_mode, spec=None, **own)

    def render(self) -> Any:
        return self.foreign_env.render() if self.render_mode else None

    def close(self) -> None:
        if _has(self.foreign_env, "close"):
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


def _has(env: object, *names: str) -> bool:
    try:
        return all(hasattr(env, name) for name in names)
    except ValueError:  # What DreamerV3's wrappers raise for a missing name.
        return False


def is_modern(env: object) -> bool:
    if isinstance(env, ForeignEnv):
        return True
    if not (gym.__name__ == "gymnasium" and isinstance(env, gym.Env)):
        return False
    # Old envs are often ported by changing the import alone.
    accepted = parameters_of(env.reset)
    return "seed" in accepted or any(one.kind is one.VAR_KEYWORD for one in accepted.values())


class LegacyEnv(ForeignEnv):
    """An env in the style of gym 0.21 or 0.26, or anything else with spaces, `reset` and `step`."""

    def __init__(self, old: Any, render_mode: str | None = None) -> None:
        core = getattr(old, "unwrapped", old)
        metadata = dict(getattr(old, "metadata", None) or {})
        metadata.setdefault("render_modes", metadata.get("render.modes", []))
        if "video.frames_per_second" in metadata:
            metadata.setdefault("render_fps", metadata["video.frames_per_second"])
        spaces = {name: decode(*encode(getattr(old, name))) for name in ("observation_space", "action_space")}
        render_mode = getattr(old, "render_mode", None) or render_mode
        # Saved states reach the env by these two names, which must therefore come first.
        vars(self).update(legacy_env=old, legacy_core=core)
        super().__init__(old, render_mode, metadata=metadata, **spaces)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        accepted = parameters_of(self.legacy_core.reset)
        if "seed" in accepted:
            result = self.legacy_env.reset(seed=seed, **({"options": options} if "options" in accepted else {}))
            return result if has_info(result) else (result, {})
        if seed is not None:
            self._seed_old_env(seed)
        # gym 0.26's wrappers cannot reset an env of the older style, which is why none is put around one.
        result = self.legacy_env.reset(**(options or {}))
        observes_pairs = isinstance(self.observation_space, gym.spaces.Tuple) and len(self.observation_space) == 2
        return result if has_info(result) and not observes_pairs else (result, {})

    def _seed_old_env(self, seed: int) -> None:
        if callable(getattr(self.legacy_env, "seed", None)):
            self.legacy_env.seed(seed)
        elif hasattr(self.legacy_env, "action_spec"):  # robosuite has no way to seed, and draws from these two.
            np.random.seed(seed % 2**32)
            if isinstance(generator := getattr(self.legacy_core, "rng", None), np.random.Generator):
                generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state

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
        by_argument = "mode" in parameters_of(self.legacy_core.render)
        return self.legacy_env.render(mode=self.render_mode) if by_argument else self.legacy_env.render()

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.legacy_core.np_random

    def _holder(self, name: str) -> Any:
        layer = self.legacy_env
        while layer is not self.legacy_core and name not in vars(layer):
            layer = layer.env
        return layer


_LONGEST_TEXT = 2**16


class FromDmEnv(ForeignEnv):
    @staticmethod
    def fits(env: object) -> bool:
        # Many wrappers of these derive from nothing.
        is_like_one = not _has(env, "observation_space") and _has(
            env, "observation_spec", "action_spec", "reset", "step"
        )
        return is_like_one and callable(env.action_spec)  # type: ignore[attr-defined]  # robosuite's is a pair.

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        names = [name for name in ("observation", "action", "reward", "discount") if hasattr(inner, f"{name}_spec")]
        specs = {name: getattr(inner, f"{name}_spec")() for name in names}
        observed, acted = _dm_space(specs["observation"]), _dm_space(specs["action"])
        metadata = {
            "render_modes": ["rgb_array"] if hasattr(inner, "physics") or hasattr(inner, "render") else [],
            "dm_env_specs": _describe_dm_spec(specs),
            "dm_env_spaces": {"observation": observed, "action": acted},
        }
        if hasattr(inner, "control_timestep"):
            metadata["render_fps"] = round(1 / inner.control_timestep())
        super().__init__(inner, render_mode, observation_space=observed, action_space=acted, metadata=metadata)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # dm_env has no way to seed. These are where dm_control's composer and its suite keep their generators.
        inner = self.foreign_env
        for generator in (getattr(inner, "random_state", None), getattr(getattr(inner, "task", None), "random", None)):
            if seed is not None and isinstance(generator, np.random.RandomState):
                generator.seed(legacy_seed(seed))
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


def _dm_space(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return dict_space({key: _dm_space(part) for key, part in spec.items()})
    if isinstance(spec, (list, tuple)):
        return gym.spaces.Tuple([_dm_space(part) for part in spec])
    if hasattr(spec, "num_values"):
        return gym.spaces.Discrete(spec.num_values)
    if hasattr(spec, "string_type"):
        return gym.spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    if np.dtype(spec.dtype).kind not in "biuf":
        raise Unbuildable(f"Gymnasium has no space for the dm_env spec {spec}")
    return box(spec.shape, spec.dtype, getattr(spec, "minimum", None), getattr(spec, "maximum", None))


def _describe_dm_spec(spec: Any) -> Any:
    """The specs as data, since a space would lose their names and kinds. Each is its class's name and arguments."""
    if isinstance(spec, Mapping):
        kind = OrderedDict if isinstance(spec, OrderedDict) else dict
        return kind((key, _describe_dm_spec(part)) for key, part in spec.items())
    if isinstance(spec, (list, tuple)):
        return (list if isinstance(spec, list) else tuple)(map(_describe_dm_spec, spec))
    if hasattr(spec, "string_type"):
        return "StringArray", {"shape": spec.shape, "name": spec.name}
    arguments = {"dtype": np.dtype(spec.dtype).str, "name": spec.name}
    if hasattr(spec, "num_values"):
        return "DiscreteArray", {**arguments, "num_values": spec.num_values}
    if hasattr(spec, "minimum"):
        return "BoundedArray", {**arguments, "shape": spec.shape, "minimum": spec.minimum, "maximum": spec.maximum}
    return "Array", {**arguments, "shape": spec.shape}


_NOT_OBSERVED = ("reward", "is_first", "is_last", "is_terminal")
_LOGS = ("log/", "log_")


class FromDreamer(ForeignEnv):
    """An env whose one action is named "action" takes it bare. Entries that are only for logs go to the info."""

    @staticmethod
    def fits(env: object) -> bool:
        return not _has(env, "observation_space") and _has(env, "obs_space", "act_space", "step")

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        observed = {key: _dreamer_space(space) for key, space in inner.obs_space.items() if key not in _NOT_OBSERVED}
        logs = {key: space for key, space in observed.items() if key.startswith(_LOGS)}
        acted = {key: space for key, space in inner.act_space.items() if key != "reset"}
        actions = {key: _dreamer_space(space, is_action=True) for key, space in acted.items()}
        super().__init__(
            inner,
            render_mode,
            observation_space=dict_space({key: space for key, space in observed.items() if key not in logs}),
            action_space=actions["action"] if list(actions) == ["action"] else dict_space(actions),
            metadata={"render_modes": ["rgb_array"] if _has(inner, "render") else [], "dreamer_logs": logs},
            foreign_idle={key: np.zeros(space.shape, space.dtype) for key, space in acted.items()},
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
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


def _dreamer_space(space: Any, is_action: bool = False) -> Any:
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


class FromPettingZoo(ForeignEnv):
    """The episode lasts while any agent does. What each agent gets is in the info, for simd_client.pettingzoo."""

    @staticmethod
    def fits(env: Any) -> bool:
        return _has(env, "observation_space") and callable(env.observation_space)

    def __init__(self, inner: Any, render_mode: str | None) -> None:
        if hasattr(inner, "agent_iter"):
            raise Unbuildable("the factory returned a turn-based PettingZoo env; return its parallel_env() instead")
        if not hasattr(inner, "possible_agents"):
            raise Unbuildable("a PettingZoo env needs `possible_agents`, so that its spaces are known from the start")
        everyone = list(inner.possible_agents)
        agents = {"possible_agents": everyone, "agents": list(getattr(inner, "agents", ()))}
        super().__init__(
            inner,
            getattr(inner, "render_mode", None) or render_mode,
            observation_space=dict_space({agent: inner.observation_space(agent) for agent in everyone}),
            action_space=dict_space({agent: inner.action_space(agent) for agent in everyone}),
            metadata={**getattr(inner, "metadata", {}), **agents},
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, infos = self.foreign_env.reset(seed=seed, options=options)
        return observations, {"agents": list(self.foreign_env.agents), "infos": infos}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminations, truncations, infos = self.foreign_env.step(action)
        agents = list(self.foreign_env.agents)
        truncated = not agents and any(truncations.values())
        info = {"rewards": rewards, "terminations": terminations, "truncations": truncations, "infos": infos}
        return observations, sum(rewards.values()), not (agents or truncated), truncated, {**info, "agents": agents}
