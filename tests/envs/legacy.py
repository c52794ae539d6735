"""Envs in the styles of gym 0.21 and 0.26."""

import gym
import numpy as np


class Style21(gym.Env):
    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 5}
    observation_space = gym.spaces.Box(0, 1, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)
    gravity = 9.8

    generator = np.random.RandomState()

    def seed(self, seed=None):
        self.generator = np.random.RandomState(seed)

    def reset(self):
        return self.generator.rand(1)

    def step(self, action):
        return self.generator.rand(1), self.gravity, action == 1, {}

    def render(self, mode="human"):
        return np.full((8, 8, 3), 7, np.uint8) if mode == "rgb_array" else None


gym.register("Style21-v0", entry_point=Style21, max_episode_steps=3)
