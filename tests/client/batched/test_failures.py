"""What a batch does when a process is lost, and what it refuses."""

import numpy as np
import pytest
from batches import CRASH, GROW, HANG, RAISE, SLOW

import simd_client
from simd_client import SimdWarning, SpawnFailed
from tests.client.batched.support import table
from tests.support.equality import assert_same

CONFIG = {"envs": {"poles": {"id": "CartPole-v1", "batched": True}}}
LATER_TWO = np.array([False, False, True, True])


@pytest.mark.parametrize(
    ("action", "error", "limits"),
    [
        (CRASH, simd_client.SimulatorCrashed, {"transport": "grpc"}),
        (HANG, simd_client.SimulatorTimeout, {"step_timeout": 1}),
        (GROW, simd_client.MemoryLimitExceeded, {"memory_limit": "300MB"}),
    ],
)
def test_a_lost_process_takes_only_its_own_rows(daemon, action, error, limits):
    with daemon.make_vec(table("Clocks"), 4, envs_per_process=2, **limits) as envs:
        envs.reset(seed=0)
        envs.step([0] * 4)
        with pytest.raises(error) as caught:
            envs.step([0, 0, 0, action])
        assert caught.value.indices == [2, 3]
        assert caught.value.results[0]["time"].tolist() == [2, 2, 1, 1]
        assert_same(caught.value.results[3], LATER_TWO)
        assert envs.step([0] * 4)[0]["time"].tolist() == [3, 3, 0, 0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_truncation_follows_the_simulators_mode_and_writes_last(daemon, mode):
    with daemon.make_vec(table("Clocks"), 4, envs_per_process=2, on_crash="truncate", mode=mode) as envs:
        envs.reset(seed=0)
        envs.set_attr("gain", 7)
        last = envs.step([0] * 4)[0]
        with pytest.warns(SimdWarning, match="truncated"):
            observations, rewards, _, truncated, infos = envs.step([0, 0, CRASH, 0])
        assert_same((rewards, truncated), (np.array([7, 7, 0, 0], np.float32), LATER_TWO))
        told = infos["final_info"] if mode == "SameStep" else infos
        assert_same(told["_simd"], LATER_TWO)
        assert told["simd"]["reason"].tolist() == [None, None, "crashed", "crashed"]
        if mode == "SameStep":
            assert_same(infos["final_obs"][3]["noise"], last["noise"][3])
        else:
            assert_same(observations["noise"][2:], last["noise"][2:])
            after = envs.step([0] * 4) if mode == "NextStep" else envs.reset(options={"reset_mask": truncated})
            observations = after[0]
        assert observations["time"][2:].tolist() == [0, 0]
        assert envs.step([0] * 4)[1].tolist() == [7] * 4


def test_only_the_first_step_may_take_as_long_as_a_start(daemon):
    with daemon.make_vec(table("Clocks"), 1, step_timeout=0.3) as envs:
        envs.reset()
        envs.step([SLOW])
        with pytest.raises(simd_client.SimulatorTimeout, match="step_timeout"):
            envs.step([HANG])
        envs.reset()
        envs.step([SLOW])
    with daemon.make_vec(table("Clocks"), 1, step_timeout=0.3, start_timeout=2) as envs:  # Its template is warm.
        envs.reset()
        with pytest.raises(simd_client.SimulatorTimeout, match="start_timeout of 2 s"):
            envs.step([HANG])


def test_a_partial_reset_needs_a_declaration_and_is_checked(daemon):
    options = {"reset_mask": np.array([True, False, False, False])}
    for env, error, reason in (
        (table("counted_cartpoles"), ValueError, "cannot reset only some"),
        (table("Clocks", kwargs={"mode": "Disabled"}), ValueError, "cannot reset only some"),
        (table("Clocks", kwargs={"reset_mask": True}), RuntimeError, "changed the observations of 3 others"),
    ):
        with daemon.make_vec(env, 4) as envs:
            envs.reset(seed=0)
            envs.step(np.zeros(4, int))
            with pytest.raises(error, match=reason):
                envs.reset(options=options)


def test_options_that_index_envs_do_not_go_to_every_process(daemon):
    with daemon.make_vec(table("Clocks"), 4, envs_per_process=2) as envs:
        for options in ({"env_idx": [1]}, {"states": {"pose": np.zeros((4, 7))}}):
            with pytest.raises(ValueError, match="seems to index envs"):
                envs.reset(options=options)
        envs.reset(options=[{"goal": [0, 1, 2]} for _ in range(4)])
        envs.async_reset(options={"states": np.zeros((2, 7))}, ids=[2, 3])
        assert envs.recv()[-1].tolist() == [2, 3]


def test_an_exception_or_a_mistake_costs_no_episode(daemon):
    with daemon.make_vec(table("Clocks"), 2) as envs:
        envs.reset(seed=0)
        with pytest.raises(simd_client.RemoteError, match="a bad action") as caught:
            envs.step([RAISE, 0])
        assert caught.value.indices == [0, 1]
        with pytest.raises(ValueError, match="3 actions were given for 2 envs"):
            envs.step([0, 0, 0])
        with pytest.raises(ValueError, match="one 'gain' for all"):
            envs.set_attr("gain", [1, 2])
        with pytest.raises(ValueError, match="cannot reset only some"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        with pytest.raises(ValueError, match="one dict of options"):
            envs.reset(options=[{"map": np.arange(2000) == cell} for cell in (1000, 1001)])
        with pytest.raises(simd_client.ReplayFailed, match="is batched"):
            simd_client.save(envs)
        assert envs.step([0, 0])[0]["time"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("env", "keywords", "error", "reason"),
    [
        ("poles", {"on_crash": "replay"}, ValueError, "cannot replay one"),
        ("poles", {"autoreset_mode": "same_step"}, ValueError, 'mode is "next_step"'),
        (table("Clocks", autoreset_mode="same_step"), {}, ValueError, 'mode is "next_step", and it lacks "same_step"'),
        ({"id": "CartPole-v1", "autoreset_mode": "same_step"}, {}, SpawnFailed, "declares a `batched`"),
        ("poles", {"recycle_after_episodes": 3}, SpawnFailed, "never all end at once"),
        ("poles", {"kwargs": [{}, {}]}, ValueError, "no list"),
        (table("Clocks", action_chunk=4), {}, SpawnFailed, "`action_chunk` works on one env"),
        ({"id": "Pendulum-v1", "batched": True}, {}, SpawnFailed, "no vector entry point"),
        ({"factory": "builtins:dict", "batched": True}, {}, SpawnFailed, "needs a vector env"),
    ],
)
def test_what_a_batch_cannot_do_is_refused_with_the_reason(daemon, env, keywords, error, reason):
    with pytest.raises(error, match=reason):
        daemon.make_vec(env, 2, **keywords)
    assert daemon.admin.instances() == []


def test_only_a_vector_env_can_drive_a_batch(daemon, tmp_path):
    with pytest.raises(SpawnFailed, match="steps many envs at once"):
        daemon.make("poles")
    with pytest.raises(ValueError, match="evaluate cannot use it"):
        simd_client.evaluate(lambda observations: 0, ["poles"], episodes=1, address=daemon.address, token=daemon.token)
