"""CoppeliaSim's ways of failing, which only the stand-in can be made to show."""

import os
import signal

import numpy as np
import psutil
import pytest

import simd_client

STILL = np.zeros(8, np.float32)


def worker_of(daemon, env):
    return psutil.Process(daemon.admin.instance(env.instance_id)["pid"])


def test_neither_the_daemons_qt_settings_nor_opencvs_reach_the_launch(daemon):
    with daemon.make("standin") as env:
        env.reset()  # The stand-in imports cv2, and aborts on any wrong Qt setting.
        environ = worker_of(daemon, env).environ()
        assert environ["QT_QPA_PLATFORM_PLUGIN_PATH"] == environ["COPPELIASIM_ROOT"]
        assert "QT_PLUGIN_PATH" not in environ
        (xvfb,) = [process for process in daemon.processes() if process.name() == "Xvfb"]
        assert environ["COPPELIASIM_ROOT"] not in xvfb.environ().get("LD_LIBRARY_PATH", "")


def test_a_segfault_that_exits_with_code_1_is_named_and_its_debris_blocks_nothing(daemon, standin):
    installed = sorted(standin.home.rglob("*"))
    with daemon.make("standin") as env:
        env.reset()
        worker = worker_of(daemon, env)
        root = worker.environ()["COPPELIASIM_ROOT"]
        assert os.path.exists(f"{root}/system/settings.dat")
        worker.send_signal(signal.SIGSEGV)
        with pytest.raises(simd_client.SimulatorCrashed, match="SIGSEGV") as raised:
            while True:
                env.step(STILL)
        assert raised.value.code == 1 and "signal 11" in raised.value.log_tail
        env.reset()
        assert not os.path.exists(root)
    assert sorted(standin.home.rglob("*")) == installed


def test_debris_in_the_shared_install_is_not_copied_and_closing_shuts_the_simulator_down(daemon, standin):
    debris = standin.home / "system/settings.dat"
    debris.write_text("running")
    try:
        with daemon.make("standin", start_timeout=60) as env:
            assert env.reset()[1]["task"] == "reach_target"
            instance_id = env.instance_id
        assert debris.read_text() == "running"
    finally:
        debris.unlink()
    daemon.wait_for(instance_id, state="stopped")
    assert "stand-in closed" in daemon.admin.logs(instance_id)


def test_a_blocked_launch_times_out_with_its_log(daemon, standin):
    standin.inject("hang_in_launch", 2)
    for seconds in (2, 15):  # The longer only where the machine was too busy to reach the launch.
        with pytest.raises(simd_client.SpawnFailed, match="start_timeout") as raised:
            daemon.make("standin", start_timeout=seconds)
        if "the last run crashed" in str(raised.value):
            return
    pytest.fail(f"the log is missing from: {raised.value}")


def test_an_argument_that_rlbench_never_reads_is_taken_with_a_warning(daemon):
    arm = {"name": "ee_pose_ik", "collision_checking": True}
    gripper = {"name": "joint_position", "detach_before_open": False}
    with daemon.make("standin", arm_action_mode=arm, gripper_action_mode=gripper) as env:
        assert "never reads collision_checking or detach_before_open" in daemon.admin.logs(env.instance_id)


def test_a_broken_gl_fails_the_start_and_not_the_first_step(daemon, standin):
    standin.inject("bad_gl")
    with pytest.raises(simd_client.SpawnFailed, match="SIGSEGV"):
        daemon.make("standin", cameras=["front"])


def test_a_hung_step_times_out_and_a_reset_mends_it(daemon, standin):
    with daemon.make("hasty", step_timeout=0.2) as env:
        env.reset()
        standin.inject("hang_in_step")
        with pytest.raises(simd_client.SimulatorTimeout):
            env.step(STILL)
        assert env.reset()[1]["task"] == "reach_target"


def test_a_failed_native_call_replaces_the_process_but_a_failed_placement_does_not(daemon, standin):
    with daemon.make("standin") as env:
        standin.inject("no_placement")
        with pytest.raises(simd_client.RemoteError, match="TaskEnvironmentError"):
            env.reset()
        env.reset()
        assert daemon.admin.instance(env.instance_id)["generation"] == 1
        standin.inject("lose_scene")
        with pytest.raises(simd_client.SimulatorCrashed, match="V-REP"):
            env.step(STILL)
        env.reset()
        env.step(STILL)
        assert daemon.admin.instance(env.instance_id)["generation"] == 2


def test_a_dead_x_server_is_named_as_the_cause(daemon):
    with daemon.make("standin") as env:
        env.reset()
        (xvfb,) = [process for process in daemon.processes() if process.name() == "Xvfb"]
        xvfb.kill()
        with pytest.raises(simd_client.SimulatorCrashed, match="lost Xvfb"):
            while True:
                env.step(STILL)
        env.reset()


def test_only_what_is_asked_for_is_drawn(daemon):
    cameras = {"wrist": {"renderer": "opengl", "depth": True, "depth_in_meters": True}, "front": {}}
    with daemon.make("standin", render_mode="rgb_array", cameras=cameras) as env:
        env.reset()
        env.render()
        before = env.task_env.frames_drawn
        observation = env.step(STILL)[0]
        assert env.task_env.frames_drawn - before == 2
        assert (observation["wrist_rgb"][0, 0, 2], observation["front_rgb"][0, 0, 2]) == (1, 3)
        assert observation["wrist_depth"].max() > 1


def test_a_failed_demo_gives_its_reason_and_leaves_the_action_mode_working(daemon, standin):
    with daemon.make("standin", arm_action_mode="joint_velocity") as env:
        env.reset()
        standin.inject("bad_demo")
        with pytest.raises(simd_client.RemoteError, match=r"DemoFailed.*path for waypoint 0"):
            env.record_demo()
        env.reset()
        assert env.step(np.ones(8))[0]["joint_positions"].all()


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"task": "stack_block"}, "Did you mean stack_blocks"),
        ({"dataset_root": "/tmp"}, "dataset_root: unknown key"),
        ({"task": None}, "no task is named"),
        ({"camera": "front"}, "did you mean 'cameras'"),
        ({"action_low": [0, 0]}, "action_low has 2 numbers, but this action mode takes 8"),
        ({"task_state_size": 2}, "raise task_state_size"),
    ],
)
def test_bad_kwargs_fail_the_spawn_with_the_cause(daemon, kwargs, cause):
    with pytest.raises(simd_client.SpawnFailed, match=cause):
        daemon.make("standin", **kwargs)


@pytest.mark.parametrize("name", ["old", "gym", "moved"])
def test_other_interpreters_a_prefix_and_an_install_moved_to_an_accented_path_work(daemon, name):
    with daemon.make(name) as env:
        env.reset(seed=1)
        assert env.step(STILL)[3]
        assert ("PREFIXED" in worker_of(daemon, env).environ()) == (name == "old")


@pytest.mark.parametrize(("missing", "advice"), [("rlbench.action_modes", "-e RLBench"), ("pyrep", "PyRep.git")])
def test_the_advice_for_a_broken_fork_does_not_replace_it_with_the_makers_version(daemon, tmp_path, missing, advice):
    (tmp_path / "rlbench").mkdir()
    (tmp_path / "rlbench/__init__.py").write_text(f"raise ModuleNotFoundError('none', name={missing!r})")
    with pytest.raises(simd_client.SpawnFailed, match=advice) as raised:
        daemon.make({"id": "no-rlbench", "path": tmp_path})
    assert "stepjam/RLBench" not in str(raised.value)


def test_a_broken_install_is_named(daemon):
    with pytest.raises(simd_client.SpawnFailed, match=r"RLBench is not installed.*git\+https") as raised:
        daemon.make("no-rlbench")
    assert "pip install rlbench" not in str(raised.value)
    with pytest.raises(simd_client.SpawnFailed, match="only ASCII paths"):
        daemon.make("accented")


def test_a_state_folder_that_coppeliasim_would_hang_on_is_refused(start_daemon, standin, tmp_path):
    config = {"envs": {"reach": standin.entry(task="reach_target")}}
    daemon = start_daemon(config, args=[f"--state-dir={tmp_path}/état"], token="a-token-for-this-test")
    with pytest.raises(simd_client.SpawnFailed, match=r"ASCII.*--state-dir"):
        daemon.make("reach")
