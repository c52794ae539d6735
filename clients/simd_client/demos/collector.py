"""Has several instances record demos at once. Each has a thread here, so nothing is forked or pickled."""

from __future__ import annotations

import contextlib
import numbers
import os
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Literal, overload

from simd_client.demos import writer
from simd_client.demos.layouts import ArchiveLayout, Dataset, RLBenchLayout
from simd_client.demos.reader import Demos
from simd_client.env import RemoteEnv, make
from simd_client.episodes.waiting import Attempt, EpisodeQueue
from simd_client.errors import DaemonLost, InstanceLost, MessageTooLarge, RemoteError, SimdError

# A task that has no demos at all should not be tried for every episode.
_HOPELESS_FAILURES = 30
_STOP_SECONDS = 10.0
_TASK = "demos"


class DemosIncomplete(SimdError):
    """Some episodes failed at every attempt. The others are stored."""


@dataclass(frozen=True)
class Progress:
    total: int
    done: int
    """Episodes in the folder, with those of earlier runs."""
    failures: int = 0
    """Failed attempts in this run."""
    problem: str | None = None
    """Set if this report is of a failed attempt."""


@overload
def collect(
    env: str, episodes: int, out: str | os.PathLike[str], *, layout: Literal["simd"] = "simd", **keywords: Any
) -> Demos: ...
@overload
def collect(
    env: str, episodes: int, out: str | os.PathLike[str], *, layout: Literal["rlbench"], **keywords: Any
) -> Dataset: ...
def collect(
    env: str,
    episodes: int,
    out: str | os.PathLike[str],
    *,
    layout: str = "simd",
    parallel: int = 1,
    seed: int | None = None,
    attempts: int = 10,
    all_variations: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **keywords: Any,
) -> Demos | Dataset:
    """Records demos of an RLBench env until `out` holds episodes 0 to `episodes` - 1. Call it again to resume.

    An episode's placement follows from `seed` and its number, whatever `parallel` is. It is tried up to
    `attempts` times. With `all_variations`, episodes take the task's variations in turn. `progress` is called
    on this thread. With `layout="rlbench"`, `out` is the root of a dataset that RLBench itself reads.
    Other keywords are as for `make`.
    """
    counts = {"episodes": (episodes, 1), "parallel": (parallel, 1), "attempts": (attempts, 1), "seed": (seed or 0, 0)}
    for name, (value, least) in counts.items():
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    if layout not in ("simd", "rlbench"):
        raise ValueError(f'layout must be "simd" or "rlbench", not {layout!r}')
    folder, report = Path(out).expanduser().absolute(), progress or (lambda _: None)
    with contextlib.ExitStack() as stack:
        envs: list[RemoteEnv] = []
        store: ArchiveLayout | RLBenchLayout = ArchiveLayout(folder, all_variations)
        if layout == "rlbench":  # Only an instance knows the task's folder, and which RLBench it is.
            keywords.pop("observation_mode", None)
            keywords["kwargs"] = {**(keywords.get("kwargs") or {}), "observation_mode": "dataset"}
            envs += stack.enter_context(_instances(env, 1, keywords))
            store = RLBenchLayout(folder, all_variations, envs[0])
        stack.enter_context(writer.claim(store.folder, store.format))
        missing = [index for index in range(episodes) if not store.path(index).exists()]
        begun = Progress(episodes, episodes - len(missing))
        report(begun)
        envs += stack.enter_context(_instances(env, max(min(parallel, len(missing)), 1) - len(envs), keywords))
        settings = store.settings(envs[0])
        seed = writer.begin_or_resume(store.folder, store.format, settings, None if seed is None else int(seed))
        _Collection(store, missing, seed, attempts).run(envs, begun, report)
    return store.result(seed)


@contextlib.contextmanager
def _instances(env: str, count: int, keywords: dict[str, Any]) -> Iterator[list[RemoteEnv]]:
    """Starts them side by side: all, or none."""
    made: queue.SimpleQueue[RemoteEnv | Exception] = queue.SimpleQueue()

    def start() -> None:
        try:
            made.put(make(env, **keywords))
        except Exception as error:
            made.put(error)

    for _ in range(count):
        _thread(start)
    results = [made.get() for _ in range(count)]
    envs = [result for result in results if isinstance(result, RemoteEnv)]
    try:
        for result in results:
            if isinstance(result, Exception):
                raise result
        if envs and "rlbench" not in envs[0].metadata:
            raise SimdError(f"{env} is not an RLBench env, and only those can record demos")
        yield envs
    finally:
        _close(envs)


def _close(envs: list[RemoteEnv]) -> None:
    for thread in [_thread(env.close) for env in envs]:
        thread.join()


def _thread(work: Callable[..., object], *args: Any) -> threading.Thread:
    """A daemon thread, so that Ctrl-C never waits for a simulator."""
    thread = threading.Thread(target=work, args=args, name="simd-demos", daemon=True)
    thread.start()
    return thread


class _Collection:
    def __init__(self, layout: ArchiveLayout | RLBenchLayout, missing: list[int], seed: int, attempts: int) -> None:
        self._layout, self._seed, self._attempts = layout, seed, attempts
        self._stopping = False
        self._waiting = EpisodeQueue({_TASK: missing}, attempts)
        self._outcomes: queue.SimpleQueue[tuple[Attempt, Exception | None]] = queue.SimpleQueue()

    def run(self, envs: list[RemoteEnv], progress: Progress, report: Callable[[Progress], None]) -> None:
        threads = [_thread(self._work, env) for env in envs]
        try:
            self._follow(progress, report)
        finally:
            self._stopping = True
            _close(envs)  # This ends the calls under way, and their threads then drop their partial files.
            for thread in threads:
                thread.join(_STOP_SECONDS)

    def _follow(self, progress: Progress, report: Callable[[Progress], None]) -> None:
        given_up: dict[int, Exception] = {}
        while progress.done + len(given_up) < progress.total:
            attempt, error = self._outcomes.get()
            if error is None:
                progress = replace(progress, done=progress.done + 1, problem=None)
            elif _worth_retrying(error):
                cause = str(error).partition("\n")[0]
                problem = f"episode {attempt.episode}, attempt {attempt.number + 1} of {self._attempts}: {cause}"
                progress = replace(progress, failures=progress.failures + 1, problem=problem)
                if attempt.number + 1 == self._attempts:
                    given_up[attempt.episode] = error
            else:
                raise error
            report(progress)
            if progress.done == 0 and given_up and progress.failures >= _HOPELESS_FAILURES:
                break
        if given_up:
            failed, last = ", ".join(map(str, sorted(given_up))), list(given_up.values())[-1]
            raise DemosIncomplete(
                f"{self._layout.folder} has {progress.done} of {progress.total} demos. These episodes failed all "
                f"{self._attempts} attempts: {failed}. Run again with more attempts to try other placements.\n"
                f"The last failure: {last}"
            ) from last

    def _work(self, env: RemoteEnv) -> None:
        while not self._stopping and (attempt := self._waiting.take(_TASK)):
            try:
                self._layout.record(env, attempt.episode, self._seed, attempt.number)
            except Exception as error:
                self._outcomes.put((attempt, error))
                if not _worth_retrying(error):
                    return
                self._waiting.retry(attempt)
            else:
                self._outcomes.put((attempt, None))


def _worth_retrying(error: Exception) -> bool:
    if isinstance(error, RemoteError):
        # An AttributeError is a restricted daemon's refusal.
        return not isinstance(error, AttributeError) and error.remote_type != MessageTooLarge.__name__
    return isinstance(error, InstanceLost) and not isinstance(error, DaemonLost)
