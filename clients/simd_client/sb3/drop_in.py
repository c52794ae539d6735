"""Stable-Baselines3's own vector classes, served by simd."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.core import attributes, results
from simd_client.core.description import Description
from simd_client.core.rows import Rows
from simd_client.core.session import Session
from simd_client.errors import reporting_env_errors
from simd_client.making.options import refuse_unknown
from simd_client.making.recipe import Recipe
from simd_client.sb3.remote import RemoteVecEnv
from simd_client.wire import decoding
from simd_client.wire.records import Placeholder


def check_start_method(start_method: str | None) -> None:
    """The trainer starts no process, whichever it is."""
    if start_method is not None:
        multiprocessing.get_context(start_method)


def _start(env_fns: Sequence[Callable[[], Any]], keywords: dict[str, Any]) -> tuple[Session, Description]:
    refuse_unknown(keywords)
    recipe = Recipe.from_keywords(list(env_fns), keywords, len(env_fns))
    recipe.observation_mode = None
    session = Session(recipe, len(env_fns))
    return session, session.lease()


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
        check_start_method(start_method)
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
