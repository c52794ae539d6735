"""What went wrong, and to whom, can be found out afterwards."""

import contextlib
import getpass
import json
import os
import signal
import socket
import subprocess

import gymnasium
import numpy as np
import psutil
import pytest

import simd_client
from simd.host.folders import Folders
from simd.supervision.events import OPERATOR, History
from simd.supervision.worker_group import KEPT_EXITS
from tests.serving.rest import wire
from tests.support.daemon import SIMD, Daemon
from tests.support.mounts import in_own_mounts
from tests.support.waiting import wait_until

CONFIG = {"resources": {"max_instances": 8}, "envs": {"talker": {"id": "exhibits:Talker-v0"}}}


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory):
    """Its malloc gives large blocks straight back, so that its size shows what it holds."""
    with Daemon(tmp_path_factory.mktemp("d"), CONFIG, {"MALLOC_MMAP_THRESHOLD_": "131072"}) as daemon:
        yield daemon


def crash(env):
    with pytest.raises(simd_client.SimulatorCrashed) as caught:
        env.crash()
    return caught.value


def kinds(daemon, instance_id):
    return [event["kind"] for event in daemon.admin.events(instance=instance_id)]


def test_a_crash_outlives_its_trainer_and_its_daemon(daemon):
    with daemon.make("talker") as env:
        name = env.instance_id
        error = crash(env)
        env.reset()
    instance = daemon.wait_for(name, state="stopped")
    assert [(one["reason"], one["fault"]) for one in instance["exits"]] == [("released", False), ("crashed", True)]
    assert (instance["last_exit"], instance["last_fault"]) == tuple(instance["exits"])
    assert [kind for kind in kinds(daemon, name) if kind != "replayed"] == ["released", "started", "crashed", "started"]

    before, token = daemon.admin.events(), daemon.token
    daemon.stop()
    daemon.start()
    assert (daemon.admin.events(), daemon.token) == (before, token)
    (event,) = daemon.admin.events(faults=True, instance=name[:6])
    assert (event["signal"], event["instances"], event["trainer"]) == ("SIGSEGV", [name], instance["trainer"])
    assert event["peak_ram_bytes"] >= error.ram_bytes > 10**6 and "exhibits.py" in event["log_tail"]


def test_no_number_of_later_exits_hides_a_fault(daemon):
    with daemon.make("talker", recycle_after_episodes=1) as env:
        crash(env)
        for _ in range(KEPT_EXITS + 2):
            env.reset()
            env.step(0)
        exits = daemon.admin.instance(env.instance_id)["exits"]
    assert [one["reason"] for one in exits] == [*["recycled"] * KEPT_EXITS, "crashed"]


def test_a_timeout_and_its_replay_are_events(daemon):
    with daemon.make("talker", on_crash="replay", step_timeout=0.5) as env, pytest.warns(simd_client.SimdWarning):
        env.reset(seed=0)
        psutil.Process(daemon.admin.instance(env.instance_id)["pid"]).suspend()
        env.step(0)
        wait_until(lambda: kinds(daemon, env.instance_id) == ["replayed", "started", "timeout", "started"])


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        ({"count": 9}, "refused", "no room for 9"),
        ({"refuse": "no such scene"}, "start_failed", "ValueError: <refuse>"),
        ({"memory_limit": "1MB", "start_seconds": 60}, "memory_limit", "memory_limit of 1 MB"),
    ],
)
def test_a_spawn_that_fails_is_one_event(daemon, keywords, kind, cause):
    seen = max((event["id"] for event in daemon.admin.events(limit=1)), default=0)
    with pytest.raises(simd_client.SimdError, match=keywords.get("refuse")):
        daemon.admin.spawn("talker", **keywords)
    (event,) = [event for event in daemon.admin.events() if event["id"] > seen]
    assert (event["kind"], event["fault"], event["trainer"]["id"]) == (kind, True, "operator")
    assert cause in event["message"]


def test_a_state_folder_of_the_first_release_opens_with_its_token(tmp_path):
    (tmp_path / "format").write_text("1\n")
    (tmp_path / "token").write_text("the-old-token\n")
    folders, history = Folders(tmp_path, None, False), History()
    with folders.claim(), history.kept_in(folders.events):
        history.record(kind="started", env="talker", trainer=OPERATOR, message="")
        assert folders.load_token()[0] == "the-old-token"
    assert folders.events.exists() and (tmp_path / "format").read_text() == "1\n"


def test_neither_a_read_only_nor_a_full_disk_stops_a_run_or_hides_its_crashes(start_daemon, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    prefix = in_own_mounts(f"mount -t tmpfs tmpfs /dev/shm; mount -t tmpfs -o size=20m tmpfs {disk}")
    daemon = start_daemon(CONFIG, prefix=prefix, args=[f"--state-dir={disk}"], token="a-token")
    inside = ["nsenter", "--mount", f"--target={daemon.pid}", "sh", "-c"]
    with daemon.make("talker") as env:
        subprocess.run([*inside, f"mount --bind -o ro {disk} {disk}"], check=True)
        crash(env)
        env.reset()
        assert os.listdir(f"/proc/{daemon.pid}/root/dev/shm")
        wait_until(lambda: "Read-only file system" in daemon.log())
        filled = subprocess.run(
            [*inside, f"umount -l {disk}; head -c 21M /dev/zero > {disk}/filler"], capture_output=True
        )
        assert b"No space" in filled.stderr
        crash(env)
        env.reset()
        assert kinds(daemon, env.instance_id).count("crashed") == 2
    wait_until(lambda: not os.listdir(f"/proc/{daemon.pid}/root/dev/shm"))


@pytest.mark.parametrize(("full", "room"), [("state", 0), ("state", 4), ("state", 16), ("state", 200), ("runtime", 0)])
def test_a_daemon_that_cannot_start_on_a_full_disk_names_the_folder(tmp_path, full, room):
    """With more room, in kB, a later write is the one that fails."""
    folders = {name: tmp_path / name for name in ("state", "runtime")}
    disk = folders[full]
    disk.mkdir()
    prefix = in_own_mounts(
        f"mount -t tmpfs -o size=400k tmpfs {disk}; head -c {400 - room}k /dev/zero > {disk}/filler; "
        f'"$@" || find {disk} -name host -empty; exit'
    )
    environ = {**os.environ, **{f"SIMD_{name.upper()}_DIR": str(path) for name, path in folders.items()}}
    result = subprocess.run([*prefix, *SIMD, "serve", "--port=0"], env=environ, capture_output=True, timeout=60)
    assert f"cannot use {disk}: No space left on device" in " ".join(result.stderr.decode().split())
    assert not result.stdout, "the next daemon would take the folder for another host's"


def test_an_env_from_a_callable_is_named_by_its_spec_or_else_its_class(daemon):
    class Homemade(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            os.kill(os.getpid(), signal.SIGSEGV)

    class Other(Homemade):
        def step(self, action):
            return 0, 0.0, False, False, {}

    factories = [Other, lambda: gymnasium.wrappers.TimeLimit(Homemade(), 5)]
    with (
        daemon.make(lambda: gymnasium.make("CartPole-v1")),
        daemon.make({"factory": Other, "action_repeat": 2}),
        contextlib.closing(daemon.make_vec(factories, 2, envs_per_process=2, on_crash="raise")) as envs,
    ):
        assert [one["env"] for one in daemon.admin.instances()] == ["CartPole-v1", "Other", "Other", "Homemade"]
        envs.reset()
        with pytest.raises(simd_client.SimulatorCrashed, match=r"Homemade \(instance"):
            envs.step(np.zeros(2, int))
    assert daemon.admin.events(faults=True)[0]["env"] == "Homemade"
    assert "<callable>" not in json.dumps([daemon.admin.events(), daemon.admin.instances(True)])


def test_a_trainers_instances_are_one_group_that_one_request_ends(daemon):
    (kept,) = daemon.admin.spawn("talker")
    with daemon.make("talker"), contextlib.closing(daemon.make_vec("talker", 2)):
        _, *mine = daemon.admin.instances()
        trainer = mine[0]["trainer"]
        assert [one["trainer"] for one in mine] == [trainer] * 3
        assert (trainer["user"], trainer["host"], trainer["pid"]) == (
            getpass.getuser(),
            socket.gethostname(),
            os.getpid(),
        )
        assert daemon.http("DELETE", f"/v1/trainers/{trainer['id'][:4]}").status_code == 404
        killed = daemon.admin.kill_trainer(trainer["id"])
        assert [(one["id"], one["state"]) for one in killed] == [(one["id"], "stopped") for one in mine]
        assert [one["id"] for one in daemon.admin.instances()] == [kept["id"]]
    assert {event["trainer"]["id"] for event in daemon.admin.events(trainer=trainer["id"])} == {trainer["id"]}


def test_clients_that_report_nothing_or_the_same_are_still_told_apart(daemon):
    twin = {"user": "root", "host": "box\x1b[2J\n", "program": "train.py", "pid": 1}
    requests = [{"owner": "secret-a"}, {"owner": "secret-a"}, {"owner": "secret-b"}, {}]
    requests += [{"trainer": {**twin, "run": run}} for run in "ab"]
    with wire.dial(daemon) as sock:
        for fields in requests:
            wire.call(sock, daemon, "POST", "/v1/instances", {"env": "talker", "lease": True, **fields})
        trainers = [instance["trainer"] for instance in daemon.admin.instances()]
    assert trainers[0] == trainers[1] and len({trainer["id"] for trainer in trainers}) == 5
    assert [trainer["host"] for trainer in trainers] == [*["127.0.0.1"] * 4, "box", "box"]
    assert "secret" not in json.dumps([trainers, daemon.admin.events(limit=6)])


def test_instances_that_share_a_process_say_so_and_its_memory_counts_once(daemon):
    with contextlib.closing(daemon.make_vec("talker", 4, envs_per_process=2)):
        instances = daemon.admin.instances()
        processes = {one["pid"]: one["process_ram_bytes"] for one in instances}
        assert (len(processes), [one["envs_in_process"] for one in instances]) == (2, [2] * 4)
        assert sum(one["ram_bytes"] for one in instances) == pytest.approx(sum(processes.values()), abs=4)
        assert daemon.admin.events(limit=1)[0]["instances"] in (
            [one["id"] for one in instances[i : i + 2]] for i in (0, 2)
        )


def test_ended_instances_do_not_keep_their_kwargs(daemon):
    def resident_after(*numbers):
        for number in numbers:
            daemon.make("talker", greeting=np.full(250_000, float(number))).close()
        return psutil.Process(daemon.pid).memory_info().rss

    settled = resident_after(0)
    assert resident_after(1, 2, 3, 4) - settled < 2 * 2e6
