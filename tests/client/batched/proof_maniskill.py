"""ManiSkill on the CPU, where a scene holds one env, against the same scenes in the trainer's process."""

import os

import numpy as np
import pytest

import simd_client
from tests.support.daemon import ROOT, venv_python

pytestmark = pytest.mark.timeout(600)
# It needs Vulkan even for states.
VULKAN = {"VK_ICD_FILENAMES": ":".join(map(str, ROOT.glob(".venvs/lavapipe/share/vulkan/icd.d/lvp_icd*.json")))}
if not VULKAN["VK_ICD_FILENAMES"]:
    pytest.skip("conda-forge's Vulkan driver needs micromamba or conda", allow_module_level=True)
PRELUDE = f"""
import gymnasium, mani_skill.envs, numpy as np, simd_client, sys, torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from simd_client.wire.trees import to_numpy
from tests.support.equality import assert_same
BATCH = {{"batched": True, "python": sys.executable, "environment": {VULKAN!r}, "envs_per_process": 1}}
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (25, 2, 8)).astype(np.float32)

def bare(num_envs):
    import gymnasium, mani_skill.envs
    return gymnasium.make("PickCube-v1", num_envs=num_envs, max_episode_steps=10, enhanced_determinism=True)

def wrapped(num_envs):
    return ManiSkillVectorEnv(bare(num_envs), record_metrics=True)
"""


@pytest.fixture
def run(daemon):
    path = f"{ROOT / 'clients'}:{ROOT}"
    return lambda code: daemon.python(PRELUDE + code, venv_python("maniskill"), 550, PYTHONPATH=path, **VULKAN)


def test_its_vector_env_gives_its_own_data_and_infos(run):
    run("""
with simd_client.make_vec({**BATCH, "factory": wrapped}, 1) as envs:
    local, ended = wrapped(1), 0
    assert_same(envs.reset(seed=3), to_numpy(local.reset(seed=3)))
    for actions in ACTIONS[:, :1]:
        assert_same(found := envs.step(actions), to_numpy(local.step(torch.from_numpy(actions))))
        ended += "final_observation" in found[4]
    assert ended == 2
    expected = to_numpy(local.reset(options={"env_idx": torch.tensor([0])}))
    assert_same(envs.reset(options={"reset_mask": np.ones(1, bool)}), expected)
""")


def test_by_its_id_in_two_processes_with_env_idx_and_a_kill(run):
    run("""
import os
kwargs = {"max_episode_steps": 10, "enhanced_determinism": True}
table = {**BATCH, "id": "mani_skill.envs:PickCube-v1", "kwargs": kwargs}
with simd_client.make_vec(table, 2, on_crash="truncate") as envs:
    scenes = [wrapped(1), wrapped(1)]
    joined = lambda results, member: np.concatenate([to_numpy(one[member]) for one in results])
    assert_same(envs.reset(seed=3)[0], joined([one.reset(seed=3 + index) for index, one in enumerate(scenes)], 0))
    for count, actions in enumerate(ACTIONS):
        found = envs.step(actions)
        expected = [one.step(torch.from_numpy(own[None])) for one, own in zip(scenes, actions)]
        assert_same(found[:4], tuple(joined(expected, member) for member in range(4)))
        assert_same(found[4].get("_final_observation", np.zeros(2, bool)), found[3])
        if count == 2:
            observations = envs.reset(options={"env_idx": torch.tensor([1])})[0]
            assert_same(observations, joined([expected[0], scenes[1].reset()], 0))
    os.kill(simd_client.Admin().instance(envs.instance_ids[0])["pid"], 9)
    *_, truncated, infos = envs.step(actions)
    assert truncated.tolist() == infos["_final_observation"].tolist() == [True, False] and "final_obs" not in infos
    assert_same(infos["final_observation"][0], found[0][0])
""")


def test_a_bare_env_is_refused_until_it_is_declared_and_so_is_a_vector_env_that_only_claims_to_reset(run):
    run("""
from unittest import TestCase
with TestCase().assertRaisesRegex(simd_client.SpawnFailed, "Give autoreset_mode"):
    simd_client.make_vec({**BATCH, "factory": bare}, 1)
with simd_client.make_vec({**BATCH, "factory": bare}, 1, "disabled") as envs:
    envs.reset(seed=0)
    assert [envs.step(actions[:1])[3][0] for actions in ACTIONS[:10]] == [False] * 9 + [True]
    assert envs.reset(options={"reset_mask": np.ones(1, bool)})[1]["elapsed_steps"] == 0
manual = lambda num_envs: ManiSkillVectorEnv(bare(num_envs), auto_reset=False)
with TestCase().assertRaisesRegex(ValueError, 'mode is "disabled"'):
    simd_client.make_vec({**BATCH, "factory": manual}, 1, "same_step")
""")


def test_ppo_trains_through_a_kill(daemon):
    from stable_baselines3 import PPO

    table = {"id": "mani_skill.envs:PickCube-v1", "batched": True, "python": venv_python("maniskill")}
    keywords = {"envs_per_process": 1, "on_crash": "truncate", **daemon.keywords}
    venv = simd_client.sb3.make_vec_env({**table, "environment": VULKAN}, 2, seed=0, **keywords)
    model = PPO("MlpPolicy", venv, n_steps=60, batch_size=60, seed=0).learn(120)
    os.kill(daemon.admin.instance(venv.instance_ids[1])["pid"], 9)
    with pytest.warns(simd_client.SimdWarning, match="truncated"):
        model.learn(120, reset_num_timesteps=False)
    assert [episode["l"] for episode in model.ep_info_buffer] == [50, 50, 10, 50, 50]
    assert np.isfinite(model.rollout_buffer.returns).all()
    venv.close()
