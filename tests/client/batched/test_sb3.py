import gymnasium
import numpy as np
import pytest
from batches import CRASH
from stable_baselines3.common.env_util import make_vec_env

import simd_client
from tests.client.batched.support import table
from tests.support.equality import assert_same


def remote(daemon, env, count, **keywords):
    return simd_client.sb3.make_vec_env(env, count, seed=4, address=daemon.address, token=daemon.token, **keywords)


@pytest.mark.parametrize("mode", [None, "NextStep", "Disabled"])
def test_it_equals_a_dummy_vec_env_whatever_the_simulators_mode(daemon, mode):
    kwargs = {"autoreset_mode": mode} if mode else {}
    venv = remote(daemon, table("cartpoles", kwargs=kwargs), 3, envs_per_process=2)
    local, episodes = make_vec_env(lambda: gymnasium.make("CartPole-v1"), 3, seed=4), 0
    assert_same(venv.reset(), local.reset())
    for actions in np.random.default_rng(0).integers(2, size=(80, 3)):
        got, expected = venv.step(actions), local.step(actions)
        for info in (*got[3], *expected[3]):
            episodes += info.get("episode", {}).pop("t", None) is not None
        assert_same(got[:3], expected[:3])
        assert_same(*([dict(sorted(info.items())) for info in one[3]] for one in (got, expected)))
    assert episodes > 10
    venv.close()


def test_a_crash_truncates_its_processs_episodes(daemon):
    venv = remote(daemon, table("Clocks", kwargs={"mode": "SameStep"}), 2, on_crash="truncate")
    venv.reset()
    venv.step(np.array([0, 0]))
    assert venv.get_attr("_observe")[1]()["time"].tolist() == [1, 1]
    assert (venv.get_attr("gain"), venv.has_attr("reset"), venv.has_attr("lacking")) == ([1, 1], True, False)
    with pytest.warns(simd_client.SimdWarning):
        observations, _, dones, infos = venv.step(np.array([CRASH, 0]))
    assert (observations["time"].tolist(), dones.tolist()) == ([0, 0], [True, True])
    assert (infos[1]["terminal_observation"]["time"], infos[1]["episode"]["l"]) == (1, 1)
    assert (infos[1]["TimeLimit.truncated"], infos[1]["simd"]["reason"]) == (True, "crashed")
    venv.close()


@pytest.mark.parametrize("env", [table("counted_cartpoles"), table("Clocks", kwargs={"mode": "Disabled"})])
def test_a_simulator_that_cannot_reset_one_env_in_the_same_step_is_refused(daemon, env):
    with pytest.raises(ValueError, match="no reset_mask"):
        remote(daemon, env, 2)
    remote(daemon, env, 2, envs_per_process=1).close()


def test_a_mode_that_the_simulator_lacks_is_refused(daemon):
    with pytest.raises(ValueError, match='mode is "same_step", and it lacks "next_step"'):
        remote(daemon, table("counters"), 2, autoreset_mode="next_step")
