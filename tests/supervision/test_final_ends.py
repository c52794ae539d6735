"""Ends that stay ends, and one that does not."""

import os

import pytest
from misbehaving import END, FINE

import simd_client
from tests.support.daemon import wait_until_gone
from tests.support.waiting import wait_until

ENV = "misbehaving:Misbehaving-v0"

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


def kill_all(daemon):
    trainer = daemon.admin.instances()[0]["trainer"]["id"]
    assert daemon.http("DELETE", f"/v1/trainers/{trainer}").status_code == 200


@pytest.mark.parametrize("last_action", [FINE, END])
@pytest.mark.parametrize(
    "keywords",
    [
        {"on_crash": "raise", "transport": "grpc"},
        {"on_crash": "truncate"},
        {"on_crash": "replay", "envs_per_process": 2},
        {"on_crash": "replay_or_truncate", "autoreset_mode": "SameStep"},
    ],
    ids=str,
)
def test_after_kill_all_nothing_starts_until_the_users_own_reset(daemon, keywords, last_action):
    with daemon.make_vec(ENV, 2, **keywords) as envs:
        envs.reset(seed=0)
        envs.step([FINE, last_action])
        kill_all(daemon)
        known = {instance["id"] for instance in daemon.admin.instances(all=True)}
        for call in (lambda: envs.step([FINE, FINE]),) * 3 + (lambda: envs.get_attr("gain"), envs.render):
            with pytest.raises(simd_client.InstanceLost, match="all of its trainer's") as caught:
                call()
            assert caught.value.reason == "killed" and caught.value.kills_all
        assert {instance["id"] for instance in daemon.admin.instances(all=True)} == known
        envs.reset()
        assert list(envs.step([FINE, FINE])[0][:, 0]) == [1, 1]


def test_a_worker_that_is_killed_while_it_starts_after_a_daemons_restart_is_tried_again(start_daemon, tmp_path):
    def build(fuse):
        if os.path.exists(fuse):
            os.remove(fuse)
            os.kill(os.getpid(), 9)
        return __import__("gymnasium").make("CartPole-v1")

    daemon, fuse = start_daemon(), tmp_path / "fuse"
    with daemon.make(build, fuse=str(fuse), on_crash="replay") as env:
        env.reset(seed=0)
        daemon.stop()
        fuse.touch()
        daemon.start()
        assert env.step(0)[1] == 1.0 and not fuse.exists()
    fuse.touch()
    with pytest.raises(simd_client.SpawnFailed, match="SIGKILL"):
        daemon.make(build, fuse=str(fuse))


@pytest.mark.parametrize("broken", ["WorkerGroup._link", "WorkerGroup._conclude", "Launch.stop"])
def test_a_fault_in_the_daemon_still_cleans_up_and_tells_the_client(start_daemon, tmp_path, broken):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'serve' in sys.orig_argv:\n"
        "    from simd.supervision.worker_group import Launch, WorkerGroup\n"
        f"    {broken} = lambda *_, **__: 1 / 0\n"
    )
    daemon = start_daemon(environ={"PYTHONPATH": str(tmp_path)})
    with daemon.make("CartPole-v1") as env:
        processes = daemon.tree(env.instance_id)
        with pytest.raises(simd_client.SimdError, match=r"fault in the daemon \(ZeroDivisionError\)"):
            env.reset()
            daemon.signal_worker(env.instance_id)
            env.step(0)
        wait_until_gone(processes)
        daemon.wait_for(env.instance_id, state="failed")
        wait_until(lambda: not list(daemon.state_dir.glob("scratch/*")))
    assert "ZeroDivisionError" in daemon.log()
    daemon.log = lambda: ""  # Its traceback is expected.
