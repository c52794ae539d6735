"""Stable-Baselines3's `make_vec_env`, with the data that its Monitor would add."""

from __future__ import annotations

import functools
from typing import Any, Callable

from gymnasium.vector import VectorEnv
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor

from simd_client.batched import starting
from simd_client.env import make
from simd_client.making.recipe import Recipe
from simd_client.sb3.drop_in import DummyVecEnv, SubprocVecEnv, check_start_method
from simd_client.sb3.remote import RemoteVecEnv
from simd_client.vector import parse_mode

_KINDS: dict[Any, type[RemoteVecEnv]] = {
    **dict.fromkeys((None, DummyVecEnv, vec_env.DummyVecEnv), RemoteVecEnv),
    **dict.fromkeys((SubprocVecEnv, vec_env.SubprocVecEnv), SubprocVecEnv),
}


def make_vec_env(
    env_id: Any,
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: Any = None,
    wrapper_class: Callable[..., Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Any = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    **keywords: Any,
) -> Any:
    """Stands in for SB3's function of this name. Other keywords are as for `simd_client.make`."""
    if callable(env_id) and env_kwargs:
        env_id, env_kwargs = functools.partial(env_id, **env_kwargs), None
    if vec_env_cls not in _KINDS:  # It drives single envs in its own way.
        single = functools.partial(make, env_id, **{**keywords, **(env_kwargs or {})})
        others = (vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs)
        return env_util.make_vec_env(single, n_envs, seed, start_index, monitor_dir, wrapper_class, None, *others)
    keywords.update(vec_env_kwargs or {})
    if _KINDS[vec_env_cls] is SubprocVecEnv:
        check_start_method(keywords.pop("start_method", None))
    if wrapper_class or monitor_kwargs:
        wrapper = _monitor_and_wrap(monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {})
        keywords["wrappers"] = [*(keywords.get("wrappers") or ()), wrapper]
    mode = keywords.pop("autoreset_mode", None)  # It declares a batched simulator's.
    recipe = Recipe.from_keywords(env_id, keywords, n_envs)
    recipe.add_kwargs(env_kwargs or {})
    recipe.prefer_rgb_array = not recipe.is_callable  # As SB3 does, so that videos work.
    session, description = starting.lease(recipe, n_envs, mode and parse_mode(mode), preferred_mode="SameStep")
    venv = _KINDS[vec_env_cls]._of(session, description)
    log = venv._keep_log()
    has_code = bool(recipe.code) and not session.recipe.batch
    if monitor_dir is not None:
        name = getattr(venv.get_attr("spec", 0)[0], "id", None) if recipe.is_callable and has_code else recipe.env
        log.write_to(monitor_dir, str(name), start_index, monitor_kwargs or {})
    venv.seed(seed)
    if seed is not None:
        venv.action_space.seed(seed + start_index)
        for row in session.rows if has_code else ():  # A wrapper may sample from it.
            venv.env_method("unwrapped.action_space.seed", seed + start_index + row, indices=row)
    return venv


def _monitor_and_wrap(monitor_kwargs: dict[str, Any], wrapper_class: Any, wrapper_kwargs: dict[str, Any]) -> Any:
    """Monitor must see the env's own rewards and ends, so under a wrapper it runs in the worker."""

    def wrap(env: Any) -> Any:
        if isinstance(env, VectorEnv):
            raise TypeError(
                "wrapper_class and monitor_kwargs are for single envs, and this is a batch. Pass vector wrappers as "
                "wrappers=[...], or wrap the VecEnv."
            )
        env = env if env_util.is_wrapped(env, Monitor) else Monitor(env, None, **monitor_kwargs)
        return wrapper_class(env, **wrapper_kwargs) if wrapper_class else env

    return wrap
