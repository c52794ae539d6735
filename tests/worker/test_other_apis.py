"""dm_env, DreamerV3-style and PettingZoo envs, each against the same env run locally."""

import unittest

import numpy as np
import other_apis
import pytest
from dm_env import test_utils
from gymnasium import spaces
from pettingzoo.test import parallel_api_test

import simd_client
from tests.support.daemon import ENVS, ROOT, venv_python
from tests.support.equality import assert_same

CONFIG = {
    "envs": {
        **{name: {"factory": f"other_apis:{name}"} for name in ("control", "cliff", "DreamerCliff", "race")},
        "seen": {"factory": "other_apis:control", "pixels": True},
        "mamujoco": {"factory": "other_apis:mamujoco", "python": venv_python("fetch"), "path": [str(ENVS)]},
    }
}


class Conformance(test_utils.EnvironmentTestMixin):
    @pytest.fixture(autouse=True)
    def _daemon(self, daemon):
        self.daemon = daemon

    def make_object_under_test(self):
        return simd_client.dm.make(self.env, **self.daemon.keywords)


class TestDmControl(Conformance, unittest.TestCase):
    env = "control"


class TestGymnasiumAsDmEnv(Conformance, unittest.TestCase):
    env = "CartPole-v1"


@pytest.mark.parametrize(("name", "kwargs"), [("control", {"pixels": True}), ("cliff", {})])
def test_a_dm_env_gives_the_same_specs_and_time_steps(daemon, name, kwargs):
    local = getattr(other_apis, name)(**kwargs)
    with simd_client.dm.make(name, **kwargs, **daemon.keywords) as env:
        for spec in ("observation_spec", "action_spec", "reward_spec", "discount_spec"):
            assert repr(getattr(env, spec)()) == repr(getattr(local, spec)())
        last = True
        for index in range(14):
            action = local.action_spec().generate_value() + (index == 6)
            ours, theirs = env.step(action), local.reset() if last else local.step(action)
            last = theirs.last()
            assert ours.step_type is theirs.step_type
            assert_same(ours[1:], theirs[1:])


def test_dm_control_is_a_gymnasium_env_that_seeds_renders_and_has_its_attributes(daemon):
    with daemon.make("control", render_mode="rgb_array") as env:
        first, _ = env.reset(seed=3)
        assert first in env.observation_space and list(env.observation_space) == ["position", "velocity"]
        ends = [env.step(np.zeros(1))[2:4] for _ in range(10)]
        assert ends == [(False, False)] * 9 + [(False, True)]
        assert env.physics.time() == pytest.approx(0.1) and env.render().std() > 0
        assert_same(env.reset(seed=3)[0], first)
    with daemon.make_vec("control", 2) as envs:
        assert_same(envs.reset(seed=3)[0]["position"][0], first["position"])
    with simd_client.dm.make("seen", **daemon.keywords) as env:
        env.observation_spec().validate(env.reset().observation)


@pytest.mark.parametrize("name", ["cliff", "DreamerCliff"])
def test_truncation_and_termination_stay_apart_in_every_view(daemon, name):
    with daemon.make(name) as env:
        assert env.action_space == spaces.Discrete(2) and env.reset()[0] in env.observation_space
        assert [env.step(0)[2:4] for _ in range(3)][-1] == (False, True)
        env.reset()
        assert env.step(1)[2:4] == (True, False)
    with simd_client.dm.make(name, **daemon.keywords) as env:
        steps = [env.step(action) for action in (0, 0, 0, 0, 0, 1)]
        assert [step.discount == 0 for step in steps if step.last()] == [False, True]


def test_a_dreamer_env_comes_back_as_it_was(daemon):
    local, env = other_apis.DreamerCliff(), simd_client.dreamer.make("DreamerCliff", **daemon.keywords)
    assert env.act_space["action"] == (np.int32, (), 0, 2) and env.obs_space["count"].high == 4
    for reset, action in [(1, 0), (0, 0), (0, 0), (0, 0), (1, 0), (0, 1)]:
        expected = local.step({"reset": reset, "action": np.int32(action)})
        assert_same(env.step({"reset": reset, "action": action}), expected)
    assert env.gymnasium_env.reset()[1] == {"log/height": 5}
    env.close()


def test_a_gymnasium_env_has_a_dreamer_view(daemon):
    env = simd_client.dreamer.make("Pendulum-v1", max_episode_steps=2, seed=0, **daemon.keywords)
    steps = [env.step({"reset": False, "action": np.zeros(1, np.float32)}) for _ in range(4)]
    assert list(steps[0]) == list(env.obs_space) == ["vector", "reward", "is_first", "is_last", "is_terminal"]
    flags = [(step["is_first"], step["is_last"], step["is_terminal"]) for step in steps]
    assert flags == [(True, False, False), (False, False, False), (False, True, False), (True, False, False)]
    env.close()


def test_mamujoco_passes_pettingzoos_test_and_gives_the_same_data(daemon):
    code = """
import other_apis, simd_client
from pettingzoo.test import parallel_api_test
from tests.support.equality import assert_same
local, env = other_apis.mamujoco(), simd_client.pettingzoo.parallel_env("mamujoco")
assert_same(env.reset(seed=1), local.reset(seed=1))
for _ in range(20):
    actions = {agent: env.action_space(agent).sample() for agent in env.agents}
    assert_same(env.step(actions), local.step(actions))
assert_same(env.state(), local.state())
parallel_api_test(env, 1000)
"""
    assert "Passed" in daemon.python(code, venv_python("fetch"), PYTHONPATH=f"{ROOT}/clients:{ENVS}:{ROOT}")


def test_agents_leave_one_by_one(daemon, transport):
    local, env = other_apis.race(), simd_client.pettingzoo.parallel_env("race", transport=transport, **daemon.keywords)
    assert_same(env.reset(), local.reset())
    while local.agents:
        actions = dict.fromkeys(local.agents, 0)
        assert_same((env.step(actions), env.agents), (local.step(actions), local.agents))
    parallel_api_test(env)
    assert env.possible_agents == ["tortoise", "hare"] and env.metadata == local.metadata and env.time == 3
    env.close()


def test_a_time_limit_or_a_crash_truncates_every_agent(daemon):
    env = simd_client.pettingzoo.parallel_env("race", max_episode_steps=1, on_crash="truncate", **daemon.keywords)
    env.reset()
    assert env.step({"tortoise": 0, "hare": 0})[2:4] == (
        {"tortoise": False, "hare": True},
        {"tortoise": True, "hare": False},
    )
    env.reset()
    daemon.signal_worker(env.instance_id)
    with pytest.warns(simd_client.SimdWarning):
        _, _, terminations, truncations, infos = env.step({"tortoise": 0, "hare": 0})
    assert not any(terminations.values()) and all(truncations.values()) and not env.agents
    assert infos["hare"]["simd"]["reason"] == "crashed"
    env.close()


def test_envs_that_are_not_parallel_are_refused(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="turn-based"):
        daemon.make("race", turn_based=True)
    with pytest.raises(TypeError, match="not a PettingZoo ParallelEnv"):
        simd_client.pettingzoo.parallel_env("CartPole-v1", **daemon.keywords)
