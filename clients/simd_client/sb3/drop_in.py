"""Stable-Baselines3's own vector classes and its `make_vec_env`, served by simd."""

from __future__ import annotations

import copy
import functools
import multiprocessing
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.batched.rows import lease
from simd_client.core import attributes, results
from simd_client.core.description import Description
from simd_client.core.rows import Rows
from simd_client.core.session import Session, start_session
from simd_client.env import make
from simd_client.errors import reporting_env_errors
from simd_client.making.options import refuse_unknown
from simd_client.making.recipe import Recipe
from simd_client.sb3.remote import RemoteVecEnv
from simd_client.vector import parse_mode
from simd_client.wire import decoding
from simd_client.wire.records import Placeholder


def _check_start_method(start_method: str | None) -> None:
    """The trainer starts no process, whichever it is."""
    if start_method is not None:
        multiprocessing.get_context(start_method)


def _start(env_fns: Sequence[Callable[[], Any]], keywords: dict[str, Any]) -> tuple[Session, Description]:
    refuse_unknown(keywords)
    recipe = Recipe.from_keywords(list(env_fns), keywords, len(env_fns))
    recipe.observation_mode = None
    return start_session(recipe, len(env_fns))


class DummyVecEnv(RemoteVecEnv, vec_env.DummyVecEnv):
    """What `simd run --sync` puts in the place of SB3's class."""

    def __init__(self, env_fns: Sequence[Callable[[], Any]], **keywords: Any) -> None:
        RemoteVecEnv.__init__(self, *_start(env_fns, keywords))
        self.envs = attributes.handles(self._simd_session)


class _UncastRows(Rows):
    def _observations(self, batch: results.Results) -> Any:
        groups, space = batch.steps + batch.resets, self.observation_space
        is_complete = sum([group.count for group in groups]) == self.count
        if not is_complete or all(_has_dtypes(space, group.members[results.OBSERVATION]) for group in groups):
            return batch.observations(space)
        return vec_env.subproc_vec_env._stack_obs(batch.each(groups, results.OBSERVATION), space)

    def _rewards(self, batch: results.Results) -> Any:
        return np.array(batch.each(batch.steps + batch.finals, results.REWARD, 0.0))


class SubprocVecEnv(RemoteVecEnv, vec_env.SubprocVecEnv):
    """Takes the arguments of SB3's class, and the keywords of `simd_client.make`. Like that, it casts nothing."""

    _simd_kind, _rows_class, _sequence = "subproc", _UncastRows, tuple

    def __init__(self, env_fns: Sequence[Callable[[], Any]], start_method: str | None = None, **keywords: Any) -> None:
        _check_start_method(start_method)
        RemoteVecEnv.__init__(self, *_start(env_fns, keywords))

    @property
    def waiting(self) -> bool:  # type: ignore[override]
        return self._under_way is not None

    @property
    def closed(self) -> bool:  # type: ignore[override]
        return self._simd_session.closed

    def close(self) -> None:
        with reporting_env_errors():
            super().close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Copies, where the env is a callable. A method, or what cannot be pickled, comes as a handle."""
        values = super().get_attr(attr_name, indices)
        return [self._copy(row, attr_name, value) for row, value in zip(self._ids(indices), values)]

    def _copy(self, row: int, name: str, value: Any) -> Any:
        if not isinstance(value, attributes.RemoteObject):
            return copy.deepcopy(value)  # Which can be written to.
        if callable(value) or not self._simd_session.recipe.is_callable:
            return value
        (whole,) = attributes.call(self._simd_session, [row], name, (), {})
        return value if isinstance(whole, Placeholder) else whole


def _has_dtypes(space: Any, node: decoding.Node) -> bool:
    """Whether a batch of the space's own dtypes would be the same as one that was stacked."""
    if isinstance(space, spaces.Dict) and isinstance(node, decoding.Dict):
        return all(key in node.items and _has_dtypes(part, node.items[key]) for key, part in space.spaces.items())
    return (getattr(node, "dtype", "O"), getattr(node, "shape", ())) == (space.dtype, space.shape)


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
        _check_start_method(keywords.pop("start_method", None))
    if wrapper_class or monitor_kwargs:
        wrapper = _monitor_and_wrap(monitor_kwargs or {}, wrapper_class, wrapper_kwargs or {})
        keywords["wrappers"] = [*(keywords.get("wrappers") or ()), wrapper]
    mode = keywords.pop("autoreset_mode", None)  # It declares a batched simulator's.
    recipe = Recipe.from_keywords(env_id, keywords, n_envs)
    recipe.add_kwargs(env_kwargs or {})
    recipe.prefer_rgb_array = not recipe.is_callable  # As SB3 does, so that videos work.
    session, description = lease(recipe, n_envs, mode and parse_mode(mode), preferred_mode="SameStep")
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
