"""Each mistake gets an error that names its cause, and harms no other instance."""

import socket
import sys

import pytest

import simd_client
from tests.support.daemon import venv_python

CONFIG = {
    "envs": {
        "fetch-push": {"id": "CartPole-v1"},
        "no-python": {"id": "CartPole-v1", "python": "/no/such/python"},
        "no-factory": {"factory": "probes:Nothing"},
        "counter": {"factory": "probes:Counter"},
        "no-env": {"factory": "builtins:dict"},
        "no-gl": {"id": "Reacher-v5", "gl": "none"},
        "osmesa": {"id": "Reacher-v5", "gl": "osmesa", "kwargs": {"render_mode": "rgb_array"}},
        "broken-egl": {"id": "Reacher-v5", "environment": {"__EGL_VENDOR_LIBRARY_FILENAMES": "/none"}},
        "forced-egl": {"id": "Reacher-v5", "gl": "egl", "environment": {"__EGL_VENDOR_LIBRARY_FILENAMES": "/none"}},
    }
}


@pytest.fixture
def bystander(daemon):
    with daemon.make("probes:Counter-v0") as env:
        env.reset()
        yield
        assert env.step(0)[0][0] == 1


@pytest.mark.parametrize(
    ("env", "kwargs", "also", "message"),
    [
        ("HalfCheeta-v5", {}, None, "Did you mean HalfCheetah-v5"),
        ("fetch_push", {}, None, "Did you mean fetch-push"),
        ("CartPole-v9", {}, None, "Did you mean CartPole-v"),
        ("not an id!", {}, None, "Malformed environment ID"),
        ("CartPole-v1", {"gravty": 1}, TypeError, "unexpected keyword argument 'gravty'"),
        ("probes:Picky-v0", {"colour": "teal"}, KeyError, r'(?s)no such colour: teal.*probes.py", line \d+'),
        ("Box2D:LunarLander-v3", {}, ImportError, rf"{sys.executable} -m pip install .gymnasium\[box2d"),
        ("no-python", {}, None, "/no/such/python does not exist"),
        ("no-factory", {}, None, "probes:Nothing does not exist"),
        ("no-env", {}, None, "returned a dict"),
        ("forced-egl", {}, None, "forces a GL backend that does not work.*apt-get install"),
    ],
)
def test_a_spawn_that_fails_says_why(daemon, bystander, env, kwargs, also, message):
    with pytest.raises(simd_client.SpawnFailed, match=message) as caught:
        daemon.make_vec(env, 2, **kwargs)
    assert isinstance(caught.value, also or Exception) and len(daemon.admin.instances()) == 1


def test_an_interpreter_without_the_basics_gets_the_pip_command(reconfigure):
    python = venv_python("protoc")
    with pytest.raises(simd_client.SpawnFailed, match=f"{python} -m pip install numpy gymnasium"):
        reconfigure({"envs": {"bare": {"id": "CartPole-v1", "python": python}}}).make("bare")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transport": "udp"}, "transport must be one of"),
        ({"on_crash": "ignore"}, "on_crash must be one of"),
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"address": "ftp://host"}, "not a daemon's address"),
        ({"num_envs": 0}, "at least 1"),
    ],
)
def test_a_wrong_keyword_is_named(daemon, keywords, message):
    with pytest.raises(ValueError, match=message):
        simd_client.make_vec("CartPole-v1", **{**daemon.keywords, **keywords})


def test_no_daemon_and_a_wrong_token_say_what_to_do(daemon):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(simd_client.DaemonUnavailable, match="Start one with `simd serve`"):
            simd_client.make("CartPole-v1", address=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(simd_client.Unauthorized, match="simd token"):
        daemon.make("CartPole-v1", token="wrong")


def test_the_grpc_port_as_the_address_is_recognised(daemon):
    with pytest.raises(simd_client.DaemonUnavailable, match=r"is a gRPC port\. Give the daemon's REST port"):
        daemon.make("CartPole-v1", address=f"127.0.0.1:{daemon.grpc_port}")


@pytest.mark.parametrize("limit", [0, -2, "5", 2.5])
def test_a_factorys_time_limit_is_checked(daemon, limit):
    with pytest.raises(simd_client.SpawnFailed, match=f"max_episode_steps must be .* not {limit!r}"):
        daemon.make("counter", max_episode_steps=limit)


def test_an_env_that_renders_nothing_needs_no_gl(daemon):
    with daemon.make("no-gl", render_mode="rgb_array") as env:
        env.reset()
        with pytest.raises(simd_client.RemoteError, match='gl = "none"'):
            env.render()
        assert env.step(env.action_space.sample())[0].shape == (10,)


@pytest.mark.parametrize("name", ["osmesa", "broken-egl"])
def test_osmesa_renders_when_it_is_forced_or_egl_does_not_work(daemon, name):
    with daemon.make(name, render_mode="rgb_array", width=32, height=32) as env:
        env.reset()
        assert env.render().mean() > 10 and env.mujoco_renderer.viewer.backend == "osmesa"
        assert "llvmpipe" in daemon.admin.instance(env.instance_id)["renderer"]


def test_with_no_working_gl_only_rendering_fails_and_with_advice(start_daemon, tmp_path):
    for library in ("libEGL.so", "libEGL.so.1", "libOSMesa.so", "libOSMesa.so.6", "libOSMesa.so.8"):
        (tmp_path / library).write_text("not a library")
    with start_daemon(environ={"LD_LIBRARY_PATH": str(tmp_path)}).make("Reacher-v5", render_mode="rgb_array") as env:
        assert env.reset()[0].shape == (10,)
        with pytest.raises(simd_client.RemoteError, match=r"No GL backend works.*apt-get install"):
            env.render()
