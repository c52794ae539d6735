"""The recipes of docs/vectors.md that need no virtualenv of their own. proof.py has the rest."""

import functools
import pickle
import types

import gymnasium as gym
import numpy as np
from dm_control import suite
from dm_control.suite.wrappers import pixels

import simd_client
from tests.support.equality import assert_same
from tests.trainers.scripts import cleanrl_style


def test_a_cleanrl_style_script_learns_the_same_with_its_wrappers_in_the_workers(daemon, transport):
    served = functools.partial(simd_client.make_vec, transport=transport, **daemon.keywords)
    assert_same(cleanrl_style.train(served), cleanrl_style.train(gym.vector.SyncVectorEnv))


def test_dm_control_gives_the_same_pixels_across_episodes(daemon):
    def walker(seed):
        env = suite.load("walker", "walk", task_kwargs={"random": seed, "time_limit": 0.1})
        return pixels.Wrapper(env, render_kwargs={"height": 64, "width": 64, "camera_id": 0})

    twins, actions = [walker(0), walker(1)], np.random.default_rng(0).uniform(-1, 1, (6, 2, 6))
    with simd_client.make_vec([functools.partial(walker, seed) for seed in (0, 1)], **daemon.keywords) as envs:
        frames = envs.reset()[0]["pixels"]
        assert frames.std() > 10
        assert_same(frames, np.stack([twin.reset().observation["pixels"] for twin in twins]))
        ends = []
        for both in actions:
            observations, rewards, terminated, truncated, _ = envs.step(both)
            steps = [twin.step(action) for twin, action in zip(twins, both)]
            assert_same(observations["pixels"], np.stack([step.observation["pixels"] for step in steps]))
            assert list(rewards) == [step.reward or 0 for step in steps] and not terminated.any()
            assert list(truncated) == [step.last() for step in steps]
            ends.append(truncated.all())
        assert sum(ends) == 1


def test_an_unchanged_cleanrl_style_script_learns_the_same_under_simd_run(daemon, tmp_path):
    ended = {instance["id"] for instance in daemon.admin.instances(all=True)}
    run = daemon.cli("run", "--sync", cleanrl_style.__file__, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert [one["steps"] > 150 for one in daemon.admin.instances(all=True) if one["id"] not in ended] == [True, True]
    assert_same(pickle.loads((tmp_path / "results.pickle").read_bytes()), cleanrl_style.train(gym.vector.SyncVectorEnv))


def test_an_env_built_like_robosuites_is_served(daemon):
    """A stand-in for its GymWrapper, which has no metadata, around a core that knows nothing of Gymnasium."""

    class Wrapper(gym.Env):
        metadata = None
        observation_space = action_space = gym.spaces.Discrete(9)
        unwrapped = property(lambda self: self.env)

        def __init__(self):
            self.env = types.SimpleNamespace(horizon=5)

        def reset(self, seed=None, options=None):
            return seed, {}

        def step(self, action):
            return action, 0.0, False, False, {}

    with daemon.make(Wrapper) as env:
        assert (env.reset(seed=3)[0], env.step(4)[0], env.horizon, env.metadata) == (3, 4, 5, {})
