"""A client of another release gets one clear error. test_discovery.py has the daemon of another release."""

import pickle
import socket
import subprocess

import pytest

from simd_client.wire import control, link
from tests.support.daemon import ENVS, ROOT

FIRST_RELEASE = "fc6b2a6"


def test_a_spawn_from_another_release_is_refused_whatever_its_fields(daemon):
    request = {"env": "CartPole-v1", "link": link.VERSION - 1, "a_field_of_that_release": True}
    assert "another release of simd" in daemon.http("POST", "/v1/instances", json=request).json()["detail"]


def test_the_local_socket_gives_another_release_no_link(daemon):
    (instance,) = daemon.admin.spawn("probes:Counter-v0")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.settimeout(60)
        with control.short_path(daemon.admin.status()["daemon"]["socket"]) as path:
            sock.connect(path)
        control.send(sock, {"token": daemon.token, "owner": ""})
        control.send(sock, {"op": "attach", "instance": instance["id"]})
        message, fds = control.receive(sock)
    assert not fds and "another release of simd" in message["loss"]["message"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "-C", ROOT, "archive", FIRST_RELEASE, "clients/simd_client"], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder / 'clients'}:{ENVS}:{ROOT}"}


def test_the_first_releases_pickles_open(daemon, released, monkeypatch):
    code = """
import pickle, simd_client
env = simd_client.make("probes:Counter-v0", transport="grpc")
envs = simd_client.make_vec("probes:Counter-v0", 2, transport="grpc")
env.gain = 3.0
print(pickle.dumps((env, envs, env.spec)).hex())
"""
    monkeypatch.setenv("SIMD_TOKEN", daemon.token)
    env, envs, spec = pickle.loads(bytes.fromhex(daemon.python(code, **released)))
    with env, envs, spec.make() as another:
        assert env.reset() and env.step(1)[1] == 3.0
        assert envs.reset()[0].shape == (2, 2) and another.reset()
