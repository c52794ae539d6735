import pytest

import simd_client


def counter(length):
    return {"id": "probes:Counter-v0", "kwargs": {"length": length}}


CONFIG = {"envs": {"kept": counter(5), "dropped": counter(5)}}

pytestmark = pytest.mark.usefixtures("reconfigure")  # It puts CONFIG back after each test.


def test_new_instances_follow_the_new_config_and_running_ones_go_on(daemon):
    with daemon.make("kept") as kept, daemon.make("dropped") as dropped:
        for env in (kept, dropped):
            env.reset(), env.step(0)
        log = daemon.reload({"envs": {"kept": counter(9), "new": counter(2)}})
        assert "added envs.new; changed envs.kept; removed envs.dropped" in log and "restart" not in log
        assert [env.step(0)[0][0] for env in (kept, dropped)] == [2, 2]
        assert [entry["name"] for entry in daemon.admin.envs()] == ["kept", "new"]
        with daemon.make("kept") as later:
            assert [env.get_wrapper_attr("length") for env in (kept, later)] == [5, 9]


def test_an_instance_of_a_removed_env_can_still_be_restarted(daemon):
    [instance] = daemon.admin.spawn("dropped")
    daemon.reload({})
    assert daemon.admin.restart(instance["id"])["generation"] == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"[envs.half", "simd.toml"), (b"[envs.a]\nsimulator = 'nope'", "'nope'"), (b"\xe9", "UTF-8"), (None, "No such")],
)
def test_a_bad_file_leaves_the_old_config(daemon, content, cause):
    daemon.config_file.unlink() if content is None else daemon.config_file.write_bytes(content)
    log = daemon.reload()
    assert "the old config stays" in log and cause in log
    assert [entry["name"] for entry in daemon.admin.envs()] == ["kept", "dropped"]


def test_a_smaller_budget_refuses_newcomers_and_ends_nobody(daemon):
    with daemon.make("kept") as env:
        env.reset()
        assert "changed resources.memory" in daemon.reload({**CONFIG, "resources": {"memory": "1MB"}})
        assert daemon.admin.status()["memory"]["budget_bytes"] == 10**6
        with pytest.raises(simd_client.NoCapacity):
            daemon.make("kept")
        assert env.step(0)[0][0] == 1


def test_restrict_takes_effect(daemon):
    daemon.reload({**CONFIG, "restrict": True})
    with pytest.raises(simd_client.SpawnFailed, match="restricted"):
        daemon.make("CartPole-v1")


def test_the_log_names_what_needs_a_restart_until_there_is_one(daemon):
    # The port is not named, since the flag that the daemon was started with still wins.
    config = {**CONFIG, "server": {"lease_timeout": "5s", "port": 1}, "resources": {"min_free": "100TB"}}
    for _ in range(2):
        assert "need a restart: server.lease_timeout, resources.min_free\n" in daemon.reload(config)
    assert daemon.admin.status()["memory"]["room_bytes"] > 0


def test_check_judges_a_config_beside_a_running_daemon(daemon):
    good = daemon.cli("serve", "--check", "--config", daemon.config_file)
    assert good.returncode == 0 and "kept, dropped" in good.stdout
    daemon.write_config({"defaults": {"memory_limt": "1GB"}})
    bad = daemon.cli("serve", "--check", "--config", daemon.config_file)
    assert bad.returncode == 1 and "did you mean 'memory_limit'" in bad.stderr
