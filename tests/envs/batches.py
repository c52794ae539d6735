"""Simulators that step many envs at once."""

import os
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

CRASH, HANG, RAISE, GROW = 2, 3, 4, 5


def cartpoles(num_envs, autoreset_mode=AutoresetMode.NEXT_STEP):
    """Env i has the seed `seed + i` however they are divided, and there are masks and all three modes."""
    return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * num_envs, autoreset_mode=autoreset_mode)


class Clocks(VectorEnv):
    """Counts steps, and fails as its actions say. Its generator starts alike in every process."""

    def __init__(self, num_envs, mode="NextStep"):
        self.num_envs, self.metadata, self.gain = num_envs, {"autoreset_mode": AutoresetMode(mode)}, 1
        self.single_observation_space = spaces.Dict(time=spaces.Discrete(1000), noise=spaces.Box(0, 1, (2,), float))
        self.single_action_space = spaces.Discrete(6)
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
        self.time = self.time + 1
        never = np.zeros(self.num_envs, bool)
        return self._observe(), np.full(self.num_envs, self.gain, np.float32), never, never, {"log": {"mean": 0.5}}

    def _observe(self):
        return {"noise": self.generator.random((self.num_envs, 2)), "time": self.time}


class TorchPoints:
    """In Isaac Lab's manner: no Gymnasium base, tensors both ways, and resets in the same step."""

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
