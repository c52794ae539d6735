"""Saved envs that hold callables."""

import dataclasses
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest

import simd_client
from simd_client.core.saving import Saved
from simd_client.wire.decoding import from_base64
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


def test_only_the_ids_that_an_env_used_are_stored_or_sent(daemon, monkeypatch):
    for name, kwargs in {"Early-v0": {"g": 2.0}, "Late-v0": {"g": 3.0}, "Other-v0": {"api_key": "hunter2"}}.items():
        spec = dataclasses.replace(gym.spec("Pendulum-v1"), id=name, kwargs=kwargs)
        monkeypatch.setitem(gym.registry, name, spec)

    class Switching(gym.Wrapper):
        def reset(self, **arguments):
            self.env = gym.make("Late-v0")
            return self.env.reset(**arguments)

    with daemon.make(lambda: Switching(gym.make("Early-v0")), on_crash="replay") as env:
        env.reset(seed=0)
        data, pickled = simd_client.save(env), pickle.dumps(env)
    with daemon.make("swing", wrappers=[gym.Wrapper], on_crash="replay") as env:
        context = env._simd_session.recipe.spawn_request(1)["code"]["context"]
        assert from_base64(context)["specs"] == Saved.from_bytes(simd_client.save(env)).extras["context"]["specs"] == []
    assert [name for name, _ in Saved.from_bytes(data).extras["context"]["specs"]] == ["Early-v0", "Late-v0"]
    assert b"hunter2" not in pickled
    monkeypatch.undo()
    with simd_client.load(data, allow_pickle=True, **daemon.keywords) as env:
        assert env.g == 3.0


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
