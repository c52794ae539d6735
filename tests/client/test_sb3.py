"""The SB3 VecEnv, with SB3's own as the oracle, and the examples that use it."""

import contextlib
import itertools
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.error import NoAsyncCallError, ResetNeeded
from misbehaving import FINE, SEGFAULT
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor, load_results

import simd_client
from tests.support.daemon import ROOT, venv_python
from tests.support.equality import assert_same
from tests.support.interrupts import interrupted_at


def rollout(venv, steps):
    venv.action_space.seed(0)
    record = [venv.reset(), list(venv.reset_infos)]
    for _ in range(steps):
        result = venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)]))
        for info in result[3]:
            info.get("episode", {}).pop("t", None)
        record += [result, list(venv.reset_infos)]
    venv.close()
    return record


@pytest.mark.parametrize(
    ("env_id", "kwargs"), [("CartPole-v1", {}), ("HalfCheetah-v5", {"max_episode_steps": 20}), ("Taxi-v4", {})]
)
def test_output_equals_sb3s_own_vec_env(daemon, transport, env_id, kwargs):
    remote = simd_client.sb3.make_vec_env(env_id, 3, seed=2, env_kwargs=kwargs, transport=transport, **daemon.keywords)
    assert remote.render_mode == "rgb_array" and remote.env_is_wrapped(Monitor) == [True] * 3
    assert_same(rollout(remote, 60), rollout(env_util.make_vec_env(env_id, 3, seed=2, env_kwargs=kwargs), 60))


def test_attributes_methods_images_and_monitor_files(daemon, tmp_path):
    venv = simd_client.sb3.make_vec_env("probes:Counter-v0", 2, monitor_dir=tmp_path, **daemon.keywords)
    venv.set_options([{"level": 1}, {}])
    venv.reset()
    assert venv.reset_infos == [{"options": {"level": 1}}, {}]
    venv.set_attr("gain", 2.0, indices=1)
    assert venv.get_attr("gain") == [1, 2] and venv.has_attr("length") and not venv.has_attr("nope")
    for _ in range(5):
        venv.step_async(np.ones(2, int))
        assert venv.env_method("echo", 1, indices=[0]) == [((1,), {})]
        venv.step_wait()
    assert [image.shape for image in venv.get_images()] == [(16, 16, 3)] * 2
    venv.close()
    assert sorted(load_results(str(tmp_path))["r"]) == [5, 10]


def test_a_crash_is_a_truncated_episode_and_hers_reward_still_works(daemon, transport):
    keywords = {"on_crash": "truncate", "transport": transport, **daemon.keywords}
    venv = simd_client.sb3.make_vec_env("misbehaving:Misbehaving-v0", 2, **keywords)
    venv.reset()
    last = venv.step(np.array([FINE, FINE]))[0]
    with pytest.warns(simd_client.SimdWarning, match="SIGSEGV"):
        observations, _, dones, (info, _) = venv.step(np.array([SEGFAULT, FINE]))
    assert (list(dones), list(observations[:, 0]), info["TimeLimit.truncated"]) == ([True, False], [0, 2], True)
    assert (info["episode"]["l"], list(info["terminal_observation"])) == (1, list(last[0]))
    daemon.tree(venv.instance_ids[0])[1].kill()
    infos = np.array([{}, {}], dtype=object)
    assert_same(venv.env_method("compute_reward", np.ones(2), np.zeros(2), infos, indices=[0]), [np.ones(2)])
    venv.close()


def test_envs_that_are_lost_together_are_each_truncated(daemon):
    venv = simd_client.sb3.make_vec_env("misbehaving:Misbehaving-v0", 3, on_crash="truncate", **daemon.keywords)
    with contextlib.closing(venv), pytest.warns(simd_client.SimdWarning, match="SIGSEGV"):
        venv.reset(), venv.step(np.array([FINE] * 3))
        _, _, dones, infos = venv.step(np.array([SEGFAULT, FINE, SEGFAULT]))
    assert (list(dones), [info.get("episode", {}).get("l") for info in infos]) == ([True, False, True], [1, None, 1])


@pytest.fixture
def one_thread():
    """More would only fight the other tests for cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys, one_thread):
    """In this process, which has imported torch already."""

    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.proof
def test_the_pixel_example_trains(run_example):
    assert "mean return" in run_example("sb3_ppo_pixels.py", "--steps=64", "--envs=1")


@pytest.mark.proof
def test_the_fetch_example_trains(run_example):
    output = run_example("sb3_sac_her_fetch.py", "--steps=210", "--envs=2", "--python", venv_python("fetch"))
    assert "Success rate" in output and "actor_loss" in output


def test_the_first_ready_example_collects(run_example):
    assert "400 transitions" in run_example("first_ready.py", "--steps=400")


@pytest.mark.proof
def test_a_killed_run_resumes_from_its_checkpoint_with_the_same_transitions(daemon, tmp_path, capsys, one_thread):
    def run(name):
        train = runpy.run_path(str(ROOT / "examples/sb3_resume.py"))["train"]
        train(tmp_path / name, 128 * (len(before) + 3), daemon.address)
        return capsys.readouterr().out.splitlines()

    command = [sys.executable, ROOT / "examples/sb3_resume.py", tmp_path / "killed.pt"]
    environ = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as trainer:
        try:
            before = [trainer.stdout.readline().strip() for _ in range(2)]
        finally:
            trainer.kill()
        before += trainer.stdout.read().splitlines()
    after, unbroken = run("killed.pt"), run("unbroken.pt")
    assert len(after) in (2, 3)  # The kill may have come between a checkpoint and its line.
    assert before == unbroken[: len(before)] and after == unbroken[-len(after) :]


def test_after_ctrl_c_in_step_wait_another_neither_hangs_nor_invents_a_result(daemon):
    def begin_step():
        venv.seed(0)
        venv.reset()
        venv.step_async(np.ones(2, int))

    venv = simd_client.sb3.make_vec_env("CartPole-v1", 2, **daemon.keywords)
    begin_step()
    expected = venv.step_wait()
    for line in itertools.count(1, 5):
        begin_step()
        if interrupted_at(line, venv.step_wait) is not True:
            break
        with contextlib.suppress(ResetNeeded, NoAsyncCallError):
            assert_same(venv.step_wait(), expected)
    venv.close()
    assert line > 100
