"""Envs that declare no spaces. The real robosuite is in `make proof`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import simd_client
from tests.support.equality import assert_same


class Arm:
    """Of robosuite's form."""

    seed = None

    def __init__(self):
        self.rng, self.action_spec = np.random.default_rng(5), (-np.ones(2), np.ones(2))

    def observation_spec(self):
        return {"joints": np.zeros(2), "image": np.zeros((4, 4, 3), np.uint8), "prompt": "lift"}

    def reset(self):
        self.joints = self.rng.random(2) + np.random.random(2)
        return {**self.observation_spec(), "joints": self.joints}

    def step(self, action):
        self.joints = self.joints + action
        return {**self.observation_spec(), "joints": self.joints}, 0.5, bool(self.joints[0] > 3), {}


class Benchmark:
    """Of LIBERO's form."""

    def __init__(self):
        self.env = Arm()
        self.reset, self.step = self.env.reset, self.env.step
        np.random.seed(1)

    def seed(self, seed):
        np.random.seed(seed)

    def set_init_state(self, state):
        self.env.joints = state


OBSERVED = {"joints": spaces.Box(-np.inf, np.inf, (2,), np.float64), "image": spaces.Box(0, 255, (4, 4, 3), np.uint8)}


def test_spaces_come_from_an_observation_and_action_spec_and_no_episode_changes(daemon):
    with daemon.make(Benchmark) as env:
        assert {key: env.observation_space[key] for key in OBSERVED} == OBSERVED
        assert env.action_space == spaces.Box(-1, 1, (2,), np.float64)
        local = Benchmark()
        assert_same(env.reset()[0], local.reset())
        local.seed(3)
        assert_same(env.reset(seed=3)[0], local.reset())
        for one in (env, local):
            one.set_init_state(np.full(2, 2.5))
        assert_same(env.step(np.ones(2))[:3], local.step(np.ones(2))[:3])


def test_a_bare_robosuite_env_is_seeded_and_batched(daemon):
    with daemon.make_vec(Arm, 2) as envs:
        first = envs.reset(seed=[1, 1])[0]
        assert first["prompt"] == ("lift", "lift") and first["image"].shape == (2, 4, 4, 3)
        assert_same(first["joints"][0], first["joints"][1])


def test_the_table_gives_spaces_as_data_or_as_they_are(daemon):
    observed = {"spaces": {"joints": {"shape": 2, "dtype": "float64"}, "image": {"shape": [4, 4, 3], "dtype": "uint8"}}}
    with daemon.make(
        {"factory": Arm, "observation_space": observed, "action_space": spaces.Discrete(3, start=1)}
    ) as env:
        assert (env.observation_space, env.action_space) == (spaces.Dict(OBSERVED), spaces.Discrete(3, start=1))


def test_an_env_that_tells_nothing_of_its_actions_gets_advice(daemon):
    class Mute:
        reset = step = staticmethod(lambda *_: np.zeros(1))

    with pytest.raises(simd_client.SpawnFailed, match=r'neither an action_space nor an action_spec.*"action_space"'):
        daemon.make(Mute)
    with pytest.raises(
        simd_client.SpawnFailed, match=r"table\.action_space: `low` has 2 numbers, and `shape` is \[3\]"
    ):
        daemon.make({"factory": Mute, "action_space": {"shape": 3, "low": [0, 1]}})


def test_render_quality_finds_the_model_inside_such_an_env(daemon):
    class Holder:
        def __init__(self):
            self.env = gymnasium.make("Hopper-v5")
            self.reset, self.step, self.action_spec = self.env.reset, self.env.step, (-np.ones(2), np.ones(2))
            self.env.unwrapped.model.mat_reflectance[:] = self.env.unwrapped.model.light_castshadow[:] = 1

        def shadows(self):
            return self.env.unwrapped.model.light_castshadow.tolist()

    with daemon.make({"factory": Holder, "render_quality": "fast"}) as env:
        assert env.shadows() and not any(env.shadows())
