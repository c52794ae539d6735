"""The soak's env."""

import signal

import gymnasium
import numpy as np
from gymnasium import spaces

LEAK_SIGNAL = signal.SIGUSR2
_LEAK_BYTES, _MOST_LEAKS = 10**7, 10
_leaked = []


class Tally(gymnasium.Env):
    """Each result follows from all the actions of its episode and all the draws since the seed, so any slip shows."""

    observation_space = spaces.Box(0, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(1000)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([0, 0, self.np_random.random()])
        return self.state, {"total": 0.0}

    def step(self, action):
        luck = self.np_random.random()
        self.state = np.array([self.state[0] + 1, self.state[1] + action, luck])
        if 0 < len(_leaked) < _MOST_LEAKS:
            _leak()
        return self.state, action * luck, luck < 0.03, bool(self.state[0] >= 40), {"total": float(self.state[1])}


def _leak(*_):
    _leaked.append(b"x" * _LEAK_BYTES)


def make():
    """For a worker. From the signal on, each step leaks."""
    signal.signal(LEAK_SIGNAL, _leak)
    return Tally()
