"""Envs for tests of what operators see. Their ids are "exhibits:Name-v0"."""

import os
import random
import signal
import time

import gymnasium
import numpy as np
from probes import Counter


class Talker(Counter):
    """Prints `greeting` as it starts, and may take its time over that."""

    def __init__(self, greeting="hello", start_seconds=0.0, refuse=None, **kwargs):
        super().__init__(**kwargs)
        print(greeting)
        time.sleep(start_seconds)
        if refuse:
            raise ValueError("".join(refuse))

    def say(self, text):
        print(text)

    def crash(self):
        os.kill(os.getpid(), signal.SIGSEGV)


class Noisy(Counter):
    """Steps and renders from the same generators, one of them hidden if `private`."""

    def __init__(self, private=False, **kwargs):
        super().__init__(length=1000, **kwargs)
        self.hidden = np.random.default_rng(1) if private else None
        self.np_random = np.random.default_rng(2)
        random.seed(3)
        np.random.seed(4)

    def observe(self):
        return np.array([sum(self.draw_globals()), self.hidden.random() if self.hidden else 0.0])

    def render(self):
        self.observe()
        return super().render()


class Blind(Counter):
    metadata = {"render_modes": []}


gymnasium.register("Talker-v0", Talker, disable_env_checker=True)
gymnasium.register("Noisy-v0", Noisy, disable_env_checker=True)
gymnasium.register("Blind-v0", Blind, disable_env_checker=True)
