"""Factories of envs that are not Gymnasium's. Each imports its library itself, since no interpreter has them all."""

from types import SimpleNamespace

import numpy as np


def control(domain="cartpole", task="balance", pixels=False):
    from dm_control import suite
    from dm_control.suite.wrappers import pixels as with_pixels

    env = suite.load(domain, task, task_kwargs={"random": 7, "time_limit": 0.1})
    env.physics.model.vis.quality.shadowsize = 0  # Software rendering is slow with shadows.
    return with_pixels.Wrapper(env, pixels_only=False, render_kwargs={"height": 24, "width": 32}) if pixels else env


def cliff():
    """Action 1 falls off it. Otherwise time is up after three steps."""
    import dm_env
    from dm_env import specs

    class Cliff(dm_env.Environment):
        def observation_spec(self):
            return [specs.Array((), np.int64, "time"), {"z": specs.StringArray(()), "a": specs.Array((), bool)}]

        def action_spec(self):
            return specs.DiscreteArray(2, name="jump")

        def observe(self):
            return [np.int64(self.time), {"z": "text", "a": np.True_}]

        def reset(self):
            self.time = 0
            return dm_env.restart(self.observe())

        def step(self, action):
            self.time += 1
            if action:
                return dm_env.termination(-1.0, self.observe())
            return (dm_env.truncation if self.time == 3 else dm_env.transition)(1.0, self.observe(), 0.9)

    return Cliff()


def space(dtype, shape=(), low=None, high=None):
    return SimpleNamespace(dtype=np.dtype(dtype), shape=shape, low=low, high=high)


class DreamerCliff:
    obs_space = {
        "image": space(np.uint8, (2, 2, 3), 0, 255),
        "count": space(np.int32, (), 0, 4),
        "log/height": space(np.float32),
        "reward": space(np.float32),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), space(bool)),
    }
    act_space = {"action": space(np.int32, (), 0, 2), "reset": space(bool)}

    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else ValueError)(name)  # As DreamerV3's wrappers do.

    def step(self, action):
        assert np.asarray(action["action"]).dtype == np.int32  # As DreamerV3's CheckSpaces does.
        first = bool(action["reset"])
        self.time = 0 if first else self.time + 1
        fell = not first and bool(action["action"])
        return {
            "image": np.full((2, 2, 3), self.time, np.uint8),
            "count": np.asarray(self.time, np.int32),
            "log/height": np.asarray(5, np.float32),
            "reward": np.float32(self.time),
            "is_first": first,
            "is_last": fell or self.time == 3,
            "is_terminal": fell,
        }


def mamujoco():
    from gymnasium_robotics import mamujoco_v1

    return mamujoco_v1.parallel_env("HalfCheetah", "2x3")


def race(turn_based=False):
    """The hare is out after one step, and the tortoise's time is up after three."""
    from gymnasium.spaces import Discrete
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import parallel_to_aec

    class Race(ParallelEnv):
        metadata, possible_agents, render_mode = {"name": "race"}, ["tortoise", "hare"], None

        def observation_space(self, agent):
            return Discrete(4)

        action_space = observation_space

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, list(self.possible_agents)
            return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

        def step(self, actions):
            self.time += 1
            self.agents = ["tortoise"] if self.time < 3 else []
            out, late = {agent: agent == "hare" for agent in actions}, dict.fromkeys(actions, self.time == 3)
            return dict.fromkeys(actions, self.time), dict.fromkeys(actions, 1), out, late, {a: {} for a in actions}

    return parallel_to_aec(Race()) if turn_based else Race()
