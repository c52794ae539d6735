"""An env that is given as a callable is built and run as it would be locally, or the error says why not."""

import copy
import functools
import os
import pickle
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest

import simd_client
from simd.worker.building.trainer import TrainersCode
from simd.worker.faults import Unbuildable
from simd_client import SimdWarning, SpawnFailed
from simd_client.making.recipe import Member, Recipe
from tests.client.callables.unimportable import CONFIG as CONFIG
from tests.client.callables.unimportable import arms, assert_runs_alike, own
from tests.support.equality import assert_same


def test_objects_cross_whole_in_both_directions(daemon, transport):
    step = own.Arm.step
    with daemon.make(own.Arm, level=2, transport=transport) as env:
        assert type(env.action_space) is own.Even
        assert env.spec is None
        env.set_task(env.tasks[1])
        assert_same(env.reset(options={"phase": own.Phase.GRASP})[1]["task"], own.Arm().tasks[1])
        assert env.reset(options={"phase": own.Phase.GRASP})[1]["options"]["phase"] is own.Phase.GRASP
        assert env.contact == own.Contact(0.0)
        env.model.mass = 4.0
        assert env.step(own.Phase.REACH)[1] == 4.0
        with pytest.raises(own.Jammed) as caught:
            env.step(own.Phase.GRASP)
        assert isinstance(caught.value, simd_client.RemoteError)
        assert (caught.value.args, caught.value.torque) == (("joint 3",), own.Contact(2.5))
        assert type(env.see(lambda: own.Arm())) is own.Arm
    assert own.Arm.step is step


def test_a_constructors_exception_keeps_its_class(daemon):
    def build():
        raise own.Jammed(1, torque=2.0)

    with pytest.raises(own.Jammed, match="joint 1") as caught:
        daemon.make(build)
    assert isinstance(caught.value, SpawnFailed) and caught.value.torque == 2.0


def test_a_worker_sees_what_a_subprocess_would_but_the_operator_and_simd_win(daemon, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as Pole")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    variables = {"MINE": "trainer", "OPERATORS": "trainer", "MUJOCO_GL": "glfw", "OMP_NUM_THREADS": "9"}
    for name, value in {**variables, "CUDA_VISIBLE_DEVICES": "5", "PYTHONHASHSEED": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "only_here:Pole", 7.0))
    monkeypatch.setitem(gym.registry, "Arm-v0", gym.envs.registration.EnvSpec("Arm-v0", own.Arm))

    def build():
        env = gym.make("Mine-v0")
        env.seen = os.getcwd(), dict(os.environ), sys.flags.hash_randomization, type(gym.make("Arm-v0").unwrapped)
        return env

    with daemon.make(build) as env:
        cwd, environ, randomized, kind = env.seen
        assert env.spec == gym.make("Mine-v0").spec
    assert (cwd, randomized, kind) == (str(tmp_path), 0, own.Arm)
    assert [environ[name] for name in variables] == ["trainer", "operator", "disable", "9"]
    assert environ.get("CUDA_VISIBLE_DEVICES") != "5"
    assert environ["HOME"] == os.environ["HOME"]


@pytest.mark.parametrize("envs_per_process", [1, 2])
def test_each_env_keeps_its_callable_through_a_replay(daemon, transport, envs_per_process):
    keywords = {"transport": transport, "envs_per_process": envs_per_process, "on_crash": "replay"}
    with daemon.make_vec(arms(3), None, **keywords) as envs, pytest.warns(SimdWarning, match="exactly"):
        local = gym.vector.SyncVectorEnv(arms(3))
        assert_runs_alike(envs, local, between=lambda step: step == 3 and daemon.signal_worker(envs.instance_ids[2]))


def test_each_env_keeps_its_callable_in_a_new_instance_a_copy_and_a_fork(daemon):
    with daemon.make_vec(arms(3), 3, recycle_after_episodes=1, on_crash="truncate") as envs:
        envs.reset()
        daemon.admin.kill(envs.instance_ids[1])
        with pytest.warns(SimdWarning):
            assert envs.reset()[0][:, 0].tolist() == [0, 1, 2]
        with copy.deepcopy(envs) as twin:
            assert_runs_alike(twin, gym.vector.SyncVectorEnv(arms(3)), steps=2)
        if (child := os.fork()) == 0:
            try:
                os._exit(envs.reset()[0][:, 0].tolist() != [0, 1, 2])
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_callables_and_kwargs_follow_their_index_across_hosts(daemon, start_daemon):
    other = start_daemon(CONFIG, token=daemon.token)
    keywords = {"address": [daemon.address, other.address], "trust_daemon": True}
    with daemon.make_vec(own.Arm, 3, kwargs=[{"level": level} for level in range(3)], **keywords) as envs:
        assert other.admin.instances() and daemon.admin.instances()
        assert_runs_alike(envs, gym.vector.SyncVectorEnv(arms(3)))


def test_a_list_of_names_with_kwargs_and_wrappers_equals_local_envs(daemon):
    double = functools.partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)
    local = gym.vector.SyncVectorEnv([lambda g=g: double(gym.make("Pendulum-v1", g=g)) for g in (2.0, 1.0, 3.0)])
    names, kwargs = ["Pendulum-v1", "swing", "Pendulum-v1"], [{"g": 2.0}, {}, {"g": 3.0}]
    with daemon.make_vec(names, None, kwargs=kwargs, wrappers=[double]) as envs:
        assert_runs_alike(envs, local)
        with envs.get_attr("spec")[2].make() as single:
            assert_runs_alike(single, local.envs[2], steps=2)


def test_observation_modes_are_gymnasiums(daemon):
    def scaled(top):
        return lambda: gym.wrappers.RescaleObservation(gym.make("Pendulum-v1"), np.float32(0), np.float32(top))

    factories = [scaled(1), scaled(2)]
    with pytest.raises(RuntimeError, match='observation_mode="different"'):
        daemon.make_vec(factories, 2)
    local = gym.vector.SyncVectorEnv(factories, observation_mode="different")
    for mode in ("different", (local.observation_space, local.single_observation_space)):
        with daemon.make_vec(factories, 2, observation_mode=mode) as envs:
            assert envs.observation_space == pickle.loads(pickle.dumps(envs)).observation_space
            assert envs.observation_space == local.observation_space
            assert_runs_alike(envs, local, steps=2)


@pytest.mark.parametrize(
    "given", [{"wrappers": ["a"], "observation_mode": "rgb"}, {"kwargs": {"wrappers": [], "observation_mode": "same"}}]
)
def test_plain_data_under_the_new_names_still_reaches_an_env(reconfigure, tmp_path, given):
    (tmp_path / "takes.py").write_text(
        "import gymnasium\n"
        "def make(wrappers, observation_mode):\n"
        "    env = gymnasium.make('CartPole-v1')\n"
        "    env.given = {'wrappers': wrappers, 'observation_mode': observation_mode}\n"
        "    return env\n"
    )
    daemon = reconfigure({"envs": {"takes": {"factory": "takes:make", "path": str(tmp_path), "gl": "none"}}})
    with daemon.make_vec("takes", 1, **given) as envs:
        assert envs.get_attr("given") == (given.get("kwargs", given),)


def test_an_env_that_does_not_take_the_new_names_is_not_given_them(daemon):
    with daemon.make_vec("swing", 1, wrappers=[], observation_mode="different") as envs:
        assert envs.get_attr("g") == (1.0,)
    stored = Recipe("swing", ("",), (Member("swing", {"g": 2.0, "wrappers": []}),))
    stored.optional_kwargs = ("wrappers",)
    assert copy.deepcopy(stored).kwargs == {"g": 2.0}


def test_what_cannot_be_pickled_is_named_with_its_variable():
    logger = types.SimpleNamespace(files={"out": threading.Lock()})
    with pytest.raises(TypeError, match=r"the variable logger\.files\['out'\] is a _thread\.lock"):
        simd_client.make(lambda: own.Arm(logger))
    with pytest.raises(TypeError, match=r"the keyword level\.files\['out'\] is a _thread\.lock"):
        simd_client.make(own.Arm, level=logger)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: simd_client.make(own.Arm()), TypeError, "callable that returns it"),
        (lambda: simd_client.make([own.Arm]), TypeError, "only a vector env"),
        (lambda: simd_client.make_vec([]), ValueError, "at least 1"),
        (lambda: simd_client.make_vec([own.Arm], 2), ValueError, "1 envs was given for 2"),
        (lambda: simd_client.make_vec("swing", 2, kwargs=[{}, 3]), TypeError, "a dict for each env"),
        (lambda: simd_client.make("swing", wrappers=gym.Wrapper), TypeError, "a list of callables"),
        (lambda: simd_client.make(own.Arm, trust_daemon="no"), TypeError, "True or False"),
        (lambda: simd_client.Admin().spawn(own.Arm), TypeError, "takes a name"),
    ],
)
def test_bad_input_is_refused_before_any_daemon_is_asked(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_another_python_and_a_missing_module_are_named(daemon, monkeypatch):
    module = types.ModuleType("not_on_that_host")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(SpawnFailed, match=r"needs the module not_on_that_host, which \S+ on \S+ lacks"):
        daemon.make(lambda: module.Env())
    monkeypatch.setattr(simd_client.making.callables, "sys", types.SimpleNamespace(version_info=(3, 4), path=sys.path))
    with pytest.raises(SpawnFailed, match=r"comes from Python 3\.4, .* is Python 3\.\d+"):
        daemon.make(own.Arm)


@pytest.mark.parametrize(
    ("fields", "status", "text"),
    [
        ({"each": [{}, {}]}, 422, "2 entries"),
        ({"each": [{"factory": 1}]}, 422, "lacks"),
        ({"code": {"python": "3", "context": ""}}, 422, "needs a `lease`"),
        ({"code": {"variables": dict.fromkeys(map(str, range(10_001)))}}, 413, "10,001 entries"),
    ],
)
def test_a_request_whose_parts_disagree_is_refused(daemon, fields, status, text):
    answer = daemon.http("POST", "/v1/instances", json={"env": "swing", **fields})
    assert answer.status_code == status and text in answer.json()["detail"]


def test_a_worker_without_cloudpickle_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    monkeypatch.delitem(sys.modules, "simd_client.wire.pickling", raising=False)
    monkeypatch.delattr(simd_client.wire, "pickling", raising=False)
    with pytest.raises(Unbuildable, match="-m pip install cloudpickle"):
        TrainersCode({"code": {"python": "{}.{}".format(*sys.version_info)}})


def test_a_vector_env_may_mix_callables_and_names(daemon):
    with daemon.make_vec([lambda: gym.make("CartPole-v1"), "CartPole-v1"], 2) as envs:
        first, second = envs.reset(seed=[3, 3])[0]
        assert first.tolist() == second.tolist()
