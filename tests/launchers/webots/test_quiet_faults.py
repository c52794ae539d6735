"""What a running Webots does without failing: it loses nodes and controllers, spins, and leaves files."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import simd_client
from simd.host.logs import Log
from simd.simulators.webots.launcher import WebotsConfig, WebotsLauncher
from simd.simulators.webots.launcher.console import Console
from tests.launchers.webots import stand_in
from tests.launchers.webots.support import FORWARD, REAL, WORLD, newest, project, releases, simulator_of
from tests.support.daemon import venv_python, wait_until_gone
from tests.support.waiting import wait_until

RIVAL = 'Robot {\n  name "rival"\n  controller "rival"\n}\n'
RIVALS_CONTROLLER = """
import os, sys, time
print("the rival runs in", sys.prefix, flush=True)
while not os.path.exists({trigger!r}):
    time.sleep(0.02)
sys.exit(3)
"""


@releases("R2022a", "R2025a")
def test_a_world_that_lost_a_node_does_not_start(serve, release, tmp_path):
    world = project(tmp_path, WORLD.read_text() + "Wall {\n}\n")
    (tmp_path / "worlds/.beacon.wbproj").unlink()  # As in most repositories.
    with pytest.raises(simd_client.SpawnFailed, match=r"without a node: .*Skipped unknown 'Wall'.*Declare it"):
        serve(world=world).make("w")


@releases("R2025a", since="R2022b")
def test_a_proto_that_cannot_be_downloaded_is_named_with_the_mend(serve, release, tmp_path):
    text = WORLD.read_text().replace("\nWorldInfo", '\nEXTERNPROTO "https://127.0.0.1:9/Wall.proto"\nWorldInfo')
    with pytest.raises(simd_client.SpawnFailed, match=r"downloading EXTERNPROTO 'Wall'.*once with a network"):
        serve(world=project(tmp_path, text + "Wall {\n}\n")).make("w")


@newest
def test_other_errors_reach_the_trainer_as_warnings(serve, release, tmp_path):
    world = project(tmp_path, WORLD.read_text().replace('name "floor"', 'name "floor"\n  colour 1'))
    warning = r"Webots reports: .*Skipped unknown 'colour' field"
    with pytest.warns(simd_client.SimdWarning, match=warning), serve(world=world).make("w") as env:
        assert env.reset(seed=0)[0].any()


def test_no_flood_or_split_hides_a_line_and_warnings_are_few():
    warnings, faults = [], []
    console = Console(SimpleNamespace(output=SimpleNamespace(own=Log()), end=faults.append), 1, warnings.append)
    console.start_ending_on_faults()
    console.write(b"ipc://1/seeker\nipc://1/hidden\nINFO: 'a' controller exited successfully.\n")
    assert warnings == ["Webots waits for each synchronous extern robot, and has several: hidden, seeker."]
    console.write(b"".join(b"ERROR: number %d\n" % (number // 2) for number in range(1000)) + b"WARNING: 'a' contr")
    assert warnings[1:3] == ["Webots reports: number 0", "Webots reports: number 1"] and len(warnings) == 10
    assert faults == []
    console.write(b"oller crashed.\n" + b"chatter\n" * 100_000)
    assert "'a' controller crashed" in faults[0]


@newest
def test_another_robots_controller_runs_in_the_envs_python_and_its_death_is_a_crash(serve, release, tmp_path):
    world, trigger = project(tmp_path, WORLD.read_text() + RIVAL), tmp_path / "die"
    daemon = serve(world=world, python=venv_python("old"))
    with pytest.raises(simd_client.SpawnFailed, match="could not start another robot's controller: rival"):
        daemon.make("w")
    (tmp_path / "controllers/rival").mkdir(parents=True)
    (tmp_path / "controllers/rival/rival.py").write_text(RIVALS_CONTROLLER.format(trigger=str(trigger)))
    with daemon.make("w") as env:
        env.reset(seed=0)
        wait_until(lambda: f"runs in {Path(venv_python('old')).parents[1]}" in daemon.admin.logs(env.instance_id))
        trigger.touch()
        with pytest.raises(simd_client.SimulatorCrashed, match="'rival' controller exited with status: 3"):
            wait_until(lambda: env.step(0) is None)


@newest
def test_an_idle_webots_is_stopped_and_any_call_wakes_it(shared, release):
    with shared.make(release, step_timeout=30) as env:
        fresh, _ = env.reset(seed=0)
        webots = simulator_of(env)

        def once_stopped(call, *arguments):
            wait_until(lambda: webots.status() == psutil.STATUS_STOPPED)
            return call(*arguments)

        assert once_stopped(env.step, FORWARD)[1] > 0
        # On a busy host it may have been stopped again before the env has looked.
        assert any(once_stopped(env.state_in_a_call, webots.pid) != "T" for _ in range(3))
        assert (env.reset(seed=0)[0] == fresh).all()
        wait_until(lambda: webots.status() == psutil.STATUS_STOPPED)
    wait_until_gone([webots])


@pytest.mark.skipif(bool(REAL), reason="the example has no noisy sensor")
@newest
def test_the_seed_reaches_webots_noise_and_later_episodes_follow_from_it(shared, release):
    with shared.make(release) as env:

        def noises(seed):
            return [(env.reset(seed=each), env.noise())[1] for each in (seed, None, None)]

        first = noises(1)
        assert len({*first, *noises(2**40 + 2)}) == 6
        assert noises(1) == first


@releases("R2020b", "R2025a")
def test_the_project_is_left_as_it_was_and_nothing_stays_in_shared_memory_or_tmp(serve, release, tmp_path):
    world = project(tmp_path, WORLD.read_text())
    before = {path: path.read_bytes() for path in tmp_path.glob("worlds/*")}
    with serve(world=world, pause_when_idle=False).make("w") as env:
        env.reset(seed=0)
        webots, tmp = simulator_of(env), Path(env.environ()["TMPDIR"]).resolve()
        assert webots.environ()["LP_NUM_THREADS"] == "1"
    wait_until_gone([webots])
    wait_until(lambda: not tmp.exists() and not list(Path("/dev/shm").glob(f"snap.webots.*_{webots.pid}_*")))
    assert {path: path.read_bytes() for path in tmp_path.glob("worlds/*")} == before and len(before) >= 2


@newest
def test_a_webots_that_logs_its_performance_quits_in_order_though_it_was_stopped(serve, release, tmp_path):
    world, layout = project(tmp_path, WORLD.read_text()), tmp_path / "worlds/.beacon.wbproj"
    with serve(world=world, flags=[f"--log-performance={tmp_path}/log"]).make("w") as env:
        webots = simulator_of(env)
        wait_until(lambda: webots.status() == psutil.STATUS_STOPPED)
    wait_until((tmp_path / "log").exists)
    assert layout.read_bytes() == WORLD.with_name(layout.name).read_bytes() or release < "R2022b"


def test_the_doctor_names_missing_libraries(tmp_path):
    home = stand_in.install(tmp_path / "webots", "R2025a")
    env = WebotsConfig(home=home, world=WORLD, factory="a:b")
    assert WebotsLauncher().examine(env).state == "healthy"
    plugin = home / "lib/webots/qt/plugins/platforms/libqxcb.so"
    plugin.parent.mkdir(parents=True)
    plugin.write_bytes(Path(shutil.which("true")).read_bytes().replace(b"libc.so.6", b"libq.so.6"))
    health = WebotsLauncher().examine(env)
    assert health.state == "unhealthy" and "lacks libq.so.6" in health.detail and ".deb" in health.remedy
