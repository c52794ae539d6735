"""A native Stable-Baselines3 VecEnv, with the data that Monitor would add."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import NoAsyncCallError
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from simd_client.core import attributes
from simd_client.core.batching import Batcher, check_count, table_of
from simd_client.core.description import Description
from simd_client.core.lockstep import Steps
from simd_client.core.outcomes import outcomes_of, raise_first_error, tickets_of
from simd_client.core.session import Session
from simd_client.core.slots import Slot, Ticket, result_nodes
from simd_client.recipe import Recipe
from simd_client.wire.encoding import encode, encode_rows
from simd_client.wire.link import Table
from simd_client.wire.simd_pb2 import RESET, STEP_AND_RESET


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
        self._session, self._description = session, description
        super().__init__(len(session.slots), description.observation_space, description.action_space)
        self.metadata = description.metadata
        self._batcher = Batcher(self.observation_space)
        self._under_way: Steps | list[Ticket] | None = None
        self._must_reset = [False] * self.num_envs
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._started = time.time()
        self._writers: list[ResultsWriter] = []
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._started, "env_id": session.recipe.env}
            self._writers = [ResultsWriter(os.path.join(monitor_dir, str(i)), header) for i in range(self.num_envs)]

    @property
    def instance_ids(self) -> list[str | None]:
        return [slot.instance_id for slot in self._session.slots]

    def reset(self) -> Any:
        tickets = [
            Ticket(slot, RESET, argument={"seed": seed, "options": options or None})
            for slot, seed, options in zip(self._session.slots, self._seeds, self._options)
        ]
        with self._session.lock:
            self._session.run(tickets)
            outcomes = outcomes_of(self._session, tickets)
            raise_first_error(tickets, outcomes, None)
            self._reset_seeds()
            self._reset_options()
            self.reset_infos = [outcome.info for outcome in outcomes]
            self._returns[:], self._lengths[:], self._must_reset = 0, 0, [False] * self.num_envs
            return self._observations()

    def step_async(self, actions: Any) -> None:
        session, encoded = self._session, encode_rows(check_count(actions, self.num_envs))
        with session.lock:
            if encoded and not any(self._must_reset):
                self._under_way = Steps(session, STEP_AND_RESET, *encoded)
                return
            self._under_way = [
                Ticket(slot, RESET) if must_reset else Ticket(slot, STEP_AND_RESET, *encode(action))
                for slot, must_reset, action in zip(session.slots, self._must_reset, actions)
            ]
            session.submit(self._under_way)

    def step_wait(self) -> Any:
        under_way, self._under_way = self._under_way, None
        if under_way is None:
            raise NoAsyncCallError("step_wait() was called without step_async()", "step")
        with self._session.lock:
            done = under_way.finish() if isinstance(under_way, Steps) else under_way
            if isinstance(done, Table):
                return self._from_table(done) or self._join(tickets_of(self._session, done))
            self._session.wait(done)
            table = table_of(done)
            return (table and self._from_table(table)) or self._join(done)

    def _from_table(self, table: Table) -> Any:
        """No episode has ended, or its reply would have had a reset's after it."""
        columns = self._batcher.columns(table, with_infos=False)
        if columns is None:
            return None
        observations, rewards, dones, _ = columns
        read_info, offset = result_nodes(table.layout)[4].read, table.offset
        infos = [read_info(row[offset:]) for row in table.rows]
        for info in infos:
            info["TimeLimit.truncated"] = False
        self._returns += rewards
        self._lengths += 1
        return observations, rewards.astype(np.float32), dones, infos

    def _join(self, tickets: list[Ticket]) -> Any:
        outcomes = outcomes_of(self._session, tickets)
        rewards, dones, infos = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool), []
        for index, (ticket, outcome) in enumerate(zip(tickets, outcomes)):
            rewards[index] = outcome.reward
            dones[index] = done = bool(outcome.terminated or outcome.truncated)
            info = outcome.final[1] if outcome.final else outcome.info
            if ticket.reply and not self._must_reset[index]:
                self._returns[index] += float(outcome.reward)
                self._lengths[index] += 1
            if done:
                info["episode"] = self._end_episode(index)
            info["TimeLimit.truncated"] = outcome.truncated and not outcome.terminated
            if outcome.final:
                info["terminal_observation"], self.reset_infos[index] = outcome.final[0], outcome.info
            elif done and ticket.slot.observed:
                info["terminal_observation"] = ticket.slot.observation()
            self._must_reset[index] = outcome.error is not None and (done or self._must_reset[index])
            infos.append(info)
        seen = all(slot.observed for slot in self._session.slots)
        results = (self._observations(), rewards, dones, infos) if seen else None
        raise_first_error(tickets, outcomes, results)
        return results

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

    def _observations(self) -> Any:
        return self._batcher.stack(self._session.slots)

    def _slots(self, indices: VecEnvIndices) -> list[Slot]:
        return [self._session.slots[index] for index in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "render_mode" and not self._session.used:  # Asked while the VecEnv is being built.
            return [self._description.render_mode for _ in self._slots(indices)]
        return attributes.read(self._session, self._slots(indices), attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        slots = self._slots(indices)
        attributes.write(self._session, slots, attr_name, [value] * len(slots))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return attributes.call(self._session, self._slots(indices), method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wrapped = wrapper_class is Monitor or wrapper_class.__name__ in self._description.wrappers
        return [wrapped for _ in self._slots(indices)]

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            return [None] * self.num_envs
        return attributes.render(self._session, self._session.slots)

    def close(self) -> None:
        self._session.close()
        while self._writers:
            self._writers.pop().close()
