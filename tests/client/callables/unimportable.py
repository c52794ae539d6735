"""Envs and objects that can reach a worker only by pickle."""

import collections
import dataclasses
import enum
import functools
import types

import gymnasium as gym
import numpy as np

from tests.support.equality import assert_same

CONFIG = {
    "defaults": {"gl": "none", "environment": {"OPERATORS": "operator"}},
    "envs": {"swing": {"id": "Pendulum-v1", "kwargs": {"g": 1.0}}},
}


def define():
    """Classes that no worker can import, like those of a script or a notebook."""

    class Phase(enum.Enum):
        REACH = 1
        GRASP = 2

    Task = collections.namedtuple("Task", "name goal")

    @dataclasses.dataclass
    class Contact:
        force: float

    class Jammed(Exception):
        def __init__(self, joint, *, torque):
            super().__init__(f"joint {joint}")
            self.torque = torque

    class Even(gym.spaces.Discrete):
        def sample(self, *args, **kwargs):
            return super().sample() // 2 * 2

    class Model:
        mass = 1.0

    class Arm(gym.Env):
        def __init__(self, level=0):
            self.observation_space, self.action_space = gym.spaces.Box(-1, 99, (2,), np.float64), Even(4)
            self.level, self.model, self.task = level, Model(), None
            self.tasks, self.contact = [Task("push", np.arange(2.0)), Task("pull", np.ones(2))], Contact(0.0)

        def set_task(self, task):
            assert type(task) is Task
            self.task = task

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            return np.array([self.level, 0.0]), {"task": self.task, "options": options}

        def step(self, action):
            if action is Phase.GRASP:
                raise Jammed(3, torque=Contact(2.5))
            self.steps += 1
            info = {"phase": Phase.REACH, "contact": Contact(self.np_random.random())}
            return np.array([self.level, self.np_random.random()]), self.model.mass, self.steps == 5, False, info

        def see(self, look):
            return look()

    return types.SimpleNamespace(**locals())


own = define()


def arms(count):
    return [functools.partial(own.Arm, level) for level in range(count)]


def assert_runs_alike(remote, local, steps=8, between=lambda step: None):
    assert_same(remote.reset(seed=3), local.reset(seed=3))
    local.action_space.seed(0)
    for step in range(steps):
        between(step)
        action = local.action_space.sample()
        assert_same(remote.step(action), local.step(action))


class Trap:
    """Records the pid of each process that unpickles it."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return eval, (f"open({self.folder!r} + '/' + str(__import__('os').getpid()), 'w').close()",)
