"""Small envs that show what simd did to them. Their ids are "probes:Name-v0"."""

import os
import random
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step number and a random draw. An episode has `length` steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=5, render_mode=None, step_seconds=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.length, self.render_mode, self.step_seconds = length, render_mode, step_seconds
        self.gain, self.steps, self.resets, self.renders = 1.0, 0, 0, 0
        self.threads = {threading.get_ident()}

    def observe(self):
        self.threads.add(threading.get_ident())
        return np.array([self.steps, self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets = 0, self.resets + 1
        return self.observe(), {"options": options} if options else {}

    def step(self, action):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self.steps += 1
        over = self.steps >= self.length
        return self.observe(), self.gain * int(action), over, False, {"is_success": True} if over else {}

    def render(self):
        self.renders += 1
        return np.full((16, 16, 3), self.np_random.integers(256), np.uint8)

    def pid(self):
        return os.getpid()

    def environ(self):
        return dict(os.environ)

    def draw_globals(self):
        return random.random(), np.random.random(), self.np_random.random()

    def echo(self, *args, **kwargs):
        return args, kwargs


gymnasium.register("Counter-v0", Counter, disable_env_checker=True)
