"""What wrappers in the worker have finished writing stays, and they go on from there."""

import warnings

import gymnasium
import numpy as np
import pytest
import stacks
from stable_baselines3.common.monitor import load_results

import simd_client
from tests.client.test_carried_state import Run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


@pytest.mark.parametrize("fault", ["kill", "load"])
def test_a_monitor_in_the_worker_has_each_episode_once(daemon, tmp_path, fault):
    env = daemon.make(stacks.monitored, folder=str(tmp_path), steps=4, on_crash="replay")
    Run(env, daemon).play(24, {18: fault})
    found = load_results(str(tmp_path))
    assert found["l"].tolist() == [4] * 6 and found["index"].tolist() == list(range(6))


def test_a_video_that_was_finished_stays(daemon, tmp_path):
    def record():
        env = gymnasium.make("CartPole-v1", max_episode_steps=4, render_mode="rgb_array")
        return gymnasium.wrappers.RecordVideo(env, str(tmp_path), episode_trigger=lambda episode: episode % 2 == 0)

    def kill():
        written.append((tmp_path / "rl-video-episode-0.mp4").read_bytes())
        Run.kill(run)

    run, written = Run(daemon.make(record, on_crash="replay"), daemon), []
    run.kill = kill
    run.play(11, {10: "kill"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"rl-video-episode-{number}.mp4" for number in (0, 2)]
    assert written == [(tmp_path / "rl-video-episode-0.mp4").read_bytes()]


def test_a_load_that_could_not_log_its_episodes_raises_until_it_can(daemon, tmp_path):
    folder = tmp_path / "logs"
    venv = simd_client.sb3.make_vec_env("CartPole-v1", 1, monitor_dir=folder, on_crash="replay", **daemon.keywords)
    venv.reset()
    saved = simd_client.save(venv)
    venv.close()
    folder.rename(tmp_path / "moved")
    folder.touch()
    with pytest.raises(simd_client.SimdError, match="cannot log to its monitor_dir"):
        simd_client.load(saved, **daemon.keywords)
    folder.unlink()
    simd_client.load(saved, **daemon.keywords).close()
    assert (folder / "0.monitor.csv").exists()


def test_monitor_dir_goes_on_after_a_load(daemon, tmp_path):
    keywords = {"monitor_dir": tmp_path, "env_kwargs": {"max_episode_steps": 4}, **daemon.keywords}
    venv = simd_client.sb3.make_vec_env("CartPole-v1", 1, seed=0, on_crash="replay", **keywords)
    venv.reset()
    for step in range(24):
        if step == 18:
            data = simd_client.save(venv)
            venv.close()
            venv = simd_client.load(data, **daemon.keywords)
        venv.step(np.array([step % 2]))
    venv.close()
    found = load_results(str(tmp_path))
    assert found["l"].tolist() == [4] * 6 and found["index"].tolist() == list(range(6))


def test_a_monitors_file_outlives_a_crash_that_is_not_replayed(daemon, tmp_path):
    with daemon.make(stacks.monitored, folder=str(tmp_path), steps=1) as env:
        env.reset(), env.step(0)
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(0)
        wait_until(lambda: daemon.admin.instance(env.instance_id)["state"] in ("ready", "attached"))
    assert load_results(str(tmp_path))["l"].tolist() == [1]


def recorded(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("way", ["held", "native", "appended", "at close"])
@pytest.mark.parametrize("fault", ["kill", "recycle", "save"])
def test_a_recording_is_as_with_no_fault_or_else_the_old_one_is_kept_and_named(daemon, tmp_path, way, fault):
    keywords = {
        "path": str(tmp_path / "run.rec"),
        "way": way,
        "recycle_after_episodes": 3 if fault == "recycle" else None,
    }
    run = Run(daemon.make({"factory": "homemade:Recorder"}, on_crash="replay", **keywords), daemon)
    run.save = lambda: (simd_client.save(run.env), simd_client.save(run.env, check=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.play(18, {10: fault})
    if way in ("appended", "at close") or fault == "save":
        assert recorded(tmp_path) == {"run.rec": "1,2,3,4,5,"}
    else:
        files = recorded(tmp_path)
        assert files.pop("run.before-restart-1.rec") == "1,2,3," and files.pop("run.rec").endswith("4,5,") and not files
        assert any(str(tmp_path / "run.before-restart-1.rec") in str(warning.message) for warning in caught)


@pytest.mark.parametrize("way", ["held", "native"])
def test_a_restart_that_the_user_makes_no_use_of_leaves_the_recording(daemon, tmp_path, way):
    with daemon.make({"factory": "homemade:Recorder"}, path=str(tmp_path / "run.rec"), way=way) as env:
        env.reset(), env.reset()
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(0)
        daemon.wait_for(env.instance_id, generation=2, state="attached")
    assert recorded(tmp_path) == {"run.rec": "1,2,"}


def test_a_file_that_close_overwrites_is_kept_and_named_by_close(daemon, tmp_path):
    env = daemon.make({"factory": "homemade:Recorder"}, path=str(tmp_path / "run.rec"), way="overwritten at close")
    env.reset(), env.reset()
    daemon.admin.restart(env.instance_id)
    env.reset()
    with pytest.warns(simd_client.SimdWarning, match=r"kept in .*run\.before-restart-1\.rec"):
        env.close()
    assert recorded(tmp_path) == {"run.rec": "1,", "run.before-restart-1.rec": "1,2,"}
