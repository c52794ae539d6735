"""Envs for `simd check` and `simd doctor` to diagnose."""

import os
import threading
import time

import numpy as np
from probes import Counter


class Unseeded(Counter):
    def observe(self):
        return np.array([self.steps, np.random.random()])


class DarkAndTimed(Counter):
    """Its frames are black, and it is deterministic but for what it puts in `info`."""

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "clock": time.time(), "lock": threading.Lock()}


class HomeSensitive(Counter):
    """Deterministic, and yet different with a private HOME."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (self.steps == 3 and "/scratch/" in os.environ["HOME"]), *rest


class Fragile(Counter):
    def step(self, action):
        raise ValueError("the gripper fell off")
