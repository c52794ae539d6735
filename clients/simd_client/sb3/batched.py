"""A batched simulator as a Stable-Baselines3 VecEnv, which resets an env in the step that ends its episode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.batched import joining
from simd_client.batched.rows import BatchRows
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.session import Session, delivers
from simd_client.sb3.episode_log import EpisodeLog
from simd_client.sb3.stepping import SteppingVecEnv
from simd_client.wire.columns import Block

_FINAL_OBSERVATIONS = ("final_obs", "final_observation")


class BatchedVecEnv(SteppingVecEnv):
    def __init__(self, session: Session, description: Description) -> None:
        self._simd_session, self._description, self._rows = session, description, BatchRows(session, description)
        self._resets_itself = self._rows.mode is AutoresetMode.SAME_STEP
        if not (self._resets_itself or self._rows.has_masks):
            session.close()
            raise ValueError(
                f"SB3 needs an env to be reset in the step that ends its episode. {session.recipe.env} is batched, "
                'and cannot do that: its autoreset mode is "next_step", and it has no reset_mask.'
            )
        super().__init__(self._rows.count, description.observation_space, description.action_space)
        self.metadata = description.metadata
        self.log = EpisodeLog([False] * self.num_envs)

    @property
    def instance_ids(self) -> list[str | None]:
        return self._rows.for_each_env([[env.instance_id] for env in self._simd_session.envs])

    @delivers
    def reset(self) -> Any:
        if any(options is not self._options[0] and options != self._options[0] for options in self._options):
            raise ValueError("this env is batched, so one reset serves all its envs, with one dict of options")
        self._under_way = None
        observations, infos = self._reset(self._seeds[0], self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.log.begin()
        self.reset_infos = _each(infos, self.num_envs)
        return observations

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        session = self._simd_session
        call = session.run(self._rows.resets(seed, options, session.rows))
        self._rows.raise_first_error(call)
        found = self._rows.results(call, session.rows)
        return found[0], found[4]

    def _step_blocks(self, actions: Any) -> list[Block]:
        return self._rows.steps(actions, self._simd_session.rows)

    @delivers
    def step_wait(self) -> Any:
        call = self._finished_step()
        found = self._rows.results(call, self._simd_session.rows)
        found = found and self._in_sb3_form(call, *found)
        self._rows.raise_first_error(call, found)
        return found

    def _in_sb3_form(
        self, call: Call, observations: Any, rewards: Any, terminated: Any, truncated: Any, batched_infos: Any
    ) -> tuple[Any, ...]:
        dones, infos = np.logical_or(terminated, truncated), _each(batched_infos, self.num_envs)
        ended = np.flatnonzero(dones).tolist()
        if self._resets_itself:
            self._take_final_values(dones, infos)
        elif ended:
            for index in ended:
                infos[index]["terminal_observation"] = self._row(observations, index)
            observations = self._begin_episodes(dones, call, observations)
        self.log.returns += rewards
        self.log.lengths += 1
        self.log.lengths[self._rows.envs_of(call.invented)] -= 1
        for index in ended:
            self.log.end(index, infos[index])
        for info, is_cut_short in zip(infos, np.logical_and(truncated, np.logical_not(terminated)).tolist()):
            info["TimeLimit.truncated"] = is_cut_short
        return observations, np.asarray(rewards, np.float32), dones, infos

    def _row(self, observations: Any, index: int) -> Any:
        return joining.cut(self.observation_space, observations, index, self.num_envs)

    def _take_final_values(self, dones: Any, infos: list[dict[str, Any]]) -> None:
        for index, info in enumerate(infos):
            lasts = [info.pop(key) for key in _FINAL_OBSERVATIONS if key in info]
            final_info = info.pop("final_info", None)
            if dones[index]:
                self.reset_infos[index] = info
                infos[index] = dict(info if final_info is None else final_info)
                infos[index].update(("terminal_observation", last) for last in lasts)

    def _begin_episodes(self, dones: Any, call: Call, observations: Any) -> Any:
        """A process whose loss is about to be raised is left for the next call."""
        mask = dones.copy()
        mask[self._rows.envs_of(list(call.errors))] = False
        if mask.any():
            observations, infos = self._reset(None, {"reset_mask": mask})
            each = _each(infos, self.num_envs)
            for index in np.flatnonzero(mask).tolist():
                self.reset_infos[index] = each[index]
        return observations

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode":
            return [self._description.render_mode for _ in self._get_indices(indices)]
        values = self._rows.read(attr_name)
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        processes = self._rows.processes_of(self._get_indices(indices), "set_attr")
        self._rows.write(attr_name, [value] * self.num_envs, processes)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("this env is batched, so env_method calls all its envs, and takes no indices")
        return self._rows.call(method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[Any]:
        return self._rows.call("render", (), {})

    def close(self) -> None:
        self._simd_session.close()
        self.log.close()


def _each(infos: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """An info for each env, from Gymnasium's batch of them."""
    each: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in infos.items():
        if key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(values, Mapping):
            values = _each(values, count)
        elif not (
            isinstance(values, (np.ndarray, list, tuple)) and getattr(values, "shape", True) and len(values) == count
        ):
            values = [values] * count
        mask = infos.get(f"_{key}")
        for index in range(count) if mask is None else np.flatnonzero(mask).tolist():
            each[index][key] = values[index]
    return each
