"""Nothing outlives a worker, its client or the daemon, and nothing else is touched."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from misbehaving import EXIT, FINE, FLOOD, HOLD_GIL

import simd_client
from tests.support.daemon import is_running, wait_until_gone
from tests.support.mounts import in_own_mounts
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

ENV = "misbehaving:Misbehaving-v0"
CONFIG = {
    "server": {"lease_timeout": 4},
    "resources": {"max_instances": 2},
    "envs": {"by-exec": {"id": ENV, "template": False}},
}

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


@pytest.fixture
def bystander():
    """A process with the same name and arguments as the stubborn ones."""
    with subprocess.Popen(["sleep", "600"]) as process:
        yield
        alive = process.poll() is None
        process.kill()
    assert alive


def stubborn_tree(daemon, instance_id):
    wait_until(lambda: sum(process.name() == "sleep" for process in daemon.tree(instance_id)) == 3)
    return daemon.tree(instance_id)


@pytest.mark.parametrize("name", [ENV, "by-exec"])
@pytest.mark.parametrize("ending", ["close", "kill the worker", "kill the keeper"])
def test_no_descendant_outlives_its_worker(daemon, bystander, name, ending):
    with daemon.make(name, stubborn_children=True) as env:
        env.reset()
        tree = stubborn_tree(daemon, env.instance_id)
        if ending != "close":
            tree[ending == "kill the worker"].kill()
            wait_until_gone(tree)
            with pytest.raises(simd_client.SimulatorCrashed):
                env.step(FINE)
    wait_until(lambda: not any(process.is_running() for process in tree), what="even zombies to go")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_descendant_outlives_the_daemon(start_daemon, bystander, number):
    daemon = start_daemon()
    (instance,) = daemon.admin.spawn(ENV, stubborn_children=True)
    everything = [*stubborn_tree(daemon, instance["id"]), *daemon.processes()]
    daemon.process.send_signal(number)
    assert daemon.process.wait(30) == (-number if number == signal.SIGKILL else 0)
    wait_until_gone(everything)
    if number == signal.SIGKILL:
        daemon.start()
        assert list(daemon.state_dir.glob("scratch/*")) == []
    else:
        assert daemon.leftover_files() == []


@pytest.mark.parametrize("victim", ["worker", "daemon"])
def test_an_envs_own_shared_memory_goes_with_it(daemon, start_daemon, victim):
    daemon = start_daemon() if victim == "daemon" else daemon
    with daemon.make(ENV) as env:
        segment = Path("/dev/shm", env.share_memory())
        _, worker, tracker = daemon.tree(env.instance_id)
        wait_until(lambda: tracker.status() == psutil.STATUS_SLEEPING, what="the tracker")
        assert segment.exists()
        (worker if victim == "worker" else daemon).kill()
        wait_until_gone([tracker])
        assert not segment.exists()


def test_a_child_that_the_daemon_only_inherited_is_left_alone(start_daemon):
    daemon = start_daemon(prefix=["sh", "-c", 'sleep 601 & exec "$@"', "sh"])
    (inherited,) = psutil.Process(daemon.pid).children()
    try:
        (instance,) = daemon.admin.spawn(ENV)
        daemon.tree(instance["id"])[0].kill()
        daemon.wait_for(instance["id"], generation=2)
        assert is_running(inherited)
    finally:
        inherited.kill()


def test_crash_debris_in_a_private_home_does_not_block_the_next_launch(daemon):
    with daemon.make({"id": ENV, "private_home": True}, debris=True, on_crash="truncate", start_timeout=30) as env:
        env.reset()
        env.step(EXIT)
        assert env.reset()[0][0] == 0
    assert not os.path.exists(os.path.expanduser("~/simd-test.crashed"))


TRAINER = f"""
import ctypes, sys, simd_client
env = simd_client.make({ENV!r}, transport=sys.argv[1])
env.reset()
print(env.instance_id, flush=True)
sys.stdin.readline()
ctypes.PyDLL(None).sleep(8)  # Two lease periods with the GIL held.
print(env.step(0)[0][0], flush=True)
"""


@contextlib.contextmanager
def trainer(daemon, transport, **environ):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, transport], env={**daemon.client_environ, **environ}, **options
    ) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def proxies(daemon):
    with contextlib.closing(Proxy(daemon.port)) as rest, contextlib.closing(Proxy(daemon.grpc_port)) as grpc:
        yield rest, grpc, {"SIMD_ADDRESS": rest.address, "SIMD_GRPC_ADDRESS": grpc.address}


def test_a_dead_client_and_one_that_is_cut_off_both_lose_their_leases(daemon, transport, proxies):
    with trainer(daemon, transport) as (doomed, _), trainer(daemon, transport, **proxies[2]):
        with pytest.raises(simd_client.NoCapacity, match="max_instances"):
            daemon.make(ENV)
        doomed.kill()
        proxies[0].forwarding = proxies[1].forwarding = False
        with daemon.make_vec(ENV, 2, wait=30) as envs:
            assert list(envs.reset()[0][:, 0]) == [0, 0]


def test_a_busy_client_keeps_its_lease(daemon, transport, proxies):
    with trainer(daemon, transport) as direct, trainer(daemon, transport, **proxies[2]) as tunnelled:
        for process, _ in (direct, tunnelled):
            print(file=process.stdin, flush=True)
        assert [process.stdout.readline() for process, _ in (direct, tunnelled)] == ["1.0\n"] * 2


def test_a_client_that_gives_up_on_a_spawn_leaves_nothing(daemon):
    code = f"import simd_client; simd_client.make({ENV!r}, on_start={HOLD_GIL})"
    with subprocess.Popen([sys.executable, "-c", code], env=daemon.client_environ) as process:
        try:
            wait_until(lambda: any("stuck" in daemon.admin.logs(i["id"]) for i in daemon.admin.instances()))
            tree = daemon.tree(daemon.admin.instances()[0]["id"])
        finally:
            process.kill()
    wait_until_gone(tree)


def open_files(pid):
    for fd in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(fd)


def test_frames_need_no_room_in_dev_shm_and_killed_workers_leave_none(start_daemon):
    daemon = start_daemon(prefix=in_own_mounts("mount -t tmpfs -o size=4m tmpfs /dev/shm"))
    with daemon.make_vec("probes:Scripted-v0", 2, script="two_frames", on_crash="truncate") as envs:
        for _ in range(2):
            envs.reset()
            assert envs.step([0, 0])[0]["1"].max() == 2
            for instance_id in envs.instance_ids:
                daemon.tree(instance_id)[1].kill()
    assert os.listdir(f"/proc/{daemon.pid}/root/dev/shm") == []
    wait_until(lambda: not any("memfd" in target for target in open_files(daemon.pid)))


def test_a_full_disk_stops_no_running_instance(start_daemon, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    prefix = in_own_mounts(f"mount -t tmpfs -o size=20m,nr_inodes=4000 tmpfs {disk}")
    daemon = start_daemon(prefix=prefix, args=[f"--state-dir={disk}"], token="a-token")
    with daemon.make(ENV) as env:
        env.reset()
        with pytest.raises(OSError, match="No space"), open(f"/proc/{daemon.pid}/root{disk}/filler", "wb") as filler:
            filler.write(bytes(30_000_000))
        assert env.step(FLOOD)[0][0] == 1 and daemon.admin.instance(env.instance_id)["generation"] == 1


def test_a_private_daemon_ends_with_its_program(tmp_path):
    code = """
import sys, simd, simd_client
daemon = simd.local()
env = simd_client.make("CartPole-v1", address=daemon.address, token=daemon.token)
print(env.reset()[0].shape, flush=True)
sys.stdin.read()
"""
    environ = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"(4,)\n"
            everything = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    wait_until_gone(everything)
    assert len(everything) >= 3 and list((tmp_path / "simd").iterdir()) == []


@pytest.mark.parametrize("make", ["make(ENV, **keywords)", "make_vec(ENV, 2, **keywords)"])
def test_a_program_that_closes_nothing_exits_and_leaves_nothing(daemon, make):
    """gRPC's thread holds the call's lock as it delivers a reply, and the exit can freeze it just then."""
    daemon.python(f"""
import threading, simd_client
ENV, keywords = {ENV!r}, {{"transport": "grpc"}}
env = simd_client.{make}
env.reset()
(reader,) = (thread for thread in threading.enumerate() if thread.name == "simd-grpc")
holder = threading.Thread(target=reader._target.__self__._call._state.condition.acquire)
holder.start()
holder.join()
""")
    wait_until(lambda: not daemon.admin.instances())


def test_a_start_that_runs_out_of_descriptors_at_any_point_leaves_nothing(start_daemon):
    daemon = start_daemon({"envs": CONFIG["envs"]})
    daemon.make(ENV).close()
    process, hard = psutil.Process(daemon.pid), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    held, processes = min(process.num_fds() for _ in range(50)), daemon.processes()
    for spare in (2, 5, 6, 7, 9, 12, 15, 18, 20, 23):
        process.rlimit(resource.RLIMIT_NOFILE, (held + spare, hard))
        with pytest.raises(simd_client.SpawnFailed, match="Too many open files"):
            daemon.make_vec("by-exec" if spare % 5 == 0 else ENV, 20, memory="50MB")
        process.rlimit(resource.RLIMIT_NOFILE, (hard, hard))
        wait_until(lambda: process.num_fds() <= held and not list(daemon.state_dir.glob("scratch/*")))
    assert len(daemon.processes()) <= len(processes)
    daemon.make_vec(ENV, 2).close()
