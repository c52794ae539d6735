"""A table in place of a config file's entry."""

import pickle

import gymnasium
import numpy as np
import probes
import pytest

import simd_client
from tests.support.daemon import venv_python
from tests.support.equality import assert_same

LAB = """
import os, sys, gymnasium
def make(**kwargs):
    env = gymnasium.make("MountainCar-v0")
    env.unwrapped.facts = {"python": list(sys.version_info[:2]), "cwd": os.getcwd(), **kwargs}
    return env
"""


@pytest.fixture
def lab(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mylab.py").write_text(LAB)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def episode(env, steps=20):
    env.action_space.seed(0)
    return [env.reset(seed=0), *(env.step(env.action_space.sample()) for _ in range(steps))]


def test_a_table_gives_what_the_same_entry_in_a_config_gives(daemon, reconfigure, transport):
    table = {"id": "Pendulum-v1", "kwargs": {"g": 1.6}, "action_repeat": 2, "wrappers": "gymnasium.wrappers:ClipAction"}
    reconfigure({"envs": {"moon": table}})
    with daemon.make("moon") as named, daemon.make(table, transport=transport) as given:
        assert_same(episode(given), episode(named))
        assert daemon.admin.instance(given.instance_id)["env"] == "Pendulum-v1"
        with given.spec.make() as again:
            assert_same(episode(again), episode(named))


def test_a_table_whose_id_is_a_configured_name_starts_from_that_entry_within_its_limits(daemon, reconfigure):
    reconfigure({"envs": {"short": {"factory": "probes:Counter", "kwargs": {"length": 2}, "memory_limit": "1GB"}}})
    with pytest.warns(simd_client.SimdWarning, match="would loosen"):
        env = daemon.make({"id": "short", "kwargs": {"step_seconds": 0.001}, "memory_limit": "2GB"})
    with env:
        assert (env.length, env.step_seconds) == (2, 0.001)


def test_plain_data_crosses_python_versions_and_paths_are_the_trainers(daemon, lab):
    (lab / "venv").symlink_to(venv_python("old").removesuffix("/bin/python"))
    table = {"factory": "mylab:make", "python": "venv/bin/python", "path": "code", "kwargs": {"a": 1, "b": 2}}
    with daemon.make(table, b=3) as env:
        assert dict(env.facts) == {"python": [3, 8], "cwd": str(lab), "a": 1, "b": 3}
        assert_same(episode(env), episode(gymnasium.make("MountainCar-v0")))


def test_a_module_beside_the_script_needs_no_path_and_kwargs_keep_their_types(daemon, lab, monkeypatch):
    monkeypatch.syspath_prepend(lab / "code")
    with daemon.make({"factory": "mylab:make", "kwargs": {"size": (3, 4), "goal": np.ones(2)}}) as env:
        assert env.facts["size"] == (3, 4) and env.facts["goal"].tolist() == [1, 1]


def test_the_factory_may_be_a_callable_and_keywords_win(daemon):
    table = {"factory": lambda length, **_: probes.Counter(length), "kwargs": {"length": 2}, "action_repeat": 2}
    with daemon.make(table) as short, daemon.make(table, length=4) as longer:
        assert [result[2] for result in episode(short, 1)[1:] + episode(longer, 2)[1:]] == [True, False, True]
        with pickle.loads(pickle.dumps(longer)) as copy:
            assert_same(episode(copy, 2), episode(longer, 2))


def test_a_vector_env_takes_a_table_for_each_env_and_loads_them_again(daemon):
    tables = [{"id": "Pendulum-v1", "kwargs": {"g": g}} for g in (1.6, 9.8, 1.6)]
    local = gymnasium.vector.SyncVectorEnv([lambda g=g: gymnasium.make("Pendulum-v1", g=g) for g in (1.6, 9.8, 1.6)])
    with daemon.make_vec(tables, 3, on_crash="replay") as envs:
        assert_same(episode(envs), episode(local))
        with simd_client.load(simd_client.save(envs), **daemon.keywords) as loaded:
            assert_same(loaded.step(np.ones((3, 1), np.float32)), local.step(np.ones((3, 1), np.float32)))


def test_a_saved_table_finds_its_module_in_a_program_that_lacks_that_folder(daemon, tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        with daemon.make({"factory": "beside_the_script:CartPoleEnv"}, on_crash="replay") as env:
            env.reset(seed=0)
            data, expected = simd_client.save(env), env.step(0)
    with simd_client.load(data, allow_pickle=True, **daemon.keywords) as env:
        assert env.step(0)[0].tolist() == expected[0].tolist()


def test_a_tables_key_as_a_keyword_gets_advice(daemon):
    with pytest.raises(simd_client.SpawnFailed, match="For simd's own action_chunk, give the env as a table"):
        daemon.make("CartPole-v1", action_chunk=8)


def test_a_saved_table_that_names_a_function_needs_consent(daemon):
    with daemon.make({"factory": "probes:Counter"}, on_crash="replay") as env:
        env.reset(seed=0)
        saved = simd_client.save(env)
        with pytest.raises(simd_client.ReplayFailed, match="allow_pickle"):
            simd_client.load(saved, **daemon.keywords)
        with simd_client.load(saved, allow_pickle=True, **daemon.keywords) as loaded:
            assert_same(loaded.step(0), env.step(0))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"id": "CartPole-v1", "pixel": True}, "table.pixel: unknown key; did you mean 'pixels'"),
        ({"id": "CartPole-v1", "step_timeout": "soon"}, "table.step_timeout: .*soon"),
        ({"id": "CartPole-v1", "kwargs": 3}, "table.kwargs: "),
        ({"id": "CartPole-v1", "factory": dict}, "give either `id`"),
        ({}, "give either `id`"),
        ({"simulator": "carla"}, "'carla' is not one of gym"),
        ({"id": "CartPole-v1", "python": "no/python"}, "no/python does not exist"),
    ],
)
def test_a_bad_table_gets_the_configs_own_error(daemon, table, message):
    with pytest.raises(simd_client.SpawnFailed, match=message):
        daemon.make(table)


def test_what_no_config_could_hold_is_named(daemon):
    with pytest.raises(TypeError, match=r"wrappers holds .* keyword wrappers="):
        daemon.make({"id": "CartPole-v1", "wrappers": [lambda env: env]})


def test_the_operators_limits_bind_a_table_and_restrict_refuses_it(daemon, reconfigure):
    reconfigure({"defaults": {"memory_limit": "2GB"}})
    with pytest.warns(simd_client.SimdWarning, match="would loosen the operator's limit"):
        loose = daemon.make({"id": "CartPole-v1", "memory_limit": "9GB"})
    with loose, daemon.make({"id": "CartPole-v1", "memory_limit": "1GB"}) as tight:
        limits = [daemon.admin.instance(env.instance_id)["memory_limit_bytes"] for env in (loose, tight)]
        assert limits == [2 * 10**9, 10**9]
    reconfigure({"restrict": True, "envs": {"CartPole-v1": {"id": "CartPole-v1"}}})
    with pytest.raises(simd_client.SimdError, match="no table"):
        daemon.make({"id": "CartPole-v1"})
