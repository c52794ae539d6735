"""`evaluate` against a plain loop over the same envs."""

import functools
import json
import warnings

import imageio_ffmpeg
import numpy as np
import pytest
from benchmark_rules import Held
from chunked import Echo, Rolling, Walk
from gymnasium import spaces
from scenes import Ball

import simd_client
from simd_client import SimdWarning, Task
from simd_client.evaluation import BadEvaluationFolder
from tests.client.evaluation.plain_loop import plain_loop
from tests.client.evaluation.support import CONFIG, WALKS, results, stride, strides
from tests.support.daemon import ROOT, venv_python
from tests.support.waiting import wait_until


@pytest.mark.parametrize("parallel", [None, 1, 4])
def test_the_results_equal_a_plain_loops_whatever_parallel_is(evaluate, transport, parallel):
    report = evaluate(stride, list(WALKS), 8, seed=3, parallel=parallel, transport=transport)
    assert report.episodes == plain_loop(stride, WALKS, 8, seed=3)
    assert 0 < report.tasks["a"].rate < 1 and report.tasks["mute"].rate is None
    assert report.overall.rate is None and "No overall rate: mute never reported success" in str(report)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("success", [None, lambda observation, reward, *_: 2 < observation[0] < 2.6 and reward > 0])
def test_a_success_and_a_limit_inside_a_chunk_count_as_in_a_plain_loop(evaluate, stop, success):
    def options(index):
        return {"goal": 1 + index / 2}

    tasks = {"a": Task("a", options), "b": Task("b", options)}
    report = evaluate(strides, tasks, 10, action_chunk=4, max_steps=10, stop_on_success=stop, success=success)
    rules = {"max_steps": 10, "stop": stop, "options": options, "success": success}
    assert report.episodes == plain_loop(strides, {"a": Walk, "b": WALKS["b"]}, 10, chunked=True, **rules)
    assert 0 < report.overall.rate < 1


def test_an_instance_stays_with_its_env_and_tasks_of_one_env_share_it(evaluate):
    pids = {}

    def policy(observations, episodes):
        for episode in episodes:
            pids.setdefault(episode.task, set()).add(episode.info["pid"])
        return stride(observations, episodes)

    one, other = (functools.partial(Walk, key, repeats=False) for key in ("success", None))
    evaluate(policy, {"a": Task(one, {"scene": 1}), "b": other, "c": Task(one, {"scene": 2})}, 3)
    assert len(pids["a"]) == len(pids["b"]) == 1 and pids["a"] == pids["c"] != pids["b"]


def test_a_slow_episode_holds_no_other_up_and_the_bar_agrees_with_the_table(evaluate, capsys, tmp_path):
    def policy(observations, episodes):
        if any((episode.task, episode.index) == ("quick", 2) for episode in episodes):
            (tmp_path / "gate").touch()
        return stride(observations, episodes)

    tasks = {"slow": Task(functools.partial(Held, tmp_path / "gate"), max_steps=2), "quick": "a"}
    report = evaluate(policy, tasks, 3, parallel=2, quiet=False)
    printed, timing = capsys.readouterr(), report.timing
    assert printed.out == f"{report}\n" and "held the run up" in printed.out
    assert timing.simulating_seconds > 0.02 and timing.waiting_seconds > timing.policy_seconds > 0
    assert "6/6" in printed.err and f"all {report.overall.rate:.1%}, " in printed.err and "slow 0.0%" in printed.err


def test_tasks_whose_spaces_differ_get_batches_of_their_own(evaluate):
    nested = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), rest=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))
    tasks = {"nested": lambda: Echo(nested), "flat": lambda: Echo(spaces.Discrete(5))}
    report = evaluate(lambda observations, _: observations, tasks, 3, parallel=2, max_steps=3)
    assert report.overall.successes == 6


@pytest.mark.parametrize("repeats", [True, False], ids=["replayed", "not replayed"])
def test_crashes_change_no_result(evaluate, tmp_path, repeats):
    for fault in ("crash.1.3", "crash.4.5", "raise.2.2"):
        (tmp_path / fault).touch()
    with pytest.warns(SimdWarning) as caught:
        report = evaluate(strides, ["a"], 6, action_chunk=4, faults=str(tmp_path), repeats=repeats)
    assert results(report.episodes) == results(plain_loop(strides, {"a": Walk}, 6, chunked=True))
    assert report.episodes[2]["attempts"] == 2 and "Attempts" in str(report)
    assert any("episode 2, gets attempt 2" in str(warning.message) for warning in caught)


def test_an_episode_that_keeps_failing_is_a_failure_for_good_and_a_task_that_cannot_start_has_no_rate(
    evaluate, tmp_path
):
    faults = [tmp_path / "crash.1.2.always", tmp_path / "raise.3.1.always"]
    for fault in faults:
        fault.touch()
    tasks = {"a": {"id": "a", "kwargs": {"faults": str(tmp_path)}}, "<i>typo": "NoSuchEnv-v0"}
    job = functools.partial(evaluate, stride, tasks, 5, attempts=2, out=tmp_path / "run")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SimdWarning)
        report = job()
    errors = [episode["error"] for episode in report.episodes]
    assert "SIGSEGV" in errors[1] and "unstable" in errors[3] and all("NoSuchEnv" in error for error in errors[5:])
    assert (report.tasks["a"].episodes, report.tasks["a"].errors, report.overall.episodes) == (5, 2, 10)
    assert report.tasks["a"].rate is not None and report.overall.rate is None and "typo could not start" in str(report)
    assert "a, episode 3: RemoteError" in str(report)
    page = report.page.read_text()
    assert "&lt;b&gt;unstable" in page and "&lt;i&gt;typo" in page and "<i>typo" not in page
    assert '<span class="error">could not start</span>' in page and '<tr class="all"><th>All' in page
    for fault in faults:
        fault.unlink()
    with pytest.warns(SimdWarning, match="typo are errors"):
        assert job().episodes[:5] == report.episodes[:5]


def test_an_error_in_the_policy_loses_nothing_and_the_same_call_goes_on(evaluate, tmp_path):
    begun = []

    def policy(observations, episodes, limit):
        begun.extend((episode.task, episode.index) for episode in episodes if episode.step == 0)
        if len(begun) > limit:
            raise ZeroDivisionError
        return stride(observations, episodes)

    with pytest.raises(ZeroDivisionError) as caught:
        evaluate(functools.partial(policy, limit=7), list(WALKS), 5, parallel=2, out=tmp_path)
    stored = [json.loads(path.read_text()) for path in tmp_path.glob("episodes/*/*.json")]
    assert len(caught.value.report.episodes) == len(stored) >= 6
    assert f"Unfinished: {len(stored)} of 15" in (tmp_path / "report.html").read_text()
    report = evaluate(stride, list(WALKS), 5, out=tmp_path)
    assert report.episodes == plain_loop(stride, WALKS, 5) and report.timing.episodes == 15 - len(stored)
    with pytest.raises(BadEvaluationFolder, match=r"seed = 0, not 1\n  tasks.b.env = 'b', not 'a'"):
        evaluate(stride, {"a": "a", "b": "a", "mute": "mute"}, 5, seed=1, out=tmp_path)


def test_a_client_on_python_3_8_and_gymnasium_0_29_evaluates(daemon, tmp_path):
    code = f"""if True:
        import simd_client
        policy = lambda observations, _: [[[1.0]] * 2] * len(observations)
        print(simd_client.evaluate(policy, ["a"], 4, action_chunk=2, out="{tmp_path}", quiet=True).episodes)"""
    printed = daemon.python(code, venv_python("old"), PYTHONPATH=str(ROOT / "clients"))
    assert printed == f"{plain_loop(lambda *_: [[[1.0]] * 2], {'a': Walk}, 4, chunked=True)}\n"


def test_killing_the_trainers_instances_ends_the_run(evaluate, daemon):
    def policy(observations, episodes):
        daemon.admin.kill_trainer(daemon.admin.instances()[0]["trainer"]["id"])
        return stride(observations, episodes)

    with pytest.raises(simd_client.InstanceLost):
        evaluate(policy, ["a"], 5)


def test_mistakes_in_the_call_are_raised_with_their_cause(evaluate):
    told_at_once = pytest.warns(simd_client.SimdWarning, match="the episodes of Cartpole-v1 are errors")
    with told_at_once, pytest.raises(simd_client.SpawnFailed, match="Did you mean CartPole-v1"):
        evaluate(stride, ["Cartpole-v1"], 2, attempts=1)
    with pytest.raises(ValueError, match="given 1 observations, and returned 2 rows"):
        evaluate(lambda *_: np.zeros((2, 1)), ["a"], 1)
    with pytest.raises(ValueError, match=r"a, episode 0, step 0: .* pass action_chunk=4"):
        evaluate(strides, ["a"], 1)
    with pytest.raises(TypeError, match=r"tasks\['a'\]: .* not a Walk"):
        evaluate(stride, {"a": Walk()})


def test_several_hosts_share_the_instances_and_a_full_one_takes_no_more(daemon, start_daemon):
    small = start_daemon({**CONFIG, "resources": {"max_instances": 1}}, token=daemon.token)

    def policy(observations, episodes):
        wait_until(lambda: (len(daemon.admin.instances()), len(small.admin.instances())) == (3, 1))
        return stride(observations, episodes)

    job = functools.partial(simd_client.evaluate, tasks=["a"], episodes=8, parallel=4, token=daemon.token)
    expected = plain_loop(stride, {"a": Walk}, 8)
    assert job(policy, address=[daemon.address, small.address]).episodes == expected
    report = job(stride, address=small.address)
    assert report.episodes == expected and report.timing.instances == 1


def test_the_page_has_each_video_under_its_task_and_a_replay_has_every_frame(evaluate, daemon, tmp_path):
    tasks = {"wins": functools.partial(Rolling, 10), "loses": lambda: Ball((0, 1, 0), render_mode="rgb_array")}
    keys = {"action_chunk": 4, "skip_unseen_frames": True, "max_steps": 12}
    report = evaluate(lambda _, episodes: np.ones((len(episodes), 4, 1)), tasks, 1, out=tmp_path, video=True, **keys)
    page = report.page.read_text()
    assert '<a href="#task-1">loses</a>' in page and page.index('id="task-1"') < page.index("loses/0000.mp4")
    assert page.count("playsinline") == 2
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "episodes/wins/0000.mp4")[0] == 4
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "episodes/loses/0000.mp4")[0] == 4  # From render().
    result = daemon.cli("replay", "episodes/wins/0000.journal", "--video=all.mp4", "--allow-pickle", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    frames = list(imageio_ffmpeg.read_frames(tmp_path / "all.mp4"))[1:]
    assert len(frames) == 11 and all(min(frame) < 50 for frame in frames)
