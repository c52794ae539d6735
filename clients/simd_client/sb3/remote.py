"""A native Stable-Baselines3 VecEnv."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.error import AlreadyPendingCallError
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.core import attributes, results
from simd_client.core.description import Description
from simd_client.core.session import Session, delivers
from simd_client.sb3.episode_log import EpisodeLog
from simd_client.sb3.stepping import SteppingVecEnv
from simd_client.wire import ops
from simd_client.wire.base64_values import from_base64, to_base64
from simd_client.wire.columns import Block, action_blocks

_View = TypeVar("_View", bound="RemoteVecEnv")


class RemoteVecEnv(SteppingVecEnv):
    """Its output is that of a DummyVecEnv over Monitors."""

    _simd_kind = "sb3"

    def __init__(
        self, session: Session, description: Description, monitor_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._begin(session, description)
        log = self._keep_log()
        if monitor_dir is not None:
            log.write_to(monitor_dir, session.recipe.env, 0, {})

    @classmethod
    def _of(cls: type[_View], session: Session, description: Description) -> _View:
        venv = cls.__new__(cls)
        venv._begin(session, description)
        return venv

    def _begin(self, session: Session, description: Description) -> None:
        self._simd_session, self._description = session, description
        self._log: EpisodeLog | None = None
        vec_env.VecEnv.__init__(self, len(session.rows), description.observation_space, description.action_space)
        if not isinstance(self, vec_env.SubprocVecEnv):
            self.metadata = description.metadata

    def _keep_log(self) -> EpisodeLog:
        self._log = EpisodeLog(self.env_is_wrapped(Monitor))
        return self._log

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
        if self._log:
            self._log.begin()
        batch = results.Results(session, call.results)
        self._set_reset_infos(batch.each(batch.resets, results.INFO))
        return self._observations(batch)

    def _set_reset_infos(self, infos: list[Any]) -> None:
        self.reset_infos = tuple(infos) if isinstance(self, vec_env.SubprocVecEnv) else infos  # type: ignore[assignment]

    def _step_blocks(self, actions: Any) -> list[Block]:
        session = self._simd_session
        return action_blocks(ops.STEP_AND_RESET, session.rows, actions, session.permission)

    @delivers
    def step_wait(self) -> Any:
        call = self._finished_step()
        batch = results.Results(self._simd_session, call.results)
        observations, rewards = self._observations(batch), batch.scalars(results.REWARD, np.float64)
        steps = batch.steps + batch.finals
        terminated, truncated = (batch.each(steps, member, False) for member in (results.TERMINATED, results.TRUNCATED))
        dones = np.logical_or(terminated, truncated)
        infos = batch.each(batch.resets + steps, results.INFO) if observations is not None else []
        if log := self._log:
            log.returns += rewards
            for group in steps:
                log.lengths[group.at] += 1
            if call.invented:
                log.lengths[list(call.invented)] -= 1
        for index, info in enumerate(infos):
            if log and dones[index]:
                log.end(index, info)
            info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
        if infos and dones.any():
            self._note_endings(batch, dones, infos)
        found = (observations, *self._outcome(batch, rewards, dones, infos))
        call.raise_first_error(None if observations is None else found)
        return found

    def _note_endings(self, batch: results.Results, dones: Any, infos: list[dict[str, Any]]) -> None:
        last, first_infos = batch.each(batch.finals, results.OBSERVATION), batch.each(batch.resets, results.INFO)
        reset_infos = list(self.reset_infos)
        for index in np.flatnonzero(dones).tolist():
            if first_infos[index] is None:  # It was lost, or its reset failed.
                infos[index]["terminal_observation"] = self._simd_session.envs[index].observation()
            else:
                infos[index]["terminal_observation"], reset_infos[index] = last[index], first_infos[index]
        self._set_reset_infos(reset_infos)

    def _observations(self, batch: results.Results) -> Any:
        return batch.observations(self.observation_space)

    def _outcome(self, batch: results.Results, rewards: Any, dones: Any, infos: list[Any]) -> tuple[Any, ...]:
        return rewards.astype(np.float32), dones, infos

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
        if wrapper_class is Monitor and self._log:
            return [True for _ in self._rows(indices)]
        session, name = self._simd_session, f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        alike = {session.envs[row].description: row for row in self._rows(indices)}
        found = {text: session.description_of(row) or self._description for text, row in alike.items()}
        # By its bare name too: an env with its own interpreter may have another release of a library.
        is_in = {
            text: name in (own.wrapper_types or ())
            or (not session.recipe.is_callable and wrapper_class.__name__ in own.wrappers)
            for text, own in found.items()
        }
        return [is_in[session.envs[row].description] for row in self._rows(indices)]

    def has_attr(self, attr_name: str) -> bool:
        with contextlib.suppress(AttributeError):
            RemoteVecEnv.get_attr(self, attr_name)
            return True
        return False

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(f'images need the render mode "rgb_array", not {self.render_mode!r}', stacklevel=2)
            return [None] * self.num_envs
        return attributes.render(self._simd_session, self._simd_session.rows)

    def _simd_saved_view(self) -> dict[str, Any]:
        if self._under_way:
            raise AlreadyPendingCallError("call step_wait() before saving", "step")
        # In base64, if it may hold pickles: the rest is read before the user's consent is known.
        permission = self._simd_session.permission
        infos = to_base64(self.reset_infos, True, permission) if permission.dump else self.reset_infos
        log = self._log.saved() if self._log else {}
        next_reset = to_base64((list(self._seeds), list(self._options)), False, permission)
        return {"kind": self._simd_kind, **log, "reset_infos": infos, "next_reset": next_reset}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteVecEnv:
        venv, infos = cls._of(session, description), view["reset_infos"]
        venv.reset_infos = from_base64(infos, session.permission) if isinstance(infos, str) else infos
        if "next_reset" in view:
            venv._seeds, venv._options = from_base64(view["next_reset"], session.permission)
        if "returns" in view:
            venv._keep_log().resume(view)
        return venv

    def close(self) -> None:
        self._simd_session.close()
        if self._log:
            self._log.close()
