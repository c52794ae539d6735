"""Real simulators under the wrappers that people put around them. None has a hook for simd."""

import functools
import importlib.util
import sys

import gymnasium
import numpy as np
from gymnasium import wrappers


def cleanrl(env_id="Hopper-v5"):
    """The stack of CleanRL's ppo_continuous_action.py."""
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gymnasium.make(env_id)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda observation: np.clip(observation, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def sparse_rewards():
    return wrappers.NormalizeReward(gymnasium.make("FrozenLake-v1", is_slippery=False))


def monitored(folder, steps):
    """Under SB3's own Monitor. The package's `__init__` is not run, since it would import torch."""
    name = "stable_baselines3"
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    monitor = importlib.import_module(f"{name}.common.monitor")
    return monitor.Monitor(gymnasium.make("CartPole-v1", max_episode_steps=steps), folder)


def atari(game="Pong", **kwargs):
    return gymnasium.make(f"ale_py:ALE/{game}-v5", **{"max_episode_steps": 30, **kwargs})


def atari_of_sb3(game="Breakout"):
    """After a lost life, its reset goes on with the game."""
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    return AtariWrapper(Monitor(atari(game, frameskip=1, max_episode_steps=None)), noop_max=5)


def atari_of_gymnasium(game="Breakout"):
    env = wrappers.AtariPreprocessing(atari(game, frameskip=1, max_episode_steps=150), noop_max=5)
    return wrappers.FrameStackObservation(env, 4)


def reacher():
    return gymnasium.make("Reacher-v5", render_mode="rgb_array", width=32, height=32, max_episode_steps=4)


def rendered():
    """Its constructor's unseeded reset aims the camera, so no two of these give the same frames."""
    return wrappers.AddRenderObservation(reacher())


class Heavier(gymnasium.Wrapper):
    """Changes the model a little more in each episode."""

    def reset(self, **kwargs):
        model = self.unwrapped.model
        model.body_mass[1:] *= 1 + np.random.random() / 10
        model.opt.gravity[2] += 0.1
        model.opt.density += 1
        return self.env.reset(**kwargs)


def randomized():
    return Heavier(gymnasium.make("Hopper-v5"))


def control(domain="reacher", task="easy"):
    from dm_control import suite

    env = suite.load(domain, task, task_kwargs={"random": 0})
    env._step_limit = 6
    return env


def never_reset():
    """Its resets leave the physics' data as they are."""
    env = control("cartpole", "balance")
    env.physics.reset = lambda: None
    env.task.initialize_episode = lambda physics: None
    return env


class Dreamers:
    """Stands in for DreamerV3's DMC class, which no registry has: an env inside an adapter inside a wrapper."""

    def __init__(self):
        self._dmenv = control("cheetah", "run")
        self._dmenv.physics.model.vis.quality.shadowsize = 0  # Software rendering is slow with shadows.
        self._env = _Repeat(_FromControl(self._dmenv))

    @functools.cached_property
    def obs_space(self):
        return {"position": _Space(np.float64, (8,)), "image": _Space(np.uint8, (16, 16, 3))}

    @functools.cached_property
    def act_space(self):
        return {"action": _Space(np.float32, (6,), -1, 1)}

    def step(self, action):
        return {**self._env.step(action), "image": self._dmenv.physics.render(16, 16, camera_id=0)}


class _Space:
    def __init__(self, dtype, shape, low=None, high=None):
        self.dtype, self.shape, self.low, self.high = dtype, shape, low, high


class _FromControl:
    def __init__(self, env):
        self._env, self._done = env, True

    def step(self, action):
        step = self._env.reset() if action["reset"] or self._done else self._env.step(action["action"])
        self._done = step.last()
        flags = {"is_first": step.first(), "is_last": step.last(), "is_terminal": False}
        return {"position": step.observation["position"], "reward": np.float32(step.reward or 0), **flags}


class _Repeat:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        raise ValueError(name)

    def step(self, action):
        result = self.env.step(action)
        return result if action["reset"] or result["is_last"] else self.env.step(action)


def _lift(**kwargs):
    import robosuite

    settings = {"has_offscreen_renderer": False, "use_camera_obs": False, "horizon": 5, "seed": 0, **kwargs}
    return robosuite.make("Lift", "Panda", reward_shaping=True, **settings)


def lift():
    from robosuite.wrappers import GymWrapper

    return GymWrapper(_lift())


def randomized_lift():
    from robosuite.wrappers import DomainRandomizationWrapper, GymWrapper

    unseen = {"randomize_color": False, "randomize_camera": False, "randomize_lighting": False}
    return GymWrapper(DomainRandomizationWrapper(_lift(hard_reset=False), seed=1, **unseen))


def reach():
    return gymnasium.make("metaworld:Meta-World/MT1", env_name="reach-v3", seed=0)


def fetch():
    return gymnasium.make("gymnasium_robotics:FetchPickAndPlace-v4", max_episode_steps=5)


def manipulation():
    from dm_control import manipulation

    env = manipulation.load("reach_site_features", seed=0)
    env._time_limit = 0.1
    return env


def rendered_alike():
    """With a first frame that is seeded, so that one can be held against another."""
    env = reacher()
    env.reset(seed=0)
    env.render()
    return wrappers.AddRenderObservation(env)
