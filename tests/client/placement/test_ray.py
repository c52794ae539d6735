"""Placement by a real two-node Ray cluster."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import pytest

import simd_client
from simd_client import NoCapacity, SimdWarning, SpawnFailed, Unauthorized
from tests.client.evaluation.plain_loop import plain_loop
from tests.client.placement.checks import COUNTER, assert_equals_sync_vector_env, step
from tests.support.daemon import wait_until_gone
from tests.support.netns import OWN_IP, isolated
from tests.support.waiting import wait_until

pytestmark = pytest.mark.proof
ray = pytest.importorskip("ray")

from tests.client.placement.cluster import CLIENT_ADDRESS, GCS, Cluster  # noqa: E402

CONFIG = """
[envs.long]
factory = "lab:Counter"
path = ["code"]
kwargs = { length = 9 }
memory = "300MB"
"""


@pytest.fixture(scope="module")
def module_cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    yield module_cluster
    module_cluster.wait_until_free()


def admins(cluster):
    """For each node's daemon, by its IP, as an operator would get one."""
    found = {}
    for daemon in cluster.daemons():
        flags = dict(part.split("=", 1) for part in daemon.cmdline() if "=" in part)
        folder = Path(flags["--state-dir"])
        address = (folder / "daemon.log").read_text().split("listening on ")[1].split(",")[0]
        found[flags["--host"], daemon.pid] = simd_client.Admin(address, (folder / "token").read_text())
    return dict(sorted(found.items()))


def state_folders():
    return list(Path(os.environ["XDG_STATE_HOME"]).glob("simd/*"))


def in_groups(state):
    return [group for group in ray.util.placement_group_table().values() if group["state"] == state]


@isolated
def test_ray_places_instances_on_daemons_with_its_budget_and_closing_frees_all(cluster, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/lab.py").write_text("from probes import Counter")
    (tmp_path / "simd.toml").write_text(CONFIG)
    with simd_client.make_vec("long", 6, address="ray", ray_config=tmp_path / "simd.toml") as envs:
        daemons, processes = admins(cluster), cluster.simd_processes()
        assert [ip for ip, _ in daemons] == [OWN_IP, cluster.node.ip]
        counts = [len(admin.instances()) for admin in daemons.values()]
        assert sum(counts) == 6
        assert [a.status()["memory"]["budget_bytes"] for a in daemons.values()] == [n * 300 * 10**6 for n in counts]
        wait_until(lambda: [ray.available_resources()[name] for name in ("CPU", "memory")] == [2, 6.2e9])
        one, other = daemons.values()
        assert one.address.startswith("https://") and other.address.startswith("https://")
        with pytest.raises(Unauthorized):
            simd_client.Admin(one.address, other._host.token).status()
        assert_equals_sync_vector_env(envs, COUNTER, length=9)
        assert envs.simd_transport == "grpc"
    wait_until_gone(processes)
    assert state_folders() == []


@isolated
def test_simulators_queue_behind_other_ray_jobs(cluster):
    other_job = ray.util.placement_group([{"CPU": 4}] * 2)
    assert other_job.wait(60)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(simd_client.make, COUNTER, address="ray")
        with pytest.raises(NoCapacity, match=r"no room for 2 x \(1 CPU, 1 GB of memory\).*has 8 CPU.*free are 0 CPU"):
            simd_client.make_vec(COUNTER, 2, address="ray", wait=0)
        wait_until(lambda: len(in_groups("PENDING")) == 1)
        assert not queued.done() and not cluster.daemons()
        ray.util.remove_placement_group(other_job)
        with queued.result(120) as env:
            env.reset()
            assert env.step(1)[1] == 1


@isolated
def test_gpu_shares_get_a_daemon_for_each_card(cluster):
    with simd_client.make_vec(COUNTER, 3, address="ray", ray_resources={"CPU": 0.5, "GPU": 0.5}) as envs:
        assert [ip for ip, _ in admins(cluster)] == [cluster.node.ip] * 2
        cards = sorted(environ["CUDA_VISIBLE_DEVICES"] for environ in envs.call("environ"))
        assert cards in (["0", "0", "1"], ["0", "1", "1"])
        wait_until(lambda: ray.available_resources()["GPU"] == 0.5)


@isolated
def test_mistakes_are_named_and_leave_no_reservation(cluster):
    with pytest.raises(SpawnFailed, match=r"envs.x.memry: unknown key; did you mean 'memory'"):
        simd_client.make("x", address="ray", ray_config={"envs": {"x": {"id": COUNTER, "memry": "1GB"}}})
    with pytest.raises(SpawnFailed, match="CartPole"):
        simd_client.make("CartPol-v1", address="ray")
    with pytest.raises(simd_client.SimdError, match='pass address="ray"'):
        simd_client.make(COUNTER, address=CLIENT_ADDRESS)


def kill_a_trainer(cluster, setup, address):
    code = f"""
import sys, ray, simd_client
{setup}
envs = simd_client.make_vec({COUNTER!r}, 2, address={address!r}, ray_strategy="STRICT_SPREAD")
envs.reset()
print("rewards", envs.step([1, 1])[1].sum(), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        try:
            assert b"rewards 2.0\n" in iter(trainer.stdout.readline, b"")
            assert len(cluster.daemons()) == 2
            processes = cluster.simd_processes()
        finally:
            trainer.kill()
    wait_until_gone(processes, 90)
    assert state_folders() == []


@isolated
def test_a_killed_trainer_frees_its_reservation_and_ends_its_daemons(cluster):
    kill_a_trainer(cluster, f"ray.init({GCS!r}, _node_ip_address={OWN_IP!r})", "ray")


@isolated
def test_a_ray_address_joins_the_cluster_and_its_trainers_death_frees_all(cluster):
    kill_a_trainer(cluster, "", CLIENT_ADDRESS)


@isolated
def test_a_trainer_that_is_an_actor_frees_all_when_it_dies_although_its_job_goes_on(cluster):
    @ray.remote(num_cpus=0)
    class Runner:
        def start(self):
            self.env = simd_client.make("CartPole-v1", address="ray")

    runner = Runner.remote()
    ray.get(runner.start.remote(), timeout=120)
    processes = cluster.simd_processes()
    assert processes and len(in_groups("CREATED")) == 1
    ray.kill(runner)
    wait_until_gone(processes, 60)
    assert state_folders() == []


@isolated
def test_lost_instances_are_placed_again_and_a_lost_nodes_on_the_other(cluster):
    options = {"address": "ray", "ray_strategy": "SPREAD", "on_crash": "truncate", "length": 100}
    with simd_client.make_vec(COUNTER, 4, **options) as envs, pytest.warns(SimdWarning, match="truncated"):
        envs.reset(seed=0)
        head, node = admins(cluster).values()
        head.kill(head.instances()[0]["id"])
        assert step(envs)[3].sum() == 1
        envs.reset(seed=0)
        assert [len(admin.instances()) for admin in admins(cluster).values()] == [2, 2]

        doomed = {instance["id"] for instance in node.instances()}
        lost = [instance_id in doomed for instance_id in envs.instance_ids]
        cluster.node.kill_all()
        assert step(envs)[3].tolist() == lost
        assert step(envs)[0][:, 0].tolist() == [0 if gone else 2 for gone in lost]
        assert step(envs)[1].tolist() == [1] * 4
        assert {ip for ip, _ in admins(cluster)} == {OWN_IP}
        assert {i["id"] for admin in admins(cluster).values() for i in admin.instances()} == set(envs.instance_ids)


@isolated
def test_each_env_gets_its_own_callable(cluster):
    def pole(limit):
        return lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit)

    keywords = {"address": "ray", "ray_strategy": "SPREAD", "trust_daemon": True}
    with simd_client.make_vec([pole(limit) for limit in (1, 2, 3)], **keywords) as envs:
        assert [spec.max_episode_steps for spec in envs.get_attr("spec")] == [1, 2, 3]


@isolated
def test_an_evaluation_runs_on_ray_and_frees_all(cluster):
    def policy(_, episodes):
        return [episode.seed % 2 for episode in episodes]

    report = simd_client.evaluate(policy, ["CartPole-v1"], 4, address="ray", ray_resources={"CPU": 4})
    assert report.episodes == plain_loop(policy, {"CartPole-v1": lambda: gymnasium.make("CartPole-v1")}, 4)
    assert report.timing.instances <= 2


@isolated
def test_ray_reserves_for_a_batchs_processes_and_not_for_its_envs(cluster):
    with simd_client.make_vec(
        {"id": "CartPole-v1", "batched": True}, 2000, address="ray", envs_per_process=1000
    ) as envs:
        halves = [gymnasium.make_vec("CartPole-v1", 1000).reset(seed=seed)[0].tolist() for seed in (0, 1000)]
        assert envs.reset(seed=0)[0].tolist() == halves[0] + halves[1]
        assert len(set(envs.instance_ids)) == 2
