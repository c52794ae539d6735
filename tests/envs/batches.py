"""Simulators that step many envs at once."""

import dataclasses
import importlib
import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from probes import Counter

CRASH, HANG, RAISE, GROW, SLOW = 2, 3, 4, 5, 6


def cartpoles(num_envs, autoreset_mode=AutoresetMode.NEXT_STEP):
    """Env i has the seed `seed + i` however they are divided, and there are masks and all three modes."""
    return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * num_envs, autoreset_mode=autoreset_mode)


def counters(num_envs):
    return SyncVectorEnv([Counter] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


class Clocks(VectorEnv):
    """Counts steps, and fails as its actions say. Its generator starts alike in every process."""

    def __init__(self, num_envs, mode="NextStep", **metadata):
        self.num_envs, self.metadata, self.gain = num_envs, {"autoreset_mode": AutoresetMode(mode), **metadata}, 1
        self.single_observation_space = spaces.Dict(time=spaces.Discrete(1000), noise=spaces.Box(0, 1, (2,), float))
        self.single_action_space = spaces.Discrete(7)
        self.generator = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.time = np.zeros(self.num_envs, int)
        return self._observe(), {}

    def step(self, actions):
        if CRASH in actions:
            os.kill(os.getpid(), signal.SIGKILL)
        if RAISE in actions:
            raise ValueError("a bad action")
        if GROW in actions:
            self.hoard = np.ones(400 * 10**6, np.uint8)
        if HANG in actions or GROW in actions:
            time.sleep(600)
        time.sleep(0.8 * (SLOW in actions))
        self.time = self.time + 1
        never = np.zeros(self.num_envs, bool)
        return self._observe(), np.full(self.num_envs, self.gain, np.float32), never, never, {"log": {"mean": 0.5}}

    def _observe(self):
        return {"noise": self.generator.random((self.num_envs, 2)), "time": self.time}


class TorchPoints:
    """No Gymnasium base, tensors both ways, and resets in the same step."""

    metadata = {"autoreset_mode": "same_step"}
    single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, seed=0):
        import torch

        self.torch, self.num_envs, self.generator = torch, num_envs, torch.Generator().manual_seed(seed)
        self.speed = torch.ones(1, requires_grad=True)

    def reset(self, seed=None):
        self.points = self._draw()
        return {"policy": self.points}, {}

    def step(self, actions):
        moved = self.points.detach() + self.speed * actions.clamp(-1, 1)
        distance = moved.norm(dim=1)
        self.points = self.torch.where(distance[:, None] > 2, self._draw(), moved)
        return {"policy": self.points}, -distance, distance > 2, distance < 0, {"log": {"far": distance.max()}}

    def _draw(self):
        return self.torch.rand(self.num_envs, 2, generator=self.generator)


def counted_cartpoles(num_envs):
    """The wrapper reads a mask, and the simulator below it resets every env."""
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", num_envs))


class IsaacStandIn(gymnasium.Env):
    """Follows the source of Isaac Lab's ManagerBasedRLEnv, which cannot be installed here.

    It is a single env by its class, resets in the same step without declaring it, ignores options, and writes into the
    same tensors and the same dict of extras at each step. Env i's episodes last `3 + i % 2` steps, with reward 1 each.
    """

    single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, compute_final_obs=False, library="torch"):
        """With "numpy" it starts seconds sooner."""
        self.arrays = arrays = importlib.import_module(library)
        self.num_envs, self.extras, self.compute_final_obs = num_envs, {}, compute_final_obs
        self.state, self.limits = arrays.zeros((num_envs, 2), dtype=arrays.float32), 3 + arrays.arange(num_envs) % 2

    def reset(self, seed=None, env_ids=None, options=None):
        self.state[slice(None) if env_ids is None else env_ids] = 0
        return {"policy": self.state}, self.extras

    def step(self, action):
        if action.max() >= 100:
            os.kill(os.getpid(), signal.SIGKILL)
        self.state[:, 0] += 1
        self.state[:, 1] += action[:, 0] * 0.3  # In the action's own precision.
        timed_out = self.state[:, 0] >= self.limits
        if timed_out.any():
            if self.compute_final_obs:
                self.extras["final_obs"] = {"policy": self.arrays.asarray(self.state, copy=True)}
            self.extras["log"] = {"Episode_Reward/alive": self.state[timed_out, 0].mean()}
            self.state[timed_out] = 0
        return {"policy": self.state}, self.arrays.ones(self.num_envs), timed_out & False, timed_out, self.extras


@dataclasses.dataclass
class _Space:
    shape: tuple = ()
    dtype: str = "float32"


@dataclasses.dataclass
class _Box(_Space):
    low: object = -np.inf
    high: object = np.inf


@dataclasses.dataclass
class _Dict(_Space):
    spaces: dict = dataclasses.field(default_factory=dict)


class MjlabStandIn:
    """Follows mjlab's ManagerBasedRlEnv, which steps as Isaac Lab's does. Nothing in it comes from Gymnasium."""

    metadata = {"render_modes": [None, "rgb_array"]}
    single_observation_space, single_action_space = _Dict(spaces={"policy": _Box((2,))}), _Box((1,))
    __init__, reset, step = IsaacStandIn.__init__, IsaacStandIn.reset, IsaacStandIn.step
