"""What is particular to gRPC: connections that are cut, and compression."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import simd_client
from tests.client.test_replay import rollout
from tests.support.equality import assert_same
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

WORKSHOP, TREACHEROUS = "stateful:Workshop-v0", "stateful:Treacherous-v0"
CONFIG = {
    "server": {"lease_timeout": 4},
    "envs": {"pixels": {"id": "Reacher-v5", "pixels": True, "kwargs": {"width": 96, "height": 96}}},
}

pytestmark = pytest.mark.filterwarnings("error::simd_client.SimdWarning")


class Tunnel:
    def __init__(self, daemon):
        self.rest, self.grpc = Proxy(daemon.port), Proxy(daemon.grpc_port)
        self.keywords = {"address": self.rest.address, "grpc_address": self.grpc.address, "transport": "grpc"}

    def cut(self):
        self.rest.cut()
        self.grpc.cut()

    def close(self):
        self.rest.close()
        self.grpc.close()


@pytest.fixture
def tunnel(daemon):
    with contextlib.closing(Tunnel(daemon)) as tunnel:
        yield tunnel


def test_cuts_between_calls_cost_nothing(daemon, tunnel):
    with daemon.make_vec(WORKSHOP, 3, envs_per_process=2, side=100, **tunnel.keywords) as envs:
        record = rollout(envs, 40, lambda step: step % 8 == 3 and tunnel.cut())
        assert {instance["generation"] for instance in daemon.admin.instances()} == {1}
    assert_same(record, rollout(SyncVectorEnv([lambda: gymnasium.make(WORKSHOP, side=100)] * 3), 40))
    wait_until(lambda: not daemon.admin.instances())


@pytest.mark.parametrize("finishes", ["during the cut", "after it"])
def test_a_call_that_is_under_way_is_answered_once(daemon, tunnel, tmp_path, finishes):
    diary = tmp_path / "diary"
    with daemon.make(TREACHEROUS, diary=diary, side=100, **tunnel.keywords) as env, ThreadPoolExecutor(1) as pool:
        env.reset(seed=0)
        stepping = pool.submit(env.step, 61)
        wait_until(diary.exists)
        if finishes == "during the cut":
            tunnel.grpc.forwarding = False
            (tmp_path / "diary.go").touch()
            daemon.wait_for(env.instance_id, steps=1)
            tunnel.grpc.forwarding = True
        tunnel.cut()
        (tmp_path / "diary.go").touch()
        local = gymnasium.make(WORKSHOP, side=100, length=1000)
        local.reset(seed=0)
        assert_same([stepping.result(30), env.step(1)], [local.step(61), local.step(1)])
    assert diary.read_text() == "step 1\nstep 2\n"


def test_a_cut_that_outlasts_the_lease_is_a_loss_while_an_idle_client_takes_its_lease_up_again(daemon, tunnel):
    with (
        contextlib.closing(Tunnel(daemon)) as broken,
        daemon.make(WORKSHOP, **tunnel.keywords) as idle,
        daemon.make(WORKSHOP, **broken.keywords) as cut_off,
    ):
        cut_off.reset()
        tunnel.cut()
        cut_at = daemon.admin.status()["daemon"]["uptime_seconds"]
        broken.close()
        with pytest.raises(simd_client.DaemonLost):
            cut_off.step(0)
        wait_until(lambda: daemon.admin.status()["daemon"]["uptime_seconds"] > cut_at + 5)
        wait_until(lambda: [instance["id"] for instance in daemon.admin.instances()] == [idle.instance_id])
        assert idle.reset() and daemon.admin.instance(idle.instance_id)["generation"] == 1
    assert daemon.admin.instances() == []


def test_a_program_behind_a_tunnel_that_closes_nothing_gives_its_lease_up(daemon, tunnel):
    code = f"import simd_client; env = simd_client.make({WORKSHOP!r}); env.reset(); print(env.instance_id)"
    instance_id = daemon.python(code, SIMD_ADDRESS=tunnel.rest.address).strip()
    assert daemon.wait_for(instance_id, state="stopped")["last_exit"]["message"] == "was closed by its client"


def test_frames_are_compressed_where_that_pays_and_arrive_the_same(daemon, tunnel):
    def run(env_id, setting):
        before = tunnel.grpc.bytes_back
        with daemon.make(env_id, wire_compression=setting, **tunnel.keywords) as env:
            return rollout(env, 5), tunnel.grpc.bytes_back - before

    (plain, size), *others = (run("pixels", setting) for setting in ("none", "auto", "lz4"))
    for record, compressed_size in others:
        assert_same(record, plain)
        assert compressed_size < size / 2 and record[-1][0].flags.writeable
    assert_same(run("probes:Noise-v0", "lz4")[0], rollout(gymnasium.make("probes:Noise-v0"), 5))
    assert size > 6 * np.prod(plain[0][0].shape)


def test_a_cut_between_send_and_recv_costs_nothing_however_late_recv_comes(daemon, tunnel, tmp_path, monkeypatch):
    diary = tmp_path / "diary"
    with daemon.make_vec(TREACHEROUS, 1, diary=diary, **tunnel.keywords) as envs:
        envs.reset(seed=0)
        envs.send(np.array([61]))
        wait_until(diary.exists)
        threads = {thread for thread in threading.enumerate() if thread.name == "simd-grpc"}
        tunnel.cut()
        wait_until(lambda: not any(thread.is_alive() for thread in threads))
        (tmp_path / "diary.go").touch()
        monkeypatch.setattr("simd_client.transport.grpc.monotonic", lambda: time.monotonic() + 60)
        assert envs.recv()[0]["state"][0, 0] == 61
    assert diary.read_text() == "step 1\n"
