"""Warm simulators, policies with a memory, and what can be had of a finished run."""

import functools
import threading

import numpy as np
import pytest
from benchmark_rules import Counting, Keeping, Unplaceable
from chunked import Rolling, Walk

import simd_client
from simd_client import SimdWarning, per_episode, pool
from simd_client.evaluation import NotPaired, run
from tests.client.evaluation import support
from tests.client.evaluation.plain_loop import plain_loop
from tests.client.evaluation.support import results, stride, strides
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

CONFIG = support.CONFIG


def pids(daemon):
    return {instance["pid"] for instance in daemon.admin.instances()}


@pytest.mark.filterwarnings("error::simd_client.SimdWarning")
def test_an_evaluator_keeps_its_simulators_and_a_loss_between_runs_costs_only_a_start(daemon):
    tasks = {"a": Walk, "b": functools.partial(Walk, key="is_success")}
    with simd_client.Evaluator(tasks, parallel=1, **daemon.keywords) as evaluator:
        evaluator.run(stride, 3, quiet=True)
        kept = pids(daemon)
        assert evaluator.run(stride, 3, seed=5, quiet=True).episodes == plain_loop(stride, tasks, 3, seed=5)
        assert pids(daemon) == kept and len(kept) == 2
        first, second = daemon.admin.instances()
        daemon.signal_worker(first["id"])
        daemon.admin.kill(second["id"])
        wait_until(lambda: daemon.admin.instance(first["id"])["last_exit"])
        assert evaluator.run(stride, 3, attempts=1, quiet=True).episodes == plain_loop(stride, tasks, 3)
    assert not daemon.admin.instances()
    with pytest.raises(simd_client.SimdError, match="closed"):
        evaluator.run(stride)


def test_closing_an_evaluator_while_its_instance_starts_ends_the_run(daemon, tmp_path, monkeypatch):
    def make():
        (tmp_path / "starting").touch()
        while not (tmp_path / "closed").exists():
            threading.Event().wait(0.01)
        return Walk()

    monkeypatch.setattr(pool, "_ABANDON_SECONDS", 0)
    with simd_client.Evaluator({"a": make}, parallel=1, **daemon.keywords) as evaluator:
        running = pool.in_background(lambda: evaluator.run(stride, 1, quiet=True))
        wait_until((tmp_path / "starting").exists, 60)
    (tmp_path / "closed").touch()
    with pytest.raises(simd_client.SimdError, match="closed"):
        running.result(20)
    wait_until(lambda: not daemon.admin.instances())


def test_each_run_of_an_env_that_counts_equals_a_fresh_evaluators(daemon):
    expected = plain_loop(stride, {"a": Counting}, 5)
    with simd_client.Evaluator({"a": "counts"}, parallel=2, **daemon.keywords) as evaluator:
        assert [evaluator.run(stride, 5, quiet=True).episodes for _ in range(3)] == [expected] * 3
    wait_until(lambda: not daemon.admin.instances())


def test_an_option_that_an_env_keeps_never_reaches_another_task(daemon):
    tasks = {"usual": Keeping, "near": simd_client.Task(Keeping, lambda index: {"goal": 1 + index})}
    with simd_client.Evaluator(tasks, parallel=1, **daemon.keywords) as evaluator:
        first, kept = evaluator.run(stride, 3, quiet=True).episodes, pids(daemon)
        assert evaluator.run(stride, 3, quiet=True).episodes == first and pids(daemon) == kept
    assert first[:3] == plain_loop(stride, {"usual": Keeping}, 3)


class Remembering:
    """As `stride`, with its memory in itself."""

    def reset(self):
        self.calls = 0

    def __call__(self, observation, episode):
        self.calls += 1
        return np.array(
            [0.6 + observation[1] / 31 + (len(episode.info["prompt"]) + self.calls + episode.step) % 3 / 10]
        )


def test_each_running_episode_has_its_own_policy_and_a_servers_restart_costs_one_episode(evaluate, monkeypatch):
    """It restarts once the other episodes are over, and their policies lie idle with dead connections."""
    monkeypatch.setattr(run, "_CHEAP_SECONDS", np.inf)  # A test of the seed would pass for a finished episode.
    made, closed, calling, most, dropped, finished = [], [], set(), [0], [], []

    class Client(Remembering):
        def __call__(self, observation, episode):
            calling.add(threading.get_ident())
            most[0] = max(most[0], len(calling))
            if episode.index == 0 and not dropped:
                wait_until(lambda: len(finished) == 7)
                dropped.extend(made)
            elif not dropped:
                wait_until(lambda: most[0] > 1)
            calling.discard(threading.get_ident())
            if self in dropped:
                raise ConnectionResetError
            return super().__call__(observation, episode)

        def close(self):
            closed.append(self)

    policy = per_episode(lambda: made.append(Client()) or made[-1], 2)
    with pytest.warns(SimdWarning, match="episode 0, gets attempt 2: the policy raised ConnectionResetError"):
        report = evaluate(policy, {"a": "counts"}, 8, parallel=3, attempts=2, metrics={"_": finished.append})
    assert results(report.episodes) == results(plain_loop(stride, {"a": Counting}, 8))
    assert most == [2] and len(made) == len(closed) <= 4


def test_a_policy_that_keeps_raising_stops_the_run_and_one_with_a_memory_gets_no_batch(evaluate):
    with pytest.warns(SimdWarning), pytest.raises(ZeroDivisionError):
        evaluate(per_episode(lambda: lambda *_: 1 / 0), ["a"], 1, attempts=2)
    for policy in (Remembering(), Remembering().__call__):
        with pytest.raises(TypeError, match="per_episode"):
            evaluate(policy, {"a": Walk})


def test_two_folders_are_compared_with_their_flipped_episodes_side_by_side(evaluate, daemon, tmp_path, capfd):
    frames = {"video": lambda _: np.zeros((9, 9, 3), np.uint8)}
    a = evaluate(stride, {"<t>": "a"}, 3, out=tmp_path / "a", **frames)
    b = evaluate(lambda *given: stride(*given) * 0.7, {"<t>": "a"}, 3, out=tmp_path / "b b", **frames)
    assert not capfd.readouterr().err  # FFmpeg would warn of the odd size.
    result = simd_client.compare(simd_client.load_report(tmp_path / "a"), b)
    assert result.difference == pytest.approx(b.overall.rate - a.overall.rate) and result.lost + result.gained
    printed = daemon.cli("compare", "a", "b b", "a", "--html=both.html", cwd=tmp_path)
    assert str(result) in printed.stdout and str(simd_client.compare(a, a)) in printed.stdout, printed.stderr
    page = (tmp_path / "both.html").read_text()
    assert page.count('src="a/') == page.count('src="b%20b/') == len(result.lost + result.gained) and "<t>" not in page
    with pytest.raises(NotPaired, match="began differently"):
        simd_client.compare(a, evaluate(stride, {"<t>": "counts"}, 3))


@pytest.mark.filterwarnings("ignore:.*gets attempt")
def test_rollouts_have_every_step_and_every_frame(evaluate, daemon, tmp_path):
    tasks = {"counts": Unplaceable, "draws": simd_client.Task(functools.partial(Rolling, 6), max_steps=9)}

    def policy(observations, episodes):
        return np.ones((len(episodes), 4, 1)) if episodes[0].task == "draws" else strides(observations, episodes)

    report = evaluate(policy, tasks, 3, action_chunk=4, skip_unseen_frames=True, out=tmp_path, attempts=2)
    rollouts = list(report.rollouts(parallel=2))
    assert [(one.task, one.index, len(one.actions)) for one in rollouts] == [
        (one["task"], one["index"], one["steps"]) for one in report.episodes if not one["error"]
    ]
    for task, env in {"counts": Counting(), "draws": Rolling(6)}.items():
        for played in (one for one in rollouts if one.task == task):
            env.count = played.index
            expected = [env.reset(seed=played.seed)[0], *(env.step(action)[0] for action in played.actions)]
            assert_same(played.observations, expected)
        env.close()
    loaded = simd_client.load_report(tmp_path)
    with pytest.raises(simd_client.ReplayFailed, match="allow_pickle"):
        next(loaded.rollouts(**daemon.keywords))
    wins = loaded.rollouts(success=True, task="counts", allow_pickle=True, parallel=1, **daemon.keywords)
    assert [one.index for one in wins] == [one["index"] for one in report.episodes[:3] if one["success"]]
