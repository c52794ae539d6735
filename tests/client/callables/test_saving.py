"""Saved envs that hold callables."""

import os

import gymnasium as gym
import numpy as np
import pytest

import simd_client
from tests.client.callables.unimportable import CONFIG as CONFIG
from tests.client.callables.unimportable import Trap, arms, assert_runs_alike, own
from tests.support.equality import assert_same


def test_saved_callables_load_only_with_consent(daemon, tmp_path):
    factories = [lambda trap=Trap(tmp_path), level=level: own.Arm(level) for level in range(2)]  # noqa: B008
    local = gym.vector.SyncVectorEnv(arms(2))
    with daemon.make_vec(factories, 2, on_crash="replay") as envs:
        assert_runs_alike(envs, local, steps=3)
        data = simd_client.save(envs)
    loaders = os.listdir(tmp_path)
    with pytest.raises(simd_client.ReplayFailed, match="allow_pickle=True"):
        simd_client.load(data, **daemon.keywords)
    assert os.listdir(tmp_path) == loaders
    with simd_client.load(data, allow_pickle=True, **daemon.keywords) as envs:
        for _ in range(4):
            assert_same(envs.step(np.zeros(2, int)), local.step(np.zeros(2, int)))
    file = tmp_path / "saved"
    file.write_bytes(data)
    refused = daemon.cli("replay", file, "--index=1")
    assert refused.returncode == 1 and "--allow-pickle" in refused.stderr
    for where in ([], ["--foreground"]):
        replayed = daemon.cli("replay", file, "--index=1", "--allow-pickle", *where)
        assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_saved_wrappers_need_consent_and_saved_lists_of_data_do_not(daemon):
    with daemon.make("swing", wrappers=[gym.Wrapper], on_crash="replay") as env:
        env.reset()
        with pytest.raises(simd_client.ReplayFailed, match="allow_pickle=True"):
            simd_client.load(simd_client.save(env), **daemon.keywords)
    with daemon.make_vec(["swing", "Pendulum-v1"], 2, kwargs=[{}, {"g": 3.0}], on_crash="replay") as envs:
        envs.reset()
        with simd_client.load(simd_client.save(envs), **daemon.keywords) as loaded:
            assert loaded.get_attr("g") == (1.0, 3.0)


def test_a_scripts_classes_are_the_same_after_a_load_in_another_program(daemon, tmp_path):
    script = f"""
import enum, pathlib, gymnasium as gym, simd_client
file = pathlib.Path({str(tmp_path / "saved")!r})
class Move(enum.Enum):
    LEFT = 0
class Walk(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        class Made(enum.Enum):
            THERE = 1
        return 0, {{"made": Made.THERE}}
    def step(self, action):
        return int(action is Move.LEFT), 0.0, False, False, {{"move": Move.LEFT}}
if file.exists():
    env = simd_client.load(file.read_bytes(), allow_pickle=True)
else:
    env = simd_client.make(Walk, on_crash="replay")
    assert env.reset()[1]["made"].name == "THERE"
seen, *_, info = env.step(Move.LEFT)
print(seen, info["move"] is Move.LEFT)
file.write_bytes(simd_client.save(env))
"""
    assert [daemon.python(script), daemon.python(script)] == ["1 True\n"] * 2
