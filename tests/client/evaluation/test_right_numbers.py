"""An evaluation's numbers are the benchmark's own, whatever the env's habits and whatever fails."""

import argparse
import errno
import functools
import shutil
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from benchmark_rules import Counting
from chunked import Walk

import simd_client
from simd_client import SimdWarning, Task, job_folder
from simd_client.core.saving import Saved
from simd_client.evaluation import BadEvaluationFolder, player, run
from simd_client.pool import in_background
from simd_client.wire import ops
from tests.client.evaluation.plain_loop import plain_loop
from tests.client.evaluation.support import CONFIG, results, stride, strides
from tests.support.waiting import wait_until


def stopping_at(index):
    def policy(observations, episodes):
        if any(episode.index >= index for episode in episodes):
            raise KeyboardInterrupt
        return stride(observations, episodes)

    return policy


def slow(tmp_path, **kwargs):
    return {"factory": "benchmark_rules:slow_to_reset", "kwargs": {"log": str(tmp_path / "resets"), **kwargs}}


@pytest.mark.parametrize("hides", [False, True])
def test_an_env_that_counts_its_resets_gets_the_plain_loops_episodes_through_a_raise_and_a_resume(
    evaluate, tmp_path, monkeypatch, hides
):
    monkeypatch.setattr(run, "_CHEAP_SECONDS", 0)
    (tmp_path / "raise.8.2").touch()
    tasks = dict.fromkeys("ab", slow(tmp_path, counts=True, hides=hides, faults=str(tmp_path)))
    with pytest.raises(KeyboardInterrupt):
        evaluate(stopping_at(3), tasks, 10, parallel=2, out=tmp_path / "run")
    with pytest.warns(SimdWarning, match="attempt 2"):
        report = evaluate(stride, tasks, 10, parallel=3, out=tmp_path / "run")
    expected = plain_loop(stride, dict.fromkeys("ab", lambda: Counting(hides)), 10)
    assert results(report.episodes) == results(expected)


def test_resets_are_left_out_once_the_seed_is_shown_to_decide(evaluate, tmp_path, monkeypatch):
    def policy(observations, episodes):
        wait_until(lambda: len((tmp_path / "resets").read_text()) >= 1 + 2 + 3)  # No instance is far behind.
        return stride(observations, episodes)

    monkeypatch.setattr(run, "_CHEAP_SECONDS", 0)
    report = evaluate(policy, {"a": slow(tmp_path)}, 80, parallel=3, max_steps=2)
    assert report.episodes == plain_loop(stride, {"a": Walk}, 80, max_steps=2)
    assert len((tmp_path / "resets").read_text()) < 2 * 80


def test_an_env_whose_start_depends_on_earlier_play_is_refused_unless_one_instance_plays_all(evaluate):
    tasks = {"a": functools.partial(Counting, step=1)}
    with pytest.raises(ValueError, match="Pass parallel=1"):
        evaluate(stride, tasks, 5000, parallel=2)
    assert evaluate(stride, tasks, 3).episodes == plain_loop(stride, tasks, 3)


def test_a_folder_refuses_another_policy_env_or_rule_and_takes_more_episodes_and_tasks(evaluate, tmp_path):
    args, least = argparse.Namespace(key="success", goal=None), [0.3]

    def make():
        return Walk(args.key) if args.goal is None else Counting()

    def success(observation, *_):
        return abs(observation[0] - observation[1]) < least[0]

    job = functools.partial(evaluate, out=tmp_path, success=success)
    first = job(stride, {"a": make}, 6)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    with pytest.raises(BadEvaluationFolder, match="It is another policy"):
        job(lambda *given: stride(*given) * 1.2, {"a": make}, 6, policy_id="new")
    args.goal = 2
    with pytest.raises(BadEvaluationFolder, match="observation of the reset is not as stored"):
        job(stride, {"a": make}, 6)
    args.goal, least[0] = None, 9
    with pytest.raises(BadEvaluationFolder, match="success is not as stored"):
        job(stride, {"a": make}, 6)
    assert before == {path: path.read_bytes() for path in before}
    least[0] = 0.3
    more = job(lambda *given: stride(*given) + 1e-9, {"a": make, "b": "b"}, 7)
    assert more.episodes[:6] == first.episodes and more.timing.episodes == 8
    assert simd_client.load_report(tmp_path).episodes == more.episodes
    assert simd_client.load_report(tmp_path).packages["b"]["numpy"] == np.__version__


def test_a_sampling_policy_gets_no_second_chance_and_resumes_only_with_its_id(evaluate, tmp_path):
    drawn, generator = {}, np.random.default_rng(0)

    def policy(_, episodes):
        return [drawn.setdefault(object(), generator.normal(size=1)) for _ in episodes]

    job = functools.partial(evaluate, policy, {"a": {"factory": "benchmark_rules:Brittle"}}, 6, out=tmp_path)
    with pytest.warns(SimdWarning):
        report = job()
    wins = sum(action[0] >= 0 for action in drawn.values())
    assert len(drawn) == 6 and 0 < report.overall.successes == wins < 6
    assert [one["attempts"] for one in report.episodes] == [2 - bool(one["success"]) for one in report.episodes]
    with pytest.raises(BadEvaluationFolder, match=r"the policy samples.*policy_id="):
        job()
    assert job(policy_id="a").episodes == report.episodes
    with pytest.raises(BadEvaluationFolder, match="policy_id = 'a', not 'b'"):
        job(policy_id="b")


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
@pytest.mark.parametrize("kind", ["raise", "crash"])
def test_a_folder_that_holds_only_errors_is_checked_too(evaluate, tmp_path, kind):
    (fault := tmp_path / f"{kind}.0.2.always").touch()
    job = functools.partial(evaluate, tasks=["a"], episodes=1, attempts=1, faults=str(tmp_path), out=tmp_path / "run")
    (failed,) = job(stride).episodes
    assert failed["error"] and job(stride).episodes == [failed]
    fault.unlink()
    with pytest.raises(BadEvaluationFolder, match="the error is not as stored"):
        job(stride)


@pytest.mark.parametrize("chunk", [None, 4])
def test_a_benchmarks_rule_can_be_said_and_its_stated_limit_is_kept(evaluate, chunk):
    slipping = {"factory": "benchmark_rules:Slipping"}
    tasks = {
        "any": slipping,
        "last": Task(slipping, success="last", run_to_limit=True),
        "stated": {**slipping, "kwargs": {"terminates": False}},
        "at the limit": Task(slipping, success=lambda *step: step[3], max_steps=2),
    }
    metrics = {"coverage": "max", "count": len}
    report = evaluate(strides if chunk else stride, tasks, 1, action_chunk=chunk, metrics=metrics)
    assert [(one["success"], one["steps"], *one["metrics"].values()) for one in report.episodes] == [
        (True, 3, 0.3, 3),
        (False, 10, 0.6, 10),
        (True, 10, 0.6, 10),
        (True, 2, 0.2, 2),
    ]
    flat = report.to_dict(prefix="eval/")
    assert (flat["eval/last/coverage"], flat["eval/rate"]) == (0.6, 0.75) and "coverage" in str(report)


def test_a_stated_limit_counts_the_steps_that_a_daemons_config_repeats(evaluate):
    assert evaluate(stride, ["repeated"], 1).episodes[0]["steps"] == 5


def test_a_stated_limit_that_may_not_be_read_is_not_passed_over(evaluate, reconfigure):
    reconfigure({**CONFIG, "restrict": True})
    with pytest.raises(ValueError, match=r"pass max_steps.*allowed_attributes"):
        evaluate(stride, ["repeated"], 1)


def test_an_episode_that_may_be_endless_is_told_of(evaluate, monkeypatch):
    monkeypatch.setattr(player, "_ENDLESS_SECONDS", 0)
    with pytest.warns(SimdWarning, match="a states no time limit.*max_steps"):
        evaluate(stride, ["a"], 1)


def test_a_late_episodes_journal_does_not_hold_the_episodes_before_it(evaluate, tmp_path):
    evaluate(stride, {"a": Walk}, 40, parallel=1, max_steps=2, out=tmp_path)
    journals = [Saved.from_bytes(path.read_bytes()) for path in sorted(tmp_path.rglob("*.journal"))]
    steps = [sum(entry.op == ops.STEP for entry in journal.entries(0)) for journal in journals]
    assert len(steps) == 40 and set(steps) <= {1, 2}


def test_a_folder_holds_no_text_of_the_env_in_the_clear(evaluate, tmp_path):
    secret = "hunter2"
    tasks = {"a": lambda: secret and Walk(), "b": functools.partial(Walk, faults=secret)}
    evaluate(stride, tasks, 1, out=tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.journal")} == {0o600}
    assert not any(secret in path.read_text() for path in [*tmp_path.rglob("*.json"), tmp_path / "report.html"])
    assert "--allow-pickle" in (tmp_path / "report.html").read_text()


def test_a_full_disk_hides_neither_the_cause_nor_the_report(evaluate, tmp_path, monkeypatch):
    def write(folder, path, *rest, write=job_folder.write, **options):
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, path, *rest, **options)

    monkeypatch.setattr(job_folder, "write", write)
    for policy, raised, count in ((stopping_at(2), KeyboardInterrupt, 2), (stride, OSError, 3)):
        with pytest.raises(raised) as caught:
            evaluate(policy, ["a"], 3, out=tmp_path)
        assert len(caught.value.report.episodes) == count


def test_an_error_in_the_last_episode_is_raised_however_late_its_thread_ends(evaluate, monkeypatch):
    def ending_late(work):
        try:
            work()
        finally:
            time.sleep(0.3)

    monkeypatch.setattr(run, "in_background", functools.partial(in_background, ending_late))
    with pytest.raises(ValueError, match="holds NaN"):
        evaluate(lambda *_: [[np.nan]], ["a"], 1)


def test_a_folder_that_is_deleted_in_a_run_stays_deleted(evaluate, tmp_path):
    def policy(observations, episodes):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return stride(observations, episodes)

    with pytest.raises(BadEvaluationFolder, match="was deleted") as caught:
        evaluate(policy, ["a"], 3, out=tmp_path / "run")
    assert len(caught.value.report.episodes) == 1 and not (tmp_path / "run").exists()


def test_a_folder_of_format_1_opens_and_goes_on(evaluate, tmp_path):
    shutil.copytree(Path(__file__).with_name("format1"), tmp_path, dirs_exist_ok=True)
    (stored,) = simd_client.load_report(tmp_path).episodes
    tasks = {"pole": Task("CartPole-v1", {"low": -0.1}, max_steps=9)}
    report = evaluate(lambda _, episodes: [[0, 1]] * len(episodes), tasks, 2, action_chunk=2, out=tmp_path)
    assert report.episodes[0] == stored and (stored["reward"], report.timing.episodes) == (9.0, 1)


def test_a_daemons_restart_during_a_start_only_pauses_the_run(evaluate, daemon, tmp_path):
    held = [tmp_path / "terminate", tmp_path / "kill"]

    def make():
        if path := next((path for path in held if not path.exists()), None):
            path.touch()
            threading.Event().wait(60)
        return Walk()

    def restart():
        for path in held:
            wait_until(path.exists, 60)
            getattr(daemon.process, path.name)()
            daemon.process.wait()
            daemon.start()

    restarts = in_background(restart)
    report = evaluate(stride, {"a": {"factory": make, "stop_timeout": 0.2}}, 2, attempts=1)
    restarts.result()
    assert report.episodes == plain_loop(stride, {"a": Walk}, 2)
