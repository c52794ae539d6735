"""What an evaluation works out with no process."""

import functools
import json
import re
import shutil
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import binomtest

import simd_client
from simd_client import Task
from simd_client.evaluation import BadEvaluationFolder, NotPaired, Report, Timing, actions, policies
from simd_client.evaluation.order import Evidence, Order, is_same_start, start_of
from simd_client.evaluation.report import wilson_interval
from simd_client.evaluation.results import Results, episode_file
from simd_client.evaluation.settings import describe_run, from_format_1, is_function
from simd_client.evaluation.tasks import Rules
from simd_client.job_folder import differences
from simd_client.pool import Instance, in_background
from simd_client.success import reported_success
from tests.support.waiting import wait_until

FORMAT_1 = Path(__file__).with_name("format1")


def describe(task, seed=0, **keywords):
    return describe_run({"t": Rules().apply(task)}, Rules(), keywords, seed, None, 3)


def report_of(outcomes, seed=0):
    """For each task, each episode's success, or else the text of its error."""
    results = Results({"tasks": {task: {} for task in outcomes}, "episodes": 0, "seed": seed})
    results.records = [
        {"task": task, "index": index, "seed": seed + index, "reward": 1.0, "steps": 2, "metrics": {}}
        | ({"success": None, "error": one} if isinstance(one, str) else {"success": one, "error": None})
        | {"attempts": int(one != "no start")}
        for task, own in outcomes.items()
        for index, one in enumerate(own)
    ]
    return Report(results)


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 50), (17, 50), (49, 50), (500, 500)])
def test_the_interval_is_wilsons(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-6)


def compared(both, gained, lost, neither):
    pairs = [(True, True)] * both + [(False, True)] * gained + [(True, False)] * lost + [(False, False)] * neither
    return simd_client.compare(*(report_of({"t": own}) for own in zip(*pairs)))


@pytest.mark.parametrize("counts", [(36, 12, 2, 0), (3, 0, 9, 40), (5, 4, 4, 5), (100, 700, 640, 60)])
def test_the_comparison_is_mcnemars_exact_test(counts):
    result, (_, gained, lost, _) = compared(*counts), counts
    assert result.p == pytest.approx(binomtest(gained, gained + lost).pvalue)
    assert (
        result.interval[0] < result.difference == pytest.approx((gained - lost) / sum(counts))
        and result.difference < result.interval[1]
    )
    assert (len(result.gained), len(result.tasks["t"].lost)) == (gained, lost)


def test_the_differences_interval_covers_the_truth_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(60, [0.4, 0.2, 0.08, 0.32], 1500)
    covered = [low <= 0.12 <= high for low, high in (compared(*counts).interval for counts in draws)]
    assert 0.93 < np.mean(covered) < 0.98 and compared(9, 0, 0, 0).p == 1


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (report_of({"t": [True]}), "only one has episode 1 of t"),
        (report_of({"t": [True, True]}, seed=1), "seeds 0 and 1"),
        (report_of({"t": [None, None]}), "never reported"),
    ],
)
def test_runs_that_are_not_paired_are_refused(other, cause):
    with pytest.raises(NotPaired, match=cause):
        simd_client.compare(report_of({"t": [True, False]}), other)


def test_errors_count_as_failures_and_what_was_not_measured_leaves_no_overall_rate():
    report = report_of({"a": [True, None, "lost\nlog"], "\x1b[2Jb": [None]})
    assert [line.split() for line in str(report).splitlines()[1:6]] == [
        ["a", "1/3", "33.3%", "6.1%", "-", "79.2%", "1", "1.0", "2.0"],
        ["b", "-/1", "-", "-", "0", "1.0", "2.0"],
        ["All", "-/4", "-", "-", "1", "1.0", "2.0"],
        [],
        ["a,", "episode", "2:", "lost"],
    ]
    report = report_of({"a": [True], "b": [True, "no start"]})
    assert "No overall rate: b could not start." in str(report)
    assert {"a/rate", "rate", "b/rate"} & json.loads(json.dumps(report.to_dict())).keys() == {"a/rate"}


def test_success_is_read_as_envs_report_it():
    infos = [{}, {"success": None}, {"success": 0.0}, {"is_success": np.ones(1)}, {"is_success": {"task": False}}]
    assert list(map(reported_success, infos)) == [None, None, False, True, False]
    assert reported_success({"success": "not yet"}) is None
    assert reported_success({"is_success": {"task": True, "holding": False}})


@pytest.mark.parametrize(
    ("action", "chunk", "cause"),
    [
        (np.ones(1), None, r"shape \(2,\), and one has shape \(1,\)"),
        (np.ones((3, 2)), None, "pass action_chunk=3"),
        (np.ones(2), 3, "with action_chunk = 3"),
        (np.ones((4, 2)), 2, r"shape \(2, 2\), or fewer actions; one has shape \(4, 2\)"),
        ([0.0, np.nan], None, "NaN"),
        (None, None, "must be numbers"),
    ],
)
def test_a_policys_mistakes_are_named(action, chunk, cause):
    space = spaces.Box(-1, 1, (chunk, 2) if chunk else (2,))
    with pytest.raises(ValueError, match=cause):
        actions.checked(action, space, chunk)
    with pytest.raises(ValueError, match=r"action\['arm'\]"):
        actions.checked({"arm": action}, spaces.Dict(arm=space), chunk)


def test_a_tensor_is_copied_and_bfloat16_keeps_its_values():
    tensor = torch.ones(1, 2)
    (row,), (listed,) = actions.rows_of(tensor, 1, None), actions.rows_of(list(tensor), 1, None)
    tensor += 0.5
    assert row.tolist() == listed.tolist() == [1, 1]
    assert actions.rows_of(tensor.bfloat16(), 1, None)[0].tolist() == [1.5, 1.5]


def test_a_slow_policy_waits_for_an_instance_that_is_nearly_ready(monkeypatch):
    sizes, episode = [], types.SimpleNamespace(action_space=None)
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 100 * len(sizes))  # Each call takes 100 s.
    monkeypatch.setattr(policies, "time", clock)
    caller = policies.caller_for(lambda rows, _: sizes.append(len(rows)) or rows, Timing())

    def play(steps, is_late):
        with caller.episode(anew=False) as ask:
            for _ in range(steps):
                ask(0, episode)
                if is_late:
                    wait_until(lambda: is_gathering and caller._inbox.empty())

    is_gathering = False
    in_background(play, 3, True)
    wait_until(lambda: caller.serve() or sizes)
    in_background(play, 2, False)
    is_gathering = wait_until(caller._inbox.qsize)
    wait_until(lambda: caller.serve() or sum(sizes) == 5)
    assert sizes == [1, 2, 2]


@pytest.mark.parametrize(("waiting", "verdict"), [(3, "The policy held .* 75%"), (0.25, "The simulators held .* 80%")])
def test_the_report_says_what_held_the_run_up(waiting, verdict):
    timing = Timing(seconds=1, episodes=1, batches=1, simulating_seconds=1, waiting_seconds=waiting)
    assert re.search(verdict, str(timing))


def test_starts_are_told_apart_but_not_by_rounding():
    frame = np.full((480, 640, 3), 90, np.uint8)
    noisy, moved = frame.copy(), frame.copy()
    noisy[::40, ::40] += 1
    moved[100:110, 100:110] = 255
    same, other = (is_same_start(start_of({"top": frame}), start_of({"top": one})) for one in (noisy, moved))
    assert same and not other


def test_instances_of_an_env_that_counts_take_blocks_and_never_go_back():
    order = Order("t", Task("A-v0"), 0, Evidence(seed_decides=False), list(range(12)))
    first, second, third = (Instance(order.task.env, False) for _ in range(3))
    assert [order.take(one) for one in (first, second, third)] == [0, 6, 3]
    second.history = order.history_before(7)
    assert order.take(second) == 7
    second.history = order.history_before(12)
    assert order.take(second) is None


def test_no_tasks_name_leaves_the_folder_or_shares_a_file():
    names = ["push", "Push", "../push", "pu/sh", "pu_sh", "", ".", "把", "x" * 300, "x" * 301]
    files = [episode_file(name, 7, ".json") for name in names]
    assert files[0] == "episodes/push/0007.json" and len({file.lower() for file in files}) == len(names)
    assert all(len(Path(file).parts) == 3 and ".." not in file and len(file) < 120 for file in files)


def test_settings_are_told_apart_by_what_changes_results():
    def closure(level):
        return lambda: dict(level=level)  # noqa: C408

    tasks = [
        *(Task(env) for env in ("A-v0", {"id": "A-v0", "action_chunk": 2}, closure(1), closure("a"), closure("b"))),
        Task(functools.partial(dict, x=np.ones(2))),
        *(Task("A-v0", options) for options in ({"x": 1}, lambda index: {"x": index}, {"x": np.ones(2)})),
        Task("A-v0", max_steps=5),
        Task("A-v0", success="last"),
    ]
    for one in tasks:
        assert [other for other in tasks if not any(differences(describe(one), describe(other)))] == [one]
    assert describe(Task(closure(1)), token="secret", step_timeout=3) == describe(Task(closure(1)))
    assert list(differences(describe(tasks[0]), describe(tasks[0], size=3))) == ["no keywords.size"]


def test_a_function_may_name_an_unset_variable_and_hold_a_networks_tensor():
    camera = None

    def success(weights, *_):
        return camera  # noqa: F821

    del camera
    one, other = (Task("A-v0", success=functools.partial(success, torch.ones(n, requires_grad=True))) for n in (1, 2))
    assert describe(one) != describe(other)


def test_of_format_1s_settings_all_but_the_functions_are_compared():
    env = {"function": {"function": "<lambda>", "lambda": ["Env"]}, "arguments": [], "keywords": {"name": "a"}}
    task = {"env": env, "options": None, "max_steps": None, "success": "lifted"}
    stored = from_format_1({"episodes": 3, "seed": 0, "stop_on_success": False, "keywords": {}, "tasks": {"t": task}})
    for name, expected in {"a": [], "b": ["another tasks.t.env.keywords.name"]}.items():
        asked = describe(Task(functools.partial(lambda name: None, name=name), success=lambda *_: True))
        assert list(differences(stored, asked, is_function)) == expected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("evaluation.json", lambda text: text.replace('"version": 1', '"version": 3'), "format version 3"),
        ("evaluation.json", lambda text: text[:20], "evaluation.json is damaged"),
        ("evaluation.json", lambda text: text.replace("tasks", "t"), "evaluation.json is damaged"),
        ("episodes/pole/0000.json", lambda text: "[1]", "0000.json is damaged"),
        ("episodes/pole/0000.json", lambda text: text.replace("steps", "s"), "Delete it"),
        ("episodes/pole/0000.json", lambda text: text.replace('"seed": 0', '"seed": 4'), "Delete it"),
        ("episodes/pole/0000.json", lambda text: text.replace('"steps": 9', '"steps": -9'), "Delete it"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused_and_left_as_it_is(tmp_path, name, change, cause):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(changed := change((tmp_path / name).read_text()))
    with pytest.raises(BadEvaluationFolder, match=cause):
        simd_client.evaluate(print, {"pole": "CartPole-v1"}, 1, out=tmp_path)
    assert (tmp_path / name).read_text() == changed
