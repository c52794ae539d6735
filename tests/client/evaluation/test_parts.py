"""What an evaluation works out with no process."""

import argparse
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import simd_client
from simd_client import Task
from simd_client.episodes.success import reported_success
from simd_client.episodes.waiting import Attempt, EpisodeQueue
from simd_client.evaluation import BadEvaluationFolder, Report, Timing
from simd_client.evaluation.folder import episode_file
from simd_client.evaluation.report import wilson_interval
from simd_client.evaluation.settings import describe_job, differences

FORMAT_1 = Path(__file__).with_name("format1")


def record(task, index, success, error=None):
    return {"task": task, "index": index, "seed": index, "success": success, "reward": 1.0, "steps": 2, "error": error}


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 50), (17, 50), (49, 50), (500, 500)])
def test_the_interval_is_wilsons(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def test_errors_count_as_failures_and_a_silent_env_gets_no_rate():
    episodes = [
        record("a", 0, True),
        record("a", 1, None),
        record("a", 2, None, "lost\nlog"),
        record("\x1b[2Jb", 0, None),
    ]
    assert [line.split() for line in str(Report(["a", "\x1b[2Jb"], episodes, Timing())).splitlines()[1:6]] == [
        ["a", "1/3", "33.3%", "6.1%", "-", "79.2%", "1", "1.0", "2.0"],
        ["b", "-/1", "-", "-", "0", "1.0", "2.0"],
        ["All", "1/3", "33.3%", "6.1%", "-", "79.2%", "1", "1.0", "2.0"],
        [],
        ["a,", "episode", "2:", "lost"],
    ]


def test_success_is_read_as_envs_report_it():
    infos = [{}, {"success": None}, {"success": 0.0}, {"is_success": np.ones(1)}, {"is_success": {"task": False}}]
    assert list(map(reported_success, infos)) == [None, None, False, True, False]
    assert reported_success({"success": "not yet"}) is None


def test_a_failed_episode_is_its_tasks_next_until_its_attempts_are_spent():
    queue = EpisodeQueue({"a": [0, 1], "b": [0]}, attempts=2)
    assert queue.retry(queue.take("a", "b")) and queue.take("a") == Attempt("a", 0, 1)
    assert not queue.retry(Attempt("a", 0, 1))
    assert [queue.take("a", "b") for _ in range(3)] == [Attempt("a", 1), Attempt("b", 0), None]


def test_no_tasks_name_leaves_the_folder_or_shares_a_file():
    names = ["push", "Push", "../push", "pu/sh", "pu_sh", "", ".", "把", "x" * 300, "x" * 301]
    files = [episode_file(name, 7, ".json") for name in names]
    assert files[0] == "episodes/push/0007.json" and len({file.lower() for file in files}) == len(names)
    assert all(len(Path(file).parts) == 3 and ".." not in file and len(file) < 120 for file in files)


def test_settings_are_told_apart_by_what_changes_results():
    def describe(task, **keywords):
        return describe_job({"t": task}, 3, keywords)

    def closure(level):
        return lambda: dict(level=level)  # noqa: C408

    tasks = [
        *(Task(env) for env in ("A-v0", {"id": "A-v0", "action_chunk": 2}, closure(1), closure(2))),
        *(Task(env) for env in (lambda: str("A"), lambda: str("B"), functools.partial(dict, x=np.ones(2)))),  # noqa: UP018
        *(Task("A-v0", options) for options in ({"x": 1}, lambda index: {"x": index}, {"x": np.ones(2)})),
        Task("A-v0", max_steps=5),
    ]
    for one in tasks:
        assert [other for other in tasks if not any(differences(describe(one), describe(other)))] == [one]
    assert describe(Task(closure(1)), token="secret", step_timeout=3) == describe(Task(closure(1)))
    assert list(differences(describe(tasks[0]), describe(tasks[0], size=3))) == ["no keywords.size, not 3"]


@pytest.mark.parametrize(
    "source", ["make = lambda: print(args.level > LEAST)", "def make(): print(args.level > LEAST)"]
)
def test_the_scripts_values_that_a_function_reads_are_settings(source):
    def describe(source=source, least=1, level=1, out="a"):
        script = {"__name__": "__main__", "LEAST": least, "args": argparse.Namespace(level=level, out=out)}
        exec(source, script)
        return describe_job({"t": Task(script["make"])}, 3, {})

    assert describe(least=2) != describe() == describe(out="b") != describe(level=2)
    assert (describe(source.replace(">", "<")) != describe()) == ("lambda" in source)


@pytest.fixture
def resume(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    tasks = {"pole": Task("CartPole-v1", {"low": -0.1}, max_steps=9)}
    return functools.partial(simd_client.evaluate, print, tasks, 1, action_chunk=2, out=tmp_path)


def test_a_folder_of_format_1_opens(resume):
    assert resume().episodes == [{**record("pole", 0, None), "reward": 9.0, "steps": 9}]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("evaluation.json", lambda text: text.replace('"version": 1', '"version": 2'), "version 2 of the format"),
        ("evaluation.json", lambda text: text[:20], "evaluation.json is damaged"),
        ("episodes/pole/0000.json", lambda text: "[1]", "0000.json is damaged"),
        ("episodes/pole/0000.json", lambda text: text.replace("steps", "s"), "Delete it"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_and_left_as_it_is(resume, tmp_path, name, change, cause):
    (tmp_path / name).write_text(changed := change((tmp_path / name).read_text()))
    with pytest.raises(BadEvaluationFolder, match=cause):
        resume()
    assert (tmp_path / name).read_text() == changed
