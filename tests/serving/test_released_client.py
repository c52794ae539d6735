"""The client of release 0.1, taken from this repository's history, against today's daemon."""

import pickle
import subprocess

import pytest

from tests.support.daemon import ENVS, ROOT

RELEASE = "fc6b2a6"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE, "clients/simd_client"], capture_output=True)
    if archive.returncode:
        pytest.skip("this copy has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{folder / 'clients'}:{ENVS}:{ROOT}"}


def test_it_works_over_grpc_and_is_told_to_upgrade_for_the_local_transport(daemon, released):
    code = """
import os, warnings, gymnasium, numpy as np, pytest, simd_client, simd_client.lockstep
from tests.support.equality import assert_same
ENV = "stateful:Workshop-v0"
warnings.simplefilter("ignore")
def run(envs):
    envs.set_attr("gain", [2.0, 3.0])
    envs.reset(seed=0)
    envs.set_attr("robot.mass" if remote else "gain", [1.0, 1.0] if remote else [2.0, 3.0])
    return [envs.step(np.ones(2, int))[:4] for _ in range(30)]
for mode in ("NextStep", "SameStep"):
    remote = True
    with simd_client.make_vec(ENV, 2, autoreset_mode=mode, recycle_after_episodes=3) as envs:
        record = run(envs)
        assert envs.simd_transport == "grpc" and simd_client.Admin().instances()[0]["generation"] > 1
        envs.async_reset(seed=0)
        assert len(envs.recv(2)[5]) == 2
    remote = False
    assert_same(record, run(gymnasium.make_vec(ENV, 2, "sync", {"autoreset_mode": mode})))

with simd_client.make(ENV, recycle_after_episodes=1) as env:
    env.gain = 4.0
    env.reset(seed=0)
    os.waitpid(os.fork() or os._exit(0), 0)  # Its next call is on a new stream.
    env.np_random.random()
    assert env.reset()[0]["state"][2] == 4
    os.kill(env.pid(), 9)
    with pytest.raises(simd_client.SimulatorCrashed, match="SIGKILL"):
        env.step(0)
    assert env.reset()[0]["state"][2] == 4

(instance,) = simd_client.Admin().spawn(ENV)
with simd_client.attach(instance["id"]) as env:
    assert env.reset() and env.simd_transport == "grpc"
with pytest.raises(simd_client.DaemonUnavailable, match="upgrade simd-client"):
    simd_client.make(ENV, transport="local").reset()
"""
    daemon.python(code, **released)


def test_its_pickles_open(daemon, released, monkeypatch):
    code = """
import pickle, simd_client
env, envs = simd_client.make("probes:Counter-v0"), simd_client.make_vec("probes:Counter-v0", 2)
env.gain = 3.0
print(pickle.dumps((env, envs, env.spec)).hex())
"""
    monkeypatch.setenv("SIMD_TOKEN", daemon.token)
    env, envs, spec = pickle.loads(bytes.fromhex(daemon.python(code, **released)))
    with env, envs, spec.make() as another:
        assert env.reset() and env.step(1)[1] == 3.0
        assert envs.reset()[0].shape == (2, 2) and another.reset()
