"""A batched simulator in simd against the same one in this process."""

import copy
import os

import batches
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from tests.client.batched.support import assert_same_run, table
from tests.support.daemon import ROOT, venv_python
from tests.support.equality import assert_same

CONFIG = {
    "envs": {
        "poles": {"id": "CartPole-v1", "batched": True},
        "pairs": table("cartpoles", envs_per_process=2),
    }
}


def test_thousands_of_envs_are_one_instance_with_the_simulators_own_data(daemon, transport):
    with daemon.make_vec("poles", 5000, transport=transport) as envs:
        local = gymnasium.make_vec("CartPole-v1", 5000)
        ended = assert_same_run(envs, local, 40)
        assert (envs.observation_space, envs.action_space) == (local.observation_space, local.action_space)
        assert envs.metadata == local.metadata
        (instance,) = daemon.admin.instances()
        assert ended > 1000
        assert (instance["batch_size"], instance["steps"]) == (5000, 200_000)
        assert envs.instance_ids == [instance["id"]] * 5000


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_vector_env_in_each_of_its_modes(daemon, mode):
    kwargs = {"max_num_frames_per_episode": 100}
    pong = {"id": "ale_py:ALE/Pong-v5", "batched": True, "kwargs": kwargs}
    with daemon.make_vec(pong, 2, autoreset_mode=mode) as envs:
        local = gymnasium.make_vec(pong["id"], 2, autoreset_mode=mode, **kwargs)
        assert envs.metadata["autoreset_mode"] is AutoresetMode(mode)
        assert assert_same_run(envs, local, 40, without=("final_obs",) * (mode == "SameStep"))
        options = {"reset_mask": np.array([False, True])}
        assert_same(envs.reset(seed=1, options=options), local.reset(seed=1, options=options))


def test_joined_infos_mark_only_the_envs_that_ended(daemon):
    breakout = {"id": "ale_py:ALE/Breakout-v5", "batched": True, "kwargs": {"episodic_life": True}}
    with daemon.make_vec(breakout, 4, autoreset_mode="same_step", envs_per_process=2) as envs:
        envs.reset(seed=0)
        endings = set()
        for actions in np.random.default_rng(0).integers(4, size=(120, 4)):
            *_, terminated, truncated, infos = envs.step(actions)
            assert_same(infos.get("_final_obs", np.zeros(4, bool)), terminated | truncated)
            endings.add(np.count_nonzero(terminated))
        assert 1 in endings


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_several_processes_give_what_one_would(daemon, mode):
    with daemon.make_vec("pairs", 5, autoreset_mode=mode) as envs:
        assert sorted(instance["batch_size"] for instance in daemon.admin.instances()) == [1, 2, 2]
        local = batches.cartpoles(5, mode)
        assert assert_same_run(envs, local, 60) > 5
        mask, seeds = np.array([True, False, False, False, True]), [9, 8, 7, 6, 5]
        assert_same(*(one.reset(seed=seeds, options={"reset_mask": mask}) for one in (envs, local)))
        envs.set_attr("gravity", [1.0, 2.0, 3.0, 4.0, 5.0])
        assert envs.get_attr("gravity") == (1.0, 2.0, 3.0, 4.0, 5.0)


def test_no_two_processes_get_the_same_seeds(daemon):
    with daemon.make_vec(table("Clocks"), 3, envs_per_process=1) as envs:
        for seed in (None, 0):
            assert len(np.unique(envs.reset(seed=seed)[0]["noise"])) == 6
        assert_same(envs.step([0, 0, 0])[4], {"log": {"mean": np.full(3, 0.5)}})


def test_each_process_has_its_own_programs(daemon):
    programs = [{"command": ["sleep", "600"]}]
    with daemon.make_vec(table("Clocks", processes=programs), 4, envs_per_process=2) as envs:
        envs.reset()
        assert envs.step([0] * 4)[0]["time"].tolist() == [1] * 4
        assert [process.name() for process in daemon.processes()].count("sleep") == 2


def test_torch_gets_tensors_and_the_trainer_arrays(daemon):
    import torch

    local, actions = batches.TorchPoints(4, seed=5), np.full((4, 2), 0.4, np.float32)
    with daemon.make_vec(table("TorchPoints"), 4, seed=5) as envs:
        assert envs.autoreset_mode is AutoresetMode.SAME_STEP
        assert_same(envs.reset()[0], {"policy": local.reset()[0]["policy"].numpy()})
        for given in [actions, torch.from_numpy(actions)] * 4:
            observations, *outcome, infos = local.step(torch.from_numpy(actions))
            expected = (
                {"policy": observations["policy"].detach().numpy()},
                *(one.detach().numpy() for one in outcome),
                {"log": {"far": infos["log"]["far"].detach().numpy()}},
            )
            assert_same(envs.step(given), expected)
        envs.set_attr("speed", np.zeros(1, np.float32))
        assert envs.call("speed.numel") == (1,) * 4


def test_a_worker_keeps_jax_from_taking_the_card_unless_asked(daemon):
    def build(num_envs):
        envs = batches.Clocks(num_envs)
        envs.preallocates = os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
        return envs

    for environment, expected in (({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true")):
        with daemon.make_vec({"factory": build, "batched": True, "environment": environment}, 1) as envs:
            assert envs.get_attr("preallocates") == (expected,)


def test_a_callable_with_vector_wrappers_and_its_copy(daemon):
    def build(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    wrapper = gymnasium.wrappers.vector.NormalizeReward
    with daemon.make_vec({"factory": build, "batched": True}, 8, wrappers=[wrapper]) as envs:
        assert assert_same_run(envs, wrapper(build(8)), 40)
        with copy.deepcopy(envs) as twin:
            assert assert_same_run(twin, wrapper(build(8)), 40)


def test_first_ready_takes_whole_processes(daemon):
    with daemon.make_vec("pairs", 4) as envs:
        expected = batches.cartpoles(4).reset(seed=0)[0]
        envs.async_reset(seed=0)
        with pytest.raises(ValueError, match="ready together"):
            envs.recv(1)
        observations, rewards, *_, ids = envs.recv(2)
        assert_same((observations, rewards), (expected[ids], np.zeros(2)))
        with pytest.raises(ValueError, match="all 2 envs of a process"):
            envs.send([0], ids[:1])
        envs.send([0, 1], ids)
        _, rewards, *_, everyone = envs.recv()
        assert_same(rewards == 1, np.isin(everyone, ids))


def test_gymnasium_029_on_either_side(daemon):
    old = venv_python("old")
    with daemon.make_vec({"id": "CartPole-v1", "batched": True, "python": str(old)}, 3) as envs:
        assert envs.autoreset_mode is AutoresetMode.SAME_STEP
        assert envs.reset(seed=0)[0].shape == (3, 4)
    code = """
import numpy as np, simd_client
with simd_client.make_vec("pairs", 3) as envs:
    envs.reset(seed=0)
    print(envs.autoreset_mode.value, envs.step(np.ones(3, int))[1].tolist())
"""
    assert "NextStep [1.0, 1.0, 1.0]" in str(daemon.python(code, old, PYTHONPATH=str(ROOT / "clients")))
