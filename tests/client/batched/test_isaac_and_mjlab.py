"""Against stand-ins that follow those simulators' source."""

import batches
import gymnasium
import numpy as np
import pytest
import torch

import simd_client
from tests.client.batched.support import table
from tests.support.equality import assert_same


def test_a_mode_is_never_assumed(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="Give autoreset_mode"):
        simd_client.sb3.make_vec_env(table("MjlabStandIn"), 2, library="numpy", **daemon.keywords)


def test_once_it_is_declared_episodes_are_counted_rightly_and_bfloat16_actions_are_exact(daemon):
    local, returns = batches.MjlabStandIn(1), []
    with daemon.make_vec(table("MjlabStandIn"), 1, autoreset_mode="same_step") as envs:
        assert envs.single_observation_space == batches.IsaacStandIn.single_observation_space
        counted = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
        counted.reset(seed=0)
        for actions in torch.linspace(0.1, 0.9, 9).bfloat16().reshape(9, 1, 1):
            observations, *_, infos = counted.step(actions)
            assert_same(observations["policy"], local.step(actions)[0]["policy"].numpy())
            returns += infos["episode"]["r"].tolist() if "episode" in infos else []
    assert returns == [3, 3, 3]


def test_sb3_gets_last_observations_from_several_processes_and_from_a_lost_one(daemon):
    isaac = table("IsaacStandIn", autoreset_mode="same_step", kwargs={"compute_final_obs": True, "library": "numpy"})
    venv = simd_client.sb3.make_vec_env(isaac, 3, envs_per_process=2, on_crash="truncate", **daemon.keywords)

    def endings(last_action=0):
        infos = venv.step(np.array([[0], [0], [last_action]], np.float32))[3]
        ended = {index: info for index, info in enumerate(infos) if "terminal_observation" in info}
        return {
            index: (info["terminal_observation"]["policy"][0], info["episode"]["l"]) for index, info in ended.items()
        }

    venv.reset()
    assert [endings() for _ in range(5)] == [{}, {}, {0: (3, 3), 2: (3, 3)}, {1: (4, 4)}, {}]
    with pytest.warns(simd_client.SimdWarning):
        assert endings(100) == {0: (3, 3), 2: (2, 2)}
    venv.close()
