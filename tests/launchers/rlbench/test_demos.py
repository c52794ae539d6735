"""Demo collection. Tests of `reach` run on the real simulator where there is one."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

import simd_client
from simd_client import demos
from simd_client.demos import writer
from simd_client.demos.reader import MANIFEST
from tests.support.daemon import ROOT, SIMD, Daemon, venv_python
from tests.support.waiting import wait_until

FORMAT_1 = Path(__file__).with_name("format1")  # As written by the release that brought the format.


@pytest.fixture
def out(tmp_path):
    return tmp_path / "demos"


@pytest.fixture
def collect(daemon, out):
    def run(env, episodes, folder=out, **keywords):
        return demos.collect(env, episodes, folder, **{**daemon.keywords, **keywords})

    return run


@pytest.fixture(scope="module")
def strict_daemon(shared_standin, tmp_path_factory):
    """Restricted, and with small messages."""
    closed = shared_standin.entry(task="reach_target")
    allowed = {**closed, "allowed_methods": ["record_demo", "read_demo"], "allowed_kwargs": ["observation_mode"]}
    big = {**allowed, "cameras": {"front": {"point_cloud": True, "image_size": 256}}}
    envs = {"closed": closed, "open": {**allowed, "image_size": 4}, "big": big}
    config = {"restrict": True, "server": {"max_message_size": "5MB"}, "envs": envs}
    with Daemon(tmp_path_factory.mktemp("d"), config) as daemon:
        yield daemon


def placements(stored):
    return [episode["task_low_dim_state"][0].round(4).tolist() for episode in stored]


def files(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".simd-lock")


def test_an_episode_is_plain_arrays_and_its_start_can_be_replayed(daemon, collect, transport):
    cameras = {"front": {"depth": True, "point_cloud": True, "mask": True}}
    (episode,) = collect("reach", 1, cameras=cameras, renderer="opengl", variation=4, transport=transport)
    frames = episode.length
    expected = {
        "front_rgb": ((frames, 128, 128, 3), np.uint8),
        "front_depth": ((frames, 128, 128), np.float32),
        "front_point_cloud": ((frames, 128, 128, 3), np.float64),
        "front_camera_intrinsics": ((frames, 3, 3), np.float64),
        "gripper_open": ((frames,), np.float64),
        "gripper_matrix": ((frames, 4, 4), np.float64),
        "joint_poses": ((frames, 7, 7), np.float64),
        "joint_position_action": ((frames - 1, 8), np.float64),
    }
    with np.load(episode.path, allow_pickle=False) as archive:
        assert {name: (archive[name].shape, archive[name].dtype) for name in expected} == expected
        for name, array in episode.items():
            np.testing.assert_array_equal(array, archive[name])
    assert "wrist_rgb" not in episode and (episode.task, episode.variation) == ("reach_target", 4)
    np.testing.assert_allclose(episode["joint_position_action"][:, :7], episode["joint_positions"][1:], atol=0.1)
    with daemon.make("reach", task="push_button") as env:
        observation, info = env.reset(options={"reset_to_demo": episode.start})
    assert (info["text_descriptions"], info["variation"]) == (episode.descriptions, 4)
    np.testing.assert_allclose(observation["task_low_dim_state"], episode["task_low_dim_state"][0], atol=1e-4)


def test_the_command_collects_in_parallel_shows_progress_and_resumes(daemon, out):
    first = daemon.cli("demos", "reach", "--episodes", 4, "--parallel", 2, "--out", out, "--all-variations")
    assert first.returncode == 0, first.stderr
    assert "4/4 demos" in first.stderr and f"{out} has 4 demos" in first.stdout
    before = demos.load(out)
    lost, inode = placements(before)[1], before[0].path.stat().st_ino
    before[1].path.unlink()

    second = daemon.cli("demos", "reach", "-n", 5, "-p", 8, "-o", out, "--all-variations", "--json")
    assert json.loads(second.stdout) == {"folder": str(out), "episodes": 5, "seed": before.seed}
    assert second.stderr.startswith("3/5 demos")
    after = demos.load(out)
    assert [(episode.index, episode.variation) for episode in after] == [(n, n) for n in range(5)]
    assert placements(after)[1] == lost and after[0].path.stat().st_ino == inode
    assert daemon.admin.instances() == []


@pytest.mark.filterwarnings("error::simd_client.SimdWarning")
def test_a_new_process_records_no_earlier_demo_again(daemon):
    with daemon.make("reach") as env:
        for seed in range(6):
            env.reset(seed=seed)
            env.record_demo()
        daemon.signal_worker(env.instance_id)
        with pytest.raises(RuntimeError, match="holds no demo"):
            env.read_demo("joint_positions", 0, 1)


def test_episodes_follow_from_the_seed_whatever_the_parallelism(collect, tmp_path):
    alone = placements(collect("reach", 3, tmp_path / "a", seed=1))
    assert len({str(place) for place in alone}) == 3
    assert placements(collect("reach", 3, tmp_path / "b", seed=1, parallel=2, recycle_after_episodes=1)) == alone


def test_folders_with_no_seed_given_get_different_ones(tmp_path):
    assert len({writer.begin_or_resume(tmp_path / name, "simd-demos", {}, None) for name in "ab"}) == 2


def test_a_demo_larger_than_a_message_is_streamed_in_order(strict_daemon, standin, out):
    daemon = strict_daemon
    standin.inject("second_try", 3)
    (episode,) = demos.collect("big", 1, out, **daemon.keywords)
    cloud = episode["front_point_cloud"]
    assert cloud.nbytes > 10**7
    np.testing.assert_array_equal(cloud[:, -1, -1, -1], episode["joint_positions"][:, 0])
    assert episode.start["num_reset_attempts"] == 2
    with daemon.make("big") as env:
        replayed, _ = env.reset(options={"reset_to_demo": episode.start})
    np.testing.assert_array_equal(replayed["task_low_dim_state"], np.float32(episode["task_low_dim_state"][0]))


def test_a_folder_of_format_1_opens_whole_and_is_resumed_as_it_was_begun(collect, out):
    shutil.copytree(FORMAT_1, out)
    (old,) = demos.load(out)
    with np.load(old.path) as archive:
        expected = {name: archive[name] for name in archive.files if name != "episode.json"}
    np.testing.assert_equal(dict(old), expected)
    facts = (old.length, old.descriptions, old.start)
    old.path.unlink()
    new, _ = collect("standin", 2, variation=2, cameras={"front": {"depth": True}}, image_size=4)
    assert (new.length, new.descriptions, new.start) == facts and list(new) == list(expected)
    np.testing.assert_array_equal(new["front_rgb"], expected["front_rgb"])


def test_failed_crashed_and_hung_demos_are_tried_again(collect, standin, out):
    for fault in ("bad_demo", "segfault_in_demo", "hang_in_demo", "lose_scene_in_demo"):
        standin.inject(fault)
    reports = []
    stored = collect("hasty", 4, parallel=2, reset_timeout=1.5, progress=reports.append)
    assert len(stored) == 4 and reports[-1].done == 4 and reports[-1].failures >= 4
    problems = "\n".join(report.problem or "" for report in reports)
    for cause in ("path for waypoint", "SIGSEGV", "reset_timeout", "exited with code 70"):
        assert cause in problems
    assert files(out) == ["demos.json", *(f"episode-00000{n}.npz" for n in range(4))]


def test_an_episode_that_keeps_failing_is_reported_and_the_rest_are_kept(collect, standin, out):
    standin.inject("bad_demo", 2)
    with pytest.raises(demos.DemosIncomplete, match=r"(?s)2 of 3 demos.*all 2 attempts: 0\..*waypoint"):
        collect("standin", 3, attempts=2)
    assert [episode.index for episode in demos.load(out)] == [1, 2]
    assert len(collect("standin", 3)) == 3


def test_a_task_that_never_succeeds_is_given_up_early(collect, standin):
    standin.inject("bad_demo", 1000)
    with pytest.raises(demos.DemosIncomplete, match="0 of 100 demos"):
        collect("standin", 100)
    assert len(standin.pending_faults()) > 500


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_command_ends_its_instances_and_can_be_resumed(daemon, standin, collect, out, stop):
    standin.inject("hang_in_demo")
    command = [*SIMD, "demos", "hasty", "-n", "3", "-p", "2", "-o", out]
    with subprocess.Popen(command, env=daemon.client_environ, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(list(out.glob("episode-*"))) == 2, 60)
            with pytest.raises(demos.BadDemoFolder, match="another collection"), MANIFEST.claim(out):
                pass
            process.send_signal(stop)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "the same command resumes" in errors and "Traceback" not in errors
    wait_until(lambda: daemon.admin.instances() == [])
    (out / ".simd-partial-episode-000009").write_text("cut short")
    assert len(collect("standin", 3)) == 3 and len(files(out)) == 4


def test_a_write_that_fails_leaves_no_episode(daemon, out):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    with_grpc = f"simd_client.demos.collect('standin', 2, {str(out)!r}, transport='grpc')"
    command = [SIMD[0], "-B", "-c", f"import simd_client.demos; {with_grpc}"]
    result = subprocess.run(command, env=daemon.client_environ, preexec_fn=limit_file_size, capture_output=True)
    assert b"File too large" in result.stderr
    assert files(out) == ["demos.json"]


def test_a_terminal_gets_a_progress_bar(daemon, out):
    screen, terminal = pty.openpty()
    command = [*SIMD, "demos", "standin", "-n", "2", "-o", out]
    subprocess.run(command, env={**daemon.client_environ, "TERM": "xterm"}, stderr=terminal, check=True, timeout=90)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file:
        while b"2/2" not in shown:
            shown += file.read(4096)
    assert b"0 failed attempts" in shown


def test_a_folder_never_mixes_settings_and_foreign_folders_are_left_alone(collect, out, tmp_path):
    shutil.copytree(FORMAT_1, out)
    with pytest.raises(demos.BadDemoFolder, match=r"(?s)task = 'reach_target', not 'push_button'.*seed = 5, not 2"):
        collect("standin", 2, task="push_button", seed=2)
    with pytest.raises(demos.BadDemoFolder, match="holds other files"):
        collect("standin", 1, tmp_path)
    assert files(tmp_path) == ["demos"] and len(demos.load(out)) == 1
    with pytest.raises(simd_client.SimdError, match="not an RLBench env"):
        collect("CartPole-v1", 1, tmp_path / "cart")
    with pytest.raises(ValueError, match="parallel must be a whole number from 1 up"):
        collect("standin", 1, parallel=0)


def test_the_loader_names_damage_and_refuses_other_versions_and_pickles(out, tmp_path):
    shutil.copytree(FORMAT_1, out)
    shutil.copy(out / "episode-000000.npz", out / "episode-000001.npz")
    stored = demos.load(out)
    with pytest.raises(KeyError, match="was not recorded"):
        stored[-1]["wrist_rgb"]
    with zipfile.ZipFile(stored[0].path, "a") as archive, archive.open("objects.npy", "w") as member:
        np.save(member, np.array([{}], object))
    with pytest.raises(demos.BadDemoFolder, match="allow_pickle"):
        stored[0]["objects"]
    os.truncate(stored[1].path, 1000)
    with pytest.raises(demos.BadDemoFolder, match=r"episode-000001\.npz is damaged"):
        stored[:2]
    manifest = out / "demos.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(demos.BadDemoFolder, match="format version 2, and this simd reads up to 1"):
        demos.load(out)
    with pytest.raises(demos.BadDemoFolder, match="holds no collection of demos"):
        demos.load(tmp_path)


def test_a_restricted_daemon_must_allow_the_two_methods(strict_daemon, out):
    with pytest.raises(simd_client.RemoteError, match="restricted"):
        demos.collect("closed", 1, out / "a", **strict_daemon.keywords)
    assert len(demos.collect("open", 1, out / "b", layout="rlbench", **strict_daemon.keywords)) == 1


def test_a_client_on_the_oldest_python_collects_and_loads(daemon, out):
    code = f"from simd_client import demos; print(demos.collect('standin', 1, {str(out)!r})[0]['gripper_pose'].ndim)"
    assert daemon.python(code, venv_python("old"), PYTHONPATH=str(ROOT / "clients")) == "2\n"
