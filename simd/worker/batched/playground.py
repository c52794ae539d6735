"""A MuJoCo Playground env, which is a pair of pure functions, as a vector env. Its own training wrappers run it."""

from __future__ import annotations

import importlib
import secrets
from typing import Any

import numpy as np

from simd.worker.building.compat import box, space_of


class PlaygroundEnvs:
    def __init__(self, name: str, num_envs: int, full_reset: bool = False, **config_overrides: Any) -> None:
        jax, playground = map(importlib.import_module, ("jax", "mujoco_playground"))
        config = playground.registry.get_default_config(name)
        config.update_from_flattened_dict(config_overrides)
        self.task, self.num_envs, self._jax = playground.registry.load(name, config), num_envs, jax
        shapes = jax.eval_shape(self.task.reset, jax.random.PRNGKey(0)).obs
        self.single_observation_space = space_of(jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), shapes))
        self.single_action_space = box((self.task.action_size,), np.float32, -1, 1)
        wrapped = playground.wrapper.wrap_for_brax_training(
            self.task, config.episode_length, config.action_repeat, full_reset=full_reset
        )
        wrapped.env = before_reset = _KeepsLastState(wrapped.env)

        # Between calls the state is a flat list, since walking its tree of 200 arrays would slow each step.
        def reset(seeds: Any) -> tuple[Any, Any]:
            state = wrapped.reset(jax.vmap(jax.random.PRNGKey)(seeds))
            arrays, self._structure = jax.tree.flatten(state)
            return arrays, state.obs

        def step(arrays: Any, actions: Any) -> tuple[Any, Any]:
            state, last = wrapped.step(jax.tree.unflatten(self._structure, arrays), actions), before_reset.state
            done, truncated = last.done > 0, last.info["truncation"] > 0
            result = state.obs, state.reward, done & ~truncated, truncated, state.metrics, last.obs
            return jax.tree.leaves(state), result

        self._reset, self._step = jax.jit(reset), jax.jit(step, donate_argnums=0)
        self._seeds = np.random.default_rng(secrets.randbits(64))

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Env i's key is `PRNGKey(seed + i)`, however the envs are divided among processes."""
        if options:
            raise ValueError(f"a Playground env takes no options, and was given {', '.join(options)}")
        if seed is None:
            seeds = self._seeds.integers(2**32, size=self.num_envs)
        else:
            seeds = seed + np.arange(self.num_envs) if np.ndim(seed) == 0 else np.asarray(seed)
            self._seeds = np.random.default_rng(seeds)
        self._state, observations = self._reset(seeds.astype(np.uint32))
        return self._jax.tree.map(np.asarray, observations), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._state, result = self._step(self._state, actions)
        observations, rewards, terminated, truncated, infos, last = self._jax.tree.map(np.asarray, result)
        if (done := terminated | truncated).any():
            infos.update(final_obs=last, _final_obs=done, final_info=dict(infos), _final_info=done)
        return observations, rewards, terminated, truncated, infos


class _KeepsLastState:
    """Below the wrapper that resets, which overwrites an episode's last observation. It runs only as JAX traces."""

    def __init__(self, env: Any) -> None:
        self._env, self.reset = env, env.reset

    def step(self, state: Any, actions: Any) -> Any:
        state = self._env.step(state, actions)
        self.state = state.replace(info=dict(state.info))
        return state
