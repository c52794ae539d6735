"""Attributes, exceptions, specs and attaching: what trainers ask of a single env."""

import os
import pickle
import sys

import gymnasium
import numpy as np
import pytest

import simd_client
from simd_client import registry
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

CONFIG = {
    "envs": {
        "counter": {"factory": "probes:Counter", "kwargs": {"length": 50}},
        "two-threads": {"id": "probes:Arm-v0", "threads": 2},
        "CartPole": {"id": "CartPole-v1"},
    }
}


def episode_length(env):
    with env:
        env.reset(seed=0)
        return next(step for step in range(1, 1000) if any(env.step(env.action_space.sample())[2:4]))


def test_attributes_are_read_written_and_called_by_dotted_path(daemon, transport):
    with daemon.make("HalfCheetah-v5", transport=transport) as env:
        assert env.unwrapped is env and env.dt == 0.05 and env._max_episode_steps == 1000
        env.model.opt.gravity = np.array([0, 0, -1.0])
        assert list(env.get_wrapper_attr("model.opt.gravity")) == [0, 0, -1]
        assert env.control_cost(np.ones(6)) == pytest.approx(0.6)
        with pytest.raises(ValueError, match="read-only"):
            env.model.body_mass[:] = 0


def test_an_array_that_a_method_fills_is_filled_here_too(daemon):
    with daemon.make("counter") as env:
        screen = np.zeros((2, 3), np.uint8)
        env.fill(screen[1])
    assert screen.tolist() == [[0, 0, 0], [7, 7, 7]]


def test_set_wrapper_attr_reaches_the_simulator(daemon, transport):
    remote, local = daemon.make("Pendulum-v1", transport=transport), gymnasium.make("Pendulum-v1")
    with gymnasium.Wrapper(remote) as wrapped:
        for env in (wrapped, local):
            env.set_wrapper_attr("g", 1.0)
            env.reset(seed=0)
        assert_same(wrapped.step(np.zeros(1)), local.step(np.zeros(1)))


@pytest.mark.parametrize("used", [False, True])
def test_the_proxy_has_no_attribute_that_the_env_lacks(daemon, transport, used):
    with daemon.make("CartPole-v1", transport=transport) as env:
        if used:
            env.reset()
        for name in ("compute_reward", "num_envs", "autoreset_mode", "reward_space", "env", "__array__", "_nope"):
            assert not hasattr(env, name)
        assert env.simd_transport == (transport if used else None)


@pytest.mark.parametrize("path", ["step.__globals__", "state.__class__", "a..b"])
def test_paths_refuse_dunders(daemon, path):
    with daemon.make("CartPole-v1") as env, pytest.raises(AttributeError):
        env.reset()
        env.get_wrapper_attr(path)


def test_a_wrapper_that_draws_from_the_envs_generator_stays_in_step(daemon, transport):
    def run(env):
        with env:
            env.reset(seed=1)
            return [(env.unwrapped.np_random.integers(100), env.step(0)[0]) for _ in range(4)]

    assert_same(run(daemon.make("probes:Counter-v0", transport=transport)), run(gymnasium.make("probes:Counter-v0")))


def test_assigning_the_generator_reaches_the_env(daemon):
    with daemon.make("counter") as env:
        env.np_random = np.random.default_rng(4)
        assert env.reset()[0][1] == np.random.default_rng(4).random()


def test_an_envs_exception_arrives_whole_and_the_episode_goes_on(daemon, transport):
    with daemon.make("probes:Arm-v0", transport=transport) as env:
        env.reset()
        pid = env.pid()
        assert [env.step(0)[0][0] for _ in range(3)] == [1, 2, 3]
        with pytest.raises(ValueError, match=r"OutOfReach in instance \w+: .*no IK solution") as caught:
            env.step(9)
        assert (env.step(0)[0][0], env.pid()) == (4, pid)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, simd_client.RemoteError) and isinstance(error, ValueError)
        assert (error.remote_type, error.args) == ("OutOfReach", ("no IK solution", 9))
        assert 'probes.py", line' in error.remote_traceback


def test_a_missing_file_keeps_its_name(daemon):
    with daemon.make("probes:Arm-v0") as env, pytest.raises(FileNotFoundError) as caught:
        env.load("/no/such.xml")
    assert (caught.value.errno, caught.value.filename) == (2, "/no/such.xml")
    assert caught.value.args == (2, "No such file or directory")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_that_cannot_be_rebuilt_still_arrives(daemon):
    with daemon.make("probes:Arm-v0") as env, pytest.raises(simd_client.RemoteError, match="both joints") as caught:
        env.fail_twice()
    assert caught.value.remote_type == "ExceptionGroup" and "KeyError: 2" in caught.value.remote_traceback


def test_gymnasiums_own_errors_keep_their_type(daemon, transport):
    with daemon.make("CartPole-v1", transport=transport) as env, pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_what_cannot_be_sent_is_refused_and_harms_nothing(daemon, transport):
    with pytest.raises(TypeError, match=r"'policy'.*only plain data"):
        daemon.make("counter", policy=lambda: 0)
    with daemon.make("counter", transport=transport) as env:
        env.reset()
        for call in (lambda: env.step(object()), lambda: env.reset(options={"x": object()})):
            with pytest.raises(TypeError, match="cannot be sent"):
                call()
        assert env.step(0)[0][0] == 1


def test_keywords_reach_the_env_with_their_types(daemon):
    value = {"pair": (1, 2.0), 3: np.float32("inf"), "text": "é"}
    with daemon.make("counter", length=value) as env:
        assert_same(env.length, value)


def test_the_spec_makes_another_remote_env_with_one_time_limit(daemon):
    with daemon.make("Pendulum-v1") as env:
        spec = pickle.loads(pickle.dumps(env.spec))
        assert spec.max_episode_steps == 200 and daemon.token not in spec.to_json()
    assert isinstance((again := spec.make()).unwrapped, simd_client.RemoteEnv)
    assert episode_length(again) == 200
    assert episode_length(spec.make(max_episode_steps=300)) == 300
    assert episode_length(daemon.make("Pendulum-v1", max_episode_steps=250)) == 250
    assert episode_length(daemon.make("counter", max_episode_steps=7)) == 7


def test_an_id_alone_makes_remote_envs(daemon):
    daemon.python("""
import gymnasium
env = gymnasium.make("simd_client:simd/Pendulum-v1", max_episode_steps=300)
env.reset(seed=0)
assert [env.step([0.0])[3] for _ in range(300)] == [False] * 299 + [True]
assert env.unwrapped.instance_id
assert gymnasium.make("simd_client:simd/counter").unwrapped.length == 50
assert gymnasium.spec("simd/phys2d.CartPole-v1").kwargs["env"] == "phys2d/CartPole-v1"
envs = gymnasium.make_vec("simd_client:simd/Pendulum-v1", 2)
assert len(envs.instance_ids) == 2 and envs.get_attr("_max_episode_steps") == (200, 200)
""", SIMD_REGISTER="1")  # fmt: skip


def test_a_name_that_cannot_be_an_id_is_refused(daemon, monkeypatch):
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    assert registry.register("CartPole-v1", **daemon.keywords) == ["simd/CartPole-v1"]
    with pytest.raises(ValueError, match="'CartPole' cannot be registered"):
        registry.register("CartPole", **daemon.keywords)


def test_importing_the_client_needs_no_daemon_that_answers(daemon):
    code = """
import os, socket, gymnasium
silent = socket.create_server(("127.0.0.1", 0))
os.environ["SIMD_ADDRESS"] = "127.0.0.1:%d" % silent.getsockname()[1]
import sys, simd_client
assert "simd/CartPole-v1" in gymnasium.registry and "grpc" not in sys.modules
"""
    daemon.python(code, SIMD_REGISTER="1")


def test_client_wrappers_for_statistics_and_video_work(daemon):
    with gymnasium.wrappers.RecordEpisodeStatistics(daemon.make("counter", length=1, render_mode="rgb_array")) as env:
        env.reset()
        assert env.step(1)[4]["episode"]["r"] == 1
        assert env.metadata["render_fps"] == 10 and env.render().shape == (16, 16, 3)
    env.close()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        env.reset()


def test_instances_share_no_random_stream(daemon):
    with daemon.make_vec("counter", 4) as envs:
        draws = np.ravel(envs.call("draw_globals"))
    assert len(set(draws)) == 12


def test_workers_have_one_maths_thread_unless_the_config_says_otherwise(daemon):
    with daemon.make_vec("probes:Arm-v0", 8) as envs, daemon.make("two-threads") as env:
        assert envs.call("blas_threads") == (1,) * 8
        assert env.environ()["OMP_NUM_THREADS"] == "2"
        assert env.blas_threads() == min(2, daemon.admin.status()["cpus"])


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
def test_workers_get_the_operators_variables_and_none_that_the_daemon_set_for_itself(start_daemon, variable):
    with start_daemon(environ={variable: "2"}).make("probes:Counter-v0") as env:
        assert env.environ()["OPENBLAS_NUM_THREADS"] == "2"
        assert env.environ().get("GRPC_VERBOSITY") == os.environ.get("GRPC_VERBOSITY")


def test_a_worker_has_the_real_home_unless_it_asks_for_its_own(daemon):
    with daemon.make("counter") as env, daemon.make_vec({"id": "counter", "private_home": True}, 2) as envs:
        assert [env.environ().get(name) for name in ("TMPDIR", "HOME")] == [os.getenv("TMPDIR"), os.getenv("HOME")]
        assert len({environ[name] for environ in envs.call("environ") for name in ("TMPDIR", "HOME")}) == 4


def test_an_operators_instance_takes_one_client_at_a_time_and_outlives_each(daemon, transport):
    (instance,) = daemon.admin.spawn("counter", length=9)
    with simd_client.attach(instance["id"][:5], transport=transport, **daemon.keywords) as env:
        assert (env.instance_id, env.length, env.reset()[0][0]) == (instance["id"], 9, 0)
        with pytest.raises(simd_client.SpawnFailed, match="one client at a time"):
            simd_client.attach(instance["id"], transport=transport, **daemon.keywords)
    with simd_client.attach(instance["id"], transport=transport, **daemon.keywords) as env:
        assert env.resets == 1
        env.gain = 5.0
    with simd_client.attach(instance["id"], transport=transport, **daemon.keywords) as env:
        assert env.gain == 1.0, "the last client's changes must be gone"
    daemon.wait_for(instance["id"], state="ready")


def test_a_leased_instance_cannot_be_attached_by_another(daemon):
    with daemon.make("counter") as env:
        with pytest.raises(simd_client.SpawnFailed, match="in use"):
            simd_client.attach(env.instance_id, **daemon.keywords)
        assert env.reset()[0][0] == 0


def test_an_env_that_is_dropped_frees_its_instance(daemon, transport):
    daemon.make("counter", transport=transport).reset()
    wait_until(lambda: not daemon.admin.instances())
