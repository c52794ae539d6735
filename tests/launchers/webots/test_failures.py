import signal
import socket
from pathlib import Path

import psutil
import pytest

import simd_client
from simd.simulators.webots import adapter
from simd.worker.faults import Unbuildable
from tests.launchers.webots import stand_in
from tests.launchers.webots.support import (
    FORWARD,
    REAL,
    WORLD,
    each_family,
    entry,
    links_into,
    newest,
    project,
    releases,
    simulator_of,
)
from tests.support.daemon import wait_until_gone
from tests.support.waiting import wait_until


def keep_stepping(env):
    wait_until(lambda: env.step(0) is None, what="the step to fail")


@each_family
def test_a_world_that_fails_to_load_is_reported_in_webots_own_words(serve, release, tmp_path):
    world = project(tmp_path, WORLD.read_text().replace("WorldInfo {", "WorldInfo { {"))
    with pytest.raises(simd_client.SpawnFailed, match=r"could not load the world.*beacon\.wbt") as caught:
        serve(world=world).make("w")
    assert "[Webots] ERROR:" in str(caught.value) and "error: Expected" in str(caught.value)


@newest
def test_a_flag_that_webots_refuses_is_reported(serve, release):
    with pytest.raises(simd_client.SpawnFailed, match=r"(?s)lost Webots, which exited with code 1.*invalid option"):
        serve(flags=["--no-such-flag"]).make("w")


@releases("R2025a", since="R2022b")
def test_a_robot_that_never_appears_times_out_with_those_that_did(serve, release):
    with pytest.raises(simd_client.SpawnFailed, match=r"(?s)start_timeout.*seeker"):
        serve(robot="finder", connects_other_robots=True, start_timeout=60 if REAL else 3).make("w")


@releases("R2020b", "R2025a")
def test_a_crash_names_webots_and_the_signal_and_a_reset_starts_another(shared, release):
    with shared.make(release) as env:
        first, _ = env.reset(seed=0)
        webots = simulator_of(env)
        webots.send_signal(signal.SIGSEGV)
        with pytest.raises(simd_client.SimulatorCrashed, match="lost Webots, which was killed by SIGSEGV") as caught:
            keep_stepping(env)
        assert "[Webots] " in str(caught.value)
        assert (env.reset(seed=0)[0] == first).all()
        assert env.webots_pid() != webots.pid


@newest
def test_a_webots_that_quits_in_order_is_a_crash_too(shared, release):
    with shared.make(release) as env:
        env.reset(seed=0)
        simulator_of(env).terminate()
        with pytest.raises(simd_client.SimulatorCrashed, match=r"lost Webots|dismissed its controller"):
            keep_stepping(env)


@newest
def test_a_hung_webots_times_out_and_is_killed(serve, release):
    with serve(pause_when_idle=False).make("w", step_timeout=1) as env:
        env.reset(seed=0)
        webots = simulator_of(env)
        webots.suspend()
        with pytest.raises(simd_client.SimulatorTimeout, match=r"\[Webots\] "):
            env.step(FORWARD)
        wait_until_gone([webots])


@newest
def test_a_controller_that_ends_silently_is_a_crash(shared, release):
    with shared.make(release) as env:
        webots = simulator_of(env)
        with pytest.raises(simd_client.SimulatorCrashed, match=r"(?s)exited with code 0.*\[Webots\] "):
            env.vanish()
        wait_until_gone([webots])


@newest
@pytest.mark.parametrize("method", ["step"] if REAL else ["step", "stepBegin", "stepEnd", "Driver.step"])
def test_each_way_to_step_notices_that_webots_has_dismissed_it(shared, release, method):
    advice = r"call simulationReset\(\), never worldReload"
    with shared.make(release) as env, pytest.raises(simd_client.SimulatorCrashed, match=advice):
        env.dismissed_in(method)


@newest
def test_the_death_of_xvfb_is_named(shared, release):
    with shared.make(release) as env:
        env.reset(seed=0)
        name = env.environ()["DISPLAY"]
        next(process for process in shared.processes() if process.cmdline()[:2] == ["Xvfb", name]).kill()
        with pytest.raises(simd_client.SimulatorCrashed, match="lost Xvfb, which was killed by SIGKILL"):
            keep_stepping(env)


@newest
def test_the_start_scripts_child_is_never_orphaned(start_daemon, home_of, release, user):
    daemon = start_daemon({"envs": {"w": entry(home_of(release))}}, environ={"USER": user})

    def freeze_one():
        env = daemon.make("w")
        webots = simulator_of(env)
        ports = [link.laddr.port for link in webots.net_connections("tcp")]
        family = [webots, webots.parent()]
        webots.suspend()
        return env, family, ports

    def assert_gone(family, ports):
        wait_until(lambda: not any(map(psutil.Process.is_running, family)), what="no zombie to be left")
        for port in ports:
            socket.create_server(("127.0.0.1", port)).close()

    with daemon.make("w") as bystander:
        env, family, ports = freeze_one()
        env.close()
        assert_gone(family, ports)
        assert bystander.reset(seed=0)[0].any()

    env, family, ports = freeze_one()
    daemon.kill()
    assert_gone(family, ports)
    assert links_into(daemon.state_dir, user)
    daemon.start()
    assert links_into(daemon.state_dir, user) == []
    env.close()


@releases("R2025a", since="R2023b")
def test_a_shared_folder_that_is_not_the_users_own_is_refused(serve, release, user, tmp_path):
    planted = Path("/tmp/webots", f"{user}x")
    planted.parent.mkdir(exist_ok=True)
    planted.symlink_to(tmp_path)
    try:
        with pytest.raises(simd_client.SpawnFailed, match="not a folder of this user's"):
            serve(environment={"USER": planted.name}).make("w")
    finally:
        planted.unlink()


@pytest.mark.parametrize(
    ("pythons", "advice"), [(("37", "399"), "interpreter of version 3.99"), (("27", "37"), "need 3.8 or later")]
)
def test_a_module_for_another_python_is_explained(tmp_path, pythons, advice):
    home = stand_in.install(tmp_path / "webots", "R2021b", pythons)
    with pytest.raises(Unbuildable, match=f"no controller module.*{advice}"):
        adapter.load_library(home / "lib/controller")
