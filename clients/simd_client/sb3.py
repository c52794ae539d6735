"""A native Stable-Baselines3 VecEnv, with the data that Monitor would add."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.core import attributes, results
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.session import Session, delivers
from simd_client.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import action_blocks


def make_vec_env(
    env: str,
    n_envs: int = 1,
    seed: int | None = None,
    monitor_dir: str | os.PathLike[str] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    **keywords: Any,
) -> RemoteVecEnv:
    """Stands in for SB3's function of this name. Other keywords are as for `simd_client.make`."""
    recipe = Recipe.from_keywords(env, keywords)
    recipe.kwargs.update(env_kwargs or {})
    recipe.prefer_rgb_array = True  # As SB3 does, so that videos work.
    session = Session(recipe, n_envs)
    venv = RemoteVecEnv(session, session.lease(), monitor_dir)
    if seed is not None:
        venv.seed(seed)
        venv.action_space.seed(seed)
    return venv


class RemoteVecEnv(VecEnv):
    def __init__(
        self, session: Session, description: Description, monitor_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._simd_session, self._description = session, description
        super().__init__(len(session.rows), description.observation_space, description.action_space)
        self.metadata = description.metadata
        self._under_way: Call | None = None
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._started = time.time()
        self._writers: list[ResultsWriter] = []
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._started, "env_id": session.recipe.env}
            self._writers = [ResultsWriter(os.path.join(monitor_dir, str(i)), header) for i in range(self.num_envs)]

    @property
    def instance_ids(self) -> list[str | None]:
        return [env.instance_id for env in self._simd_session.envs]

    @delivers
    def reset(self) -> Any:
        session, self._under_way = self._simd_session, None
        call = session.run(session.resets(session.rows, self._seeds, [options or None for options in self._options]))
        call.raise_first_error()
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        batch = results.Results(session, call.results)
        self.reset_infos = batch.each(batch.resets, results.INFO)
        return batch.observations(self.observation_space)

    @delivers
    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    @delivers
    def step_async(self, actions: Any) -> None:
        # Whoever started the last step never got its result.
        self._simd_session.interrupted |= self._under_way is not None
        self._under_way = None
        self._under_way = self._simd_session.send(action_blocks(ops.STEP_AND_RESET, self._simd_session.rows, actions))

    @delivers
    def step_wait(self) -> Any:
        if self._under_way is None:
            raise NoAsyncCallError("step_wait() was called without step_async()", "step")
        self._simd_session.wait(call := self._under_way)
        self._under_way = None
        batch = results.Results(self._simd_session, call.results)
        observations, rewards = batch.observations(self.observation_space), batch.scalars(results.REWARD, np.float64)
        steps = batch.steps + batch.finals
        terminated, truncated = (batch.each(steps, member, False) for member in (results.TERMINATED, results.TRUNCATED))
        dones = np.logical_or(terminated, truncated)
        infos = batch.each(batch.resets + steps, results.INFO) if observations is not None else []
        self._returns += rewards
        for group in steps:
            self._lengths[group.at] += 1
        if call.invented:
            self._lengths[call.invented] -= 1
        for index, info in enumerate(infos):
            if dones[index]:
                info["episode"] = self._end_episode(index)
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
        if infos and dones.any():
            self._note_endings(batch, dones, infos)
        found = (observations, rewards.astype(np.float32), dones, infos)
        call.raise_first_error(None if observations is None else found)
        return found

    def _note_endings(self, batch: results.Results, dones: Any, infos: list[dict[str, Any]]) -> None:
        last, first_infos = batch.each(batch.finals, results.OBSERVATION), batch.each(batch.resets, results.INFO)
        for index in np.flatnonzero(dones).tolist():
            if first_infos[index] is None:  # It was lost, or its reset failed.
                infos[index]["terminal_observation"] = self._simd_session.envs[index].observation()
            else:
                infos[index]["terminal_observation"], self.reset_infos[index] = last[index], first_infos[index]

    def _end_episode(self, index: int) -> dict[str, float]:
        episode = {
            "r": round(float(self._returns[index]), 6),
            "l": int(self._lengths[index]),
            "t": round(time.time() - self._started, 6),
        }
        self._returns[index] = self._lengths[index] = 0
        if self._writers:
            self._writers[index].write_row(episode)
        return episode

    def _rows(self, indices: VecEnvIndices) -> list[int]:
        return [self._simd_session.rows[index] for index in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode" and not self._simd_session.uses:  # Asked while the VecEnv is being built.
            return [self._description.render_mode for _ in self._rows(indices)]
        return attributes.read(self._simd_session, self._rows(indices), attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        rows = self._rows(indices)
        attributes.write(self._simd_session, rows, attr_name, [value] * len(rows))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return attributes.call(self._simd_session, self._rows(indices), method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrapped = wrapper_class is Monitor or wrapper_class.__name__ in self._description.wrappers
        return [wrapped for _ in self._rows(indices)]

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return attributes.render(self._simd_session, self._simd_session.rows)

    def _simd_saved_view(self) -> dict[str, Any]:
        if self._under_way:
            raise AlreadyPendingCallError("call step_wait() before saving", "step")
        return {"kind": "sb3", "returns": self._returns, "lengths": self._lengths, "reset_infos": self.reset_infos}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteVecEnv:
        venv = cls(session, description)
        venv._returns, venv._lengths, venv.reset_infos = view["returns"], view["lengths"], view["reset_infos"]
        return venv

    def close(self) -> None:
        self._simd_session.close()
        while self._writers:
            self._writers.pop().close()
