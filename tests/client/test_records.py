"""What wrappers in the worker have finished writing stays, and they go on from there."""

import os

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

import simd_client
from tests.client.test_carried_state import Run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


@pytest.mark.parametrize("fault", ["kill", "load"])
def test_a_monitor_in_the_worker_has_each_episode_once(daemon, tmp_path, fault):
    env = daemon.make(
        lambda: Monitor(gymnasium.make("CartPole-v1", max_episode_steps=4), str(tmp_path)), on_crash="replay"
    )
    Run(env, daemon).play(24, {18: fault})
    found = load_results(str(tmp_path))
    assert found["l"].tolist() == [4] * 6 and found["index"].tolist() == list(range(6))


def test_a_video_that_was_finished_stays(daemon, tmp_path):
    def record():
        env = gymnasium.make("CartPole-v1", max_episode_steps=4, render_mode="rgb_array")
        return gymnasium.wrappers.RecordVideo(env, str(tmp_path), episode_trigger=lambda episode: episode % 2 == 0)

    def kill():
        written.append(os.stat(tmp_path / "rl-video-episode-0.mp4").st_mtime_ns)
        Run.kill(run)

    run, written = Run(daemon.make(record, on_crash="replay"), daemon), []
    run.kill = kill
    run.play(11, {10: "kill"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"rl-video-episode-{number}.mp4" for number in (0, 2)]
    assert written == [os.stat(tmp_path / "rl-video-episode-0.mp4").st_mtime_ns]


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
    with daemon.make(lambda: Monitor(gymnasium.make("CartPole-v1", max_episode_steps=1), str(tmp_path))) as env:
        env.reset(), env.step(0)
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed):
            env.step(0)
        wait_until(lambda: daemon.admin.instance(env.instance_id)["state"] in ("ready", "attached"))
    assert load_results(str(tmp_path))["l"].tolist() == [1]
