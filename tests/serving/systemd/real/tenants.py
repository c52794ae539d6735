"""An env that does inside the unit what a heavy simulator would."""

import subprocess

import gymnasium


class Tenant(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1000)

    def __init__(self):
        self.hoard = []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, megabytes):
        self.hoard.append(b"x" * (int(megabytes) * 10**6))
        return 0, 0.0, False, False, {}

    def shell(self, command):
        result = subprocess.run(command, shell=True, capture_output=True, text=True)
        return result.stdout + result.stderr
