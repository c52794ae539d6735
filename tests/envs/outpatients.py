"""More envs for `simd check`: those whose trouble shows only after a reset, a replay or beside a neighbour."""

import os

import numpy as np
from probes import Counter


class SeedsTheGlobalGenerator(Counter):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.steps, np.random.random()])


class Sleeper(Counter):
    """Its count of episodes is where simd cannot find it, and shows in none of the first five."""

    resets = property(
        lambda self: int(os.environ.get("RESETS", 0)), lambda self, count: os.environ.update(RESETS=str(count))
    )

    def observe(self):
        return super().observe() + (self.resets > 5)


class LaggingCamera(Counter):
    shown = 0

    def reset(self, *, seed=None, options=None):
        self.shown = self.steps
        return super().reset(seed=seed)

    def render(self):
        return np.full((16, 16, 3), self.shown, np.uint8)


class SharesItsClass(Counter):
    calls = 0

    def observe(self):
        SharesItsClass.calls += 1
        return super().observe() + self.calls


class Blind(Counter):
    def reset(self, **kwargs):
        assert not self.render_mode, "no display"
        return super().reset(**kwargs)


class Blabbing(Counter):
    def __init__(self, password):
        super().__init__()

    def step(self, action):
        raise ValueError(f"the gripper fell off ``` {os.environ['LEAKED']}")
