import configparser
import contextlib
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.launchers.webots.support import (
    ENVS,
    FORWARD,
    WORLD,
    each_family,
    entry,
    links_into,
    newest,
    releases,
    simulator_of,
)
from tests.support.daemon import ROOT, venv_python, wait_until_gone
from tests.support.netns import needs_private_networks
from tests.support.waiting import wait_until


def assert_a_reset_gives_a_fresh_launchs_frames(env, fresh, seed):
    assert np.array_equal(env.reset(seed=seed)[0], fresh)
    frames = [env.step(action)[0] for action in (0, 0, FORWARD, FORWARD)]
    assert not np.array_equal(frames[0], fresh) and not np.array_equal(frames[1], frames[0])
    assert np.array_equal(env.reset(seed=seed)[0], fresh)
    assert np.array_equal(env.step(0)[0], frames[0])


@releases("R2020a", "R2020b", "R2022a", "R2022b", "R2023a", "R2025a", "R2025a-snap")
def test_each_release_runs_whatever_shell_the_daemon_came_from_and_leaves_nothing(shared, release, user):
    with shared.make(release) as env:
        first, _ = env.reset(seed=1)
        assert first.shape == (64, 64, 3) and first.any()
        assert env.step(FORWARD)[1] > 0
        assert_a_reset_gives_a_fresh_launchs_frames(env, first, seed=1)
        webots = simulator_of(env)
        if release < "R2022b":
            link = Path(f"/tmp/webots-{webots.ppid()}")
            assert env.environ()["WEBOTS_PID"] == str(webots.ppid())
            assert link.resolve().name.startswith(link.name) and (link / "WEBOTS_SERVER").exists()
        assert webots.environ()["SIMD_INSTANCE_ID"] == env.instance_id
        assert "QT_QPA_PLATFORM_PLUGIN_PATH" not in {**webots.environ(), **env.environ()}
        assert {"--batch", "--minimize", "--mode=fast"} <= set(webots.cmdline())
        assert ("--no-rendering" in webots.cmdline()) == (release >= "R2021a")
        processes = [webots, webots.parent()]
    wait_until_gone(processes)
    wait_until(lambda: not links_into(shared.state_dir, user), what="the links to go")


@needs_private_networks
@each_family
def test_it_runs_in_a_private_network_from_a_table_with_a_callable(shared, release, home_of):
    def build():
        import styles

        return styles.probe()

    with shared.make(entry(home_of(release), factory=build, private_network=True)) as env:
        assert env.reset(seed=1)[0].any() and env.step(FORWARD)[1] > 0
        pids = (simulator_of(env).pid, shared.admin.instance(env.instance_id)["pid"], "self")
        webots, worker, host = (Path(f"/proc/{pid}/ns/net").readlink() for pid in pids)
        assert webots == worker != host


@releases("R2020b", before="R2022b")
def test_a_name_in_tmp_that_is_taken_is_neither_trusted_nor_removed(serve, release, tmp_path):
    # The start script inherits this shell's pid.
    squat = f'ln -s {tmp_path} /tmp/webots-$$ && exec "$0" "$@"'
    daemon = serve(prefix=["sh", "-c", squat])
    with daemon.make("w") as env:
        link = Path(f"/tmp/webots-{env.environ()['WEBOTS_PID']}")
        assert simulator_of(env).environ()["SIMD_INSTANCE_ID"] == env.instance_id
        private = Path(env.environ()["XAUTHORITY"]).parent
    wait_until(lambda: not private.exists(), what="the cleanup")
    assert link.readlink() == tmp_path
    link.unlink()


@pytest.mark.proof
@pytest.mark.timeout(600)
@newest
def test_24_training_instances_and_one_for_evaluation_each_talk_to_their_own_webots(shared, release):
    with contextlib.closing(shared.make_vec(release, 24)) as envs, shared.make(release) as evaluation:
        envs.reset(seed=0)
        evaluation.reset(seed=24)
        for _ in range(3):
            envs.step(np.full(24, FORWARD))
        pids = [*envs.call("webots_pid"), evaluation.webots_pid()]
        environs = [psutil.Process(pid).environ() for pid in pids]
        assert [environ["SIMD_INSTANCE_ID"] for environ in environs] == [*envs.instance_ids, evaluation.instance_id]
        assert len({environ["DISPLAY"] for environ in environs}) == 25
        places = [*envs.call("beacon_place"), evaluation.beacon_place()]
        assert np.allclose(places, [*envs.get_attr("goal"), evaluation.goal])
        assert len(set(map(tuple, places))) == 25


@releases("R2020b", before="R2022b")
def test_old_releases_started_together_each_talk_to_their_own_webots(shared, release):
    with contextlib.closing(shared.make_vec(release, 2)) as envs:
        owners = [psutil.Process(pid).environ()["SIMD_INSTANCE_ID"] for pid in envs.call("webots_pid")]
        assert owners == list(envs.instance_ids)


def listener_among_free_ports():
    """Above those that daemons choose from, and below those that Linux hands to outgoing connections."""
    for port in range(29100, 32000, 20):
        with contextlib.suppress(OSError):
            return socket.create_server(("127.0.0.1", port))
    raise AssertionError("found no free port")


@releases("R2025a", since="R2022b")
def test_a_listener_in_the_port_range_is_never_taken_for_a_webots(serve, release):
    with listener_among_free_ports() as listener:
        held = listener.getsockname()[1]
        with contextlib.closing(serve(ports=[held - 1, held + 1]).make_vec("w", 2)) as envs:
            owners = [psutil.Process(pid).environ()["SIMD_INSTANCE_ID"] for pid in envs.call("webots_pid")]
            assert owners == list(envs.instance_ids)
            assert not any(f"//{held}/" in environ["WEBOTS_CONTROLLER_URL"] for environ in envs.call("environ"))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@releases("R2022b", "R2025a", since="R2022b")
def test_the_controller_follows_webots_to_another_port(serve, release):
    with serve(prefix=[sys.executable, str(ENVS / "port_thief.py")]).make("w") as env:
        asked = next(flag for flag in simulator_of(env).cmdline() if flag.startswith("--port="))[7:]
        assert 0 < int(env.environ()["WEBOTS_CONTROLLER_URL"].split("/")[2]) - int(asked) <= 10
        assert env.reset(seed=0)[0].any()


@releases("R2023a", "R2025a", since="R2022b")
def test_a_robot_is_chosen_by_a_name_that_needs_encoding_or_hashing(serve, release, tmp_path):
    names = ["my robot", "a robot whose name is far too long to be part of the path of any Unix socket"]
    head, robot = WORLD.read_text().split("\nRobot {")
    robot = "\nRobot {" + robot.replace("supervisor TRUE", "supervisor TRUE\n  synchronization FALSE")
    world = tmp_path / "two.wbt"
    world.write_text(head + "".join(robot.replace("seeker", name) for name in names))
    daemon = serve(world=str(world), robot=names[0], others={"long": {"world": str(world), "robot": names[1]}})
    for env_name, robot_name in zip(("w", "long"), names):
        with daemon.make(env_name) as env:
            assert env.robot_name() == robot_name


@pytest.mark.filterwarnings("ignore:.*As root")
@releases("R2025a", since="R2022b")
def test_preferences_are_a_private_copy_that_admits_only_this_host_and_fixes_the_quality(serve, release, tmp_path):
    name = f"Cyberbotics/Webots-{release}.conf"
    users = tmp_path / "config" / name
    users.parent.mkdir(parents=True)
    text = "[%General]\na=\n[OpenGL]\ndisableShadows=true\ntextureQuality=0\n[Network]\nnAllowedIPs=0\ncacheSize=7\n"
    users.write_text(text)
    settings = {"environment": {"XDG_CONFIG_HOME": str(tmp_path / "config")}}
    daemon = serve(**settings, others={"fast": {**settings, "render_quality": "fast"}})
    for env_name, lowered, occlusion in (("w", "false", "2"), ("fast", "true", "0")):
        with daemon.make(env_name) as env:
            own = configparser.RawConfigParser()
            own.read(Path(simulator_of(env).environ()["XDG_CONFIG_HOME"], name))
        assert dict(own["Network"]) == {"nallowedips": "1", "allowedip0": "127.0.0.1", "cachesize": "7"}
        assert dict(own["OpenGL"]) == {"disableshadows": lowered, "disableantialiasing": lowered, "gtao": occlusion}
        assert own["Internal"]["firstLaunch"] == "false"
    assert users.read_text() == text


@newest
def test_old_gym_and_deepbots_styles_work_unchanged(serve, release):
    old = {"python": venv_python("gym")}
    others = {"deepbots": {"factory": "styles:DeepbotsStyle", **old}, "hidden": {"factory": "styles:passing_on", **old}}
    daemon = serve(factory="styles:OldStyle", **old, others=others)
    for name in ("w", "hidden"):
        with daemon.make(name, length=2, render_mode="rgb_array") as env:
            start, info = env.reset(seed=0)
            assert start.dtype == np.float32 and info == {}
            (_, _, early, _, _), (time, reward, terminated, truncated, _) = env.step(0), env.step(1)
            assert (early, reward, terminated, truncated) == (False, 1.0, True, False)
            assert time - start == pytest.approx(0.064)
    with daemon.make("deepbots", max_episode_steps=1) as env:
        assert env.reset(seed=0) == ([0.0], {})
        assert env.step(0)[1:] == (1, False, True, {})


@newest
def test_an_old_style_env_works_when_only_its_import_was_changed_to_gymnasium(serve, release):
    with serve(factory="styles:OldStyle").make("w", length=1) as env:
        assert env.reset(seed=0)[1] == {}
        assert env.step(0)[1:] == (1.0, True, False, {})


@pytest.mark.proof
@newest
def test_the_example_project_passes_simd_check(shared, release, home_of, user):
    environ = {**shared.client_environ, "WEBOTS_HOME": str(home_of(release)), "USER": user}
    result = shared.cli("check", "beacon", "--config", ROOT / "examples/webots/simd.toml", env=environ)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "bit for bit" in result.stdout and "64 x 64 x 3" in result.stdout and "black" not in result.stdout
