"""Envs that isolate one cost each. Their ids are "benchmarks.envs:Name-v0"."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Cameras(gymnasium.Env):
    """Frames with no physics and no rendering, so that only their transport is measured."""

    def __init__(self, cameras=4, width=640, height=480):
        frame = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.observation_space = spaces.Dict({f"camera{index}": frame for index in range(cameras)})
        self.action_space = spaces.Box(-1, 1, (4,))
        self.frames = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.frames, {}

    def step(self, action):
        return self.frames, 0.0, False, False, {}


class Footage(gymnasium.Env):
    """Plays frames that MuJoCo rendered beforehand, so that they compress as real ones do and cost nothing."""

    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, path):
        self.frames, self.position = np.load(path, mmap_mode="r"), 0
        self.observation_space = spaces.Box(0, 255, self.frames.shape[1:], np.uint8)

    def reset(self, *, seed=None, options=None):
        return np.asarray(self.frames[0]), {}

    def step(self, action):
        self.position = (self.position + 1) % len(self.frames)
        return np.asarray(self.frames[self.position]), 0.0, False, False, {}


class Chatty(gymnasium.Wrapper):
    """HalfCheetah with an info of many keys, or one that changes its form at every step."""

    def __init__(self, keys=0, changing=False):
        super().__init__(gymnasium.make("HalfCheetah-v5"))
        self.extra, self.changing = {f"key{index}": float(index) for index in range(keys)}, changing

    def step(self, action):
        *result, info = self.env.step(action)
        odd = {"note": "x" * int(self.np_random.integers(100))} if self.changing else {}
        return *result, {**info, **self.extra, **odd}


class Uneven(gymnasium.Env):
    """Waits 1 ms in a step, and 20 ms in one step of twenty, as for an external simulator."""

    observation_space = action_space = spaces.Box(-1, 1, (4,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(0.02 if self.np_random.random() < 0.05 else 0.001)
        return action, 0.0, False, False, {}


for env_class in (Cameras, Footage, Uneven):
    gymnasium.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)
gymnasium.register("Chatty-v0", lambda **kwargs: Chatty(**kwargs), disable_env_checker=True, order_enforce=False)
