"""`Evaluator` and `evaluate`: they check their arguments, and put the parts together."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from pathlib import Path
from typing import Any, Callable, TypeVar

from simd_client.errors import SimdError
from simd_client.evaluation import page
from simd_client.evaluation.order import Evidence, Order
from simd_client.evaluation.player import Job
from simd_client.evaluation.policies import PerEpisode, caller_for
from simd_client.evaluation.report import ProgressBar, Report
from simd_client.evaluation.results import MANIFEST, Results
from simd_client.evaluation.run import Run
from simd_client.evaluation.settings import describe_run
from simd_client.evaluation.tasks import Rules, Task, by_name
from simd_client.pool import Pool, check_count
from simd_client.video import load_ffmpeg

RUN_KEYWORDS = ("seed", "policy_id", "attempts", "out", "video", "quiet")
_Self = TypeVar("_Self", bound="Evaluator")


def evaluate(policy: Any, tasks: Any, episodes: int = 50, **keywords: Any) -> Report:
    """One run of an `Evaluator`. It takes the keywords of both. docs/evaluate.md is the manual."""
    for_the_run = {name: keywords.pop(name) for name in RUN_KEYWORDS if name in keywords}
    with Evaluator(tasks, **keywords) as evaluator:
        evaluator.stays_warm = False
        return evaluator.run(policy, episodes, **for_the_run)


class Evaluator:
    """Evaluates policies on the same tasks, and keeps the simulators running in between."""

    def __init__(
        self,
        tasks: Any,
        *,
        parallel: int | None = None,
        action_chunk: int | None = None,
        skip_unseen_frames: bool | None = None,
        **keywords: Any,
    ) -> None:
        """`tasks` is a dict from names to envs or `Task`s.

        `max_steps`, `success`, `run_to_limit`, `stop_on_success` and `metrics` may be given here or to each run.
        Other keywords are as for `make`.
        """
        for name, count in {"parallel": parallel, "action_chunk": action_chunk}.items():
            if count is not None:
                check_count(name, count)
        if keywords.get("on_crash", "replay") not in ("replay", "raise"):
            raise ValueError(f"on_crash={keywords['on_crash']!r} would change a rate; an evaluation replays a crash")
        names = [field.name for field in dataclasses.fields(Rules) if field.name in keywords]
        self._rules = Rules(**{name: keywords.pop(name) for name in names})
        keys = {"action_chunk": action_chunk, "skip_unseen_frames": skip_unseen_frames}
        self._tasks = by_name(tasks, {key: value for key, value in keys.items() if value})
        self._parallel, self._keywords = parallel, {**keywords, "on_crash": "replay"}
        self._evidence: dict[Any, Evidence] = {}
        self._pool: Pool | None = None
        self.stays_warm, self._is_closed, self._running = True, False, threading.Lock()

    def run(
        self,
        policy: Any,
        episodes: int = 50,
        *,
        seed: int = 0,
        policy_id: str | None = None,
        attempts: int = 3,
        out: str | os.PathLike[str] | None = None,
        video: bool | Callable[[Any], Any] = False,
        quiet: bool = False,
        **rules: Any,
    ) -> Report:
        """Plays so many episodes of each task. Episode i is reset with `seed + i`.

        `policy(observations, episodes)` gets a batch, and returns a row for each; or see `per_episode`.
        With `out`, the same call goes on where an earlier one stopped.
        """
        began = time.monotonic()
        episodes, seed = check_count("episodes", episodes), check_count("seed", seed, least=0)
        check_count("attempts", attempts)
        _check(policy_id, video, out)
        ruled = dataclasses.replace(self._rules, **rules)
        tasks = {name: ruled.apply(task) for name, task in self._tasks.items()}
        folder = None if out is None else Path(out).expanduser().absolute()
        describe = functools.partial(describe_run, tasks, ruled, self._keywords, seed, policy_id)
        results = Results(describe(episodes), folder)
        with contextlib.ExitStack() as stack:
            caller = stack.enter_context(contextlib.closing(caller_for(policy, results.timing)))
            if self._is_closed or not self._running.acquire(blocking=False):
                raise SimdError(f"this evaluator is {'closed' if self._is_closed else 'in another run'}")
            stack.callback(self._running.release)
            if folder:
                stack.enter_context(MANIFEST.claim(folder))
                if MANIFEST.is_in(folder):
                    results.resume(folder, describe)
            orders = [self._order(name, task, seed, episodes, results.records) for name, task in tasks.items()]
            pool, parallel = self._open_pool(policy)
            run = Run(Job(pool, caller, ruled, results, attempts, video), orders, parallel, self.stays_warm)
            if folder:
                run.check_resume()
                results.write_manifest(folder)
            try:
                with contextlib.closing(ProgressBar(results, quiet)) as bar, contextlib.closing(results):
                    run.play(bar)
            except BaseException as error:
                with contextlib.suppress(OSError, SimdError):  # A full disk must not hide why the run stopped.
                    self._conclude(results, began, error)
                raise
            report = self._conclude(results, began)
        if not quiet:
            print(report)
        return report

    def _open_pool(self, policy: Any) -> tuple[Pool, int]:
        pool = self._pool = self._pool or Pool(self._keywords)
        pool.drop_lost()
        parallel = self._parallel or max(pool.cores, policy.concurrency if isinstance(policy, PerEpisode) else 1)
        pool.size = parallel + self.stays_warm * (len(self._evidence) - 1)
        return pool, parallel

    def _order(self, name: str, task: Task, seed: int, episodes: int, records: list[dict[str, Any]]) -> Order:
        # One task's options may settle what another's leave to a counter.
        kind = id(task.env), frozenset(task.options_for(0) or ()), task.seed_decides
        evidence = self._evidence.setdefault(kind, Evidence(task.seed_decides or None))
        done = {record["index"]: record for record in records if record["task"] == name}
        order = Order(name, task, seed, evidence, [index for index in range(episodes) if index not in done])
        order.starts.update((index, record["start"]) for index, record in done.items() if "start" in record)
        return order

    def _conclude(self, results: Results, began: float, error: BaseException | None = None) -> Report:
        """The report is on any error, since without `out` it is all that holds what was finished."""
        results.timing.seconds = time.monotonic() - began
        report = Report(results, self._keywords)
        if error:
            vars(error).setdefault("report", report)
        if report.page:
            try:
                page.write(report, report.page)
            except Exception as failure:
                vars(failure)["report"], report.page = report, None
                raise
        return report

    def close(self) -> None:
        self._is_closed = True
        if self._pool:
            self._pool.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check(policy_id: Any, video: Any, out: Any) -> None:
    if not isinstance(policy_id, (str, type(None))):
        raise TypeError(f'policy_id is text, such as "step-1200", not {policy_id!r}')
    if not (isinstance(video, bool) or callable(video)):
        raise TypeError(f"video is True, False or a function from an observation to a frame, not {video!r}")
    if video and out is None:
        raise ValueError("video needs `out`, the folder that the videos go in")
    if video:
        load_ffmpeg()
