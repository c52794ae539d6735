"""Stand-ins for the ways in which benchmarks choose a start, end an episode and score it."""

import time
from pathlib import Path

import numpy as np
from chunked import Walk


class Counting(Walk):
    """As LeRobot's LIBERO env, it takes its next stored start at each reset, whatever the seed.

    With `hides`, the counter decides only something unseen. With `step`, it counts steps too.
    """

    def __init__(self, hides=False, step=0, **keywords):
        super().__init__(**keywords)
        self.count, self.hides, self.step_counts = 0, hides, step

    def reset(self, *, seed=None, options=None):
        self.count += 1
        self.bonus = self.count if self.hides else 0
        return super().reset(seed=seed, options=None if self.hides else {"goal": 1 + self.count * 0.37 % 8})

    def step(self, action):
        self.count += self.step_counts
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest


def slow_to_reset(log, counts=False, **keywords):
    """Each reset adds a character to the file `log`."""

    class Slow(Counting if counts else Walk):
        def reset(self, **arguments):
            time.sleep(0.01)
            with Path(log).open("a") as file:
                file.write(".")
            return super().reset(**arguments)

    return Slow(**keywords)


class Held(Walk):
    """It steps only once the file `gate` exists."""

    def __init__(self, gate):
        super().__init__(seconds=0.02)
        self.gate = gate

    def step(self, action):
        while not Path(self.gate).exists():
            time.sleep(0.01)
        return super().step(action)


class Slipping(Walk):
    """It terminates on a success at step 3, which is lost again. It only states its limit."""

    _max_episode_steps = 10

    def __init__(self, terminates=True):
        super().__init__()
        self.terminates = terminates

    def step(self, action):
        observation = super().step(action)[0]
        info = {"is_success": {"task": self.steps in (3, 12), "holding": False}, "coverage": self.steps % 7 / 10}
        return observation, 1.0, self.terminates and self.steps == 3, False, info


class Brittle(Walk):
    """Its solver raises at a step backward."""

    def step(self, action):
        if action[0] < 0:
            raise np.linalg.LinAlgError("singular")
        return *super().step(action)[:2], True, False, {"success": True}


class Keeping(Walk):
    """A reset's options stay in force until others are given."""

    kept = None

    def reset(self, *, seed=None, options=None):
        self.kept = options or self.kept
        return super().reset(seed=seed, options=self.kept)


class Unplaceable(Counting):
    """It finds no place for its objects with the seed 1."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        if seed == 1:
            raise RuntimeError("no placement")
        return result
