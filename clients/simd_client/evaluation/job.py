"""`evaluate`: checks its arguments, and puts the parts together."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any, Callable

from simd_client.episodes.waiting import Attempt, EpisodeQueue
from simd_client.evaluation import page
from simd_client.evaluation.folder import PAGE, Folder
from simd_client.evaluation.hosts import Hosts
from simd_client.evaluation.pool import Pool
from simd_client.evaluation.report import Report, Timing
from simd_client.evaluation.results import Results
from simd_client.evaluation.rollout import Rollout
from simd_client.evaluation.run import Policy, Run
from simd_client.evaluation.settings import describe_job
from simd_client.evaluation.tasks import Success, check_count, complete
from simd_client.video.writer import load_ffmpeg


def evaluate(
    policy: Policy,
    tasks: Any,
    episodes: int = 50,
    *,
    seed: int = 0,
    parallel: int | None = None,
    action_chunk: int | None = None,
    skip_unseen_frames: bool | None = None,
    max_steps: int | None = None,
    success: Success | None = None,
    stop_on_success: bool = False,
    attempts: int = 3,
    out: str | os.PathLike[str] | None = None,
    video: bool | Callable[[Any], Any] = False,
    quiet: bool = False,
    **keywords: Any,
) -> Report:
    """Runs so many episodes of each task. `policy(observations, episodes)` gets a batch, and returns a row for each.

    `tasks` is a dict from names to envs or `Task`s. Episode i is reset with `seed + i`. With `out`, the same call goes
    on where an earlier one stopped. Other keywords are as for `make`. docs/evaluate.md has the rest.
    """
    began, timing = time.monotonic(), Timing()
    episodes, seed = check_count("episodes", episodes), check_count("seed", seed, least=0)
    for name, count in {"attempts": attempts, "parallel": parallel, "action_chunk": action_chunk}.items():
        if count is not None or name == "attempts":
            check_count(name, count)
    _check(policy, keywords.setdefault("on_crash", "replay"), video, out)
    keys = {"action_chunk": action_chunk, "skip_unseen_frames": skip_unseen_frames}
    named = complete(tasks, {key: value for key, value in keys.items() if value}, max_steps, success)
    folder, total = None if out is None else Folder(Path(out).expanduser().absolute()), len(named) * episodes

    def rollout_of(attempt: Attempt) -> Rollout:
        return Rollout(attempt, named[attempt.task], seed, stop_on_success)

    def conclude() -> Report:
        results.close()
        timing.seconds = time.monotonic() - began
        report = Report(named, results.episodes, timing, folder.path / PAGE if folder else None)
        if folder:
            folder.write(PAGE, page.render(report, folder.path, total))
        return report

    with contextlib.ExitStack() as stack:
        stored = []
        if folder:
            settings = describe_job(named, episodes, keywords, seed=seed, stop_on_success=bool(stop_on_success))
            stack.enter_context(folder.claim(settings))
            stored = [folder.read_episode(task, index) for task in named for index in range(episodes)]
        finished = {(one["task"], one["index"]): one for one in stored if one and not one["error"]}
        queue = EpisodeQueue(
            {task: [i for i in range(episodes) if (task, i) not in finished] for task in named}, attempts
        )
        results = Results(list(finished.values()), total, folder, video, quiet)
        try:
            if len(queue):
                hosts = Hosts(keywords)
                with contextlib.closing(Pool(named, queue, hosts, parallel or hosts.cores, timing)) as pool:
                    Run(policy, queue, pool, results, timing, rollout_of).run()
        except BaseException as error:
            vars(error).setdefault("report", conclude())  # Without `out`, it is all that holds what was finished.
            raise
        report = conclude()
    if not quiet:
        print(report)
    return report


def _check(policy: Any, on_crash: Any, video: Any, out: Any) -> None:
    if not callable(policy):
        raise TypeError(f"policy is a function of (observations, episodes), not a {type(policy).__name__}")
    if on_crash not in ("replay", "raise"):
        raise ValueError(f'on_crash is "replay", or "raise" to run the episode again; {on_crash!r} would change a rate')
    if not (isinstance(video, bool) or callable(video)):
        raise TypeError(f"video is True, False or a function from an observation to a frame, not {video!r}")
    if video and out is None:
        raise ValueError("video needs `out`, the folder that the videos go in")
    if video:
        load_ffmpeg()
