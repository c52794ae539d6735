"""Has several instances record demos at once. Each has a thread here, so nothing is forked or pickled."""

from __future__ import annotations

import collections
import contextlib
import numbers
import os
import queue
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable

import numpy as np

from simd_client.demos import writer
from simd_client.demos.format import stored_indices
from simd_client.demos.reader import Demos, load
from simd_client.env import RemoteEnv, make
from simd_client.errors import DaemonLost, InstanceLost, MessageTooLarge, RemoteError, SimdError

# The settings that shape a demo. Action modes and time limits do not.
_RECORDED_SETTINGS = ("task", "variation", "robot", "state", "cameras", "scene")
# A task that has no demos at all should not be tried for every episode.
_HOPELESS_FAILURES = 30
_STOP_SECONDS = 10.0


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


def collect(
    env: str,
    episodes: int,
    out: str | os.PathLike[str],
    *,
    parallel: int = 1,
    seed: int | None = None,
    attempts: int = 10,
    all_variations: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **keywords: Any,
) -> Demos:
    """Records demos of an RLBench env until `out` holds episodes 0 to `episodes` - 1. Call it again to resume.

    An episode's placement follows from `seed` and its number, whatever `parallel` is. It is tried up to
    `attempts` times. With `all_variations`, episodes take the task's variations in turn. `progress` is called
    on this thread. Other keywords are as for `make`.
    """
    counts = {"episodes": (episodes, 1), "parallel": (parallel, 1), "attempts": (attempts, 1), "seed": (seed or 0, 0)}
    for name, (value, least) in counts.items():
        if not isinstance(value, numbers.Integral) or value < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    folder = Path(out).expanduser().absolute()
    with writer.claim(folder):
        missing = sorted(set(range(episodes)) - set(stored_indices(folder)))
        report = progress or (lambda _: None)
        begun = Progress(episodes, episodes - len(missing))
        report(begun)
        with _instances(env, max(min(parallel, len(missing)), 1), keywords) as envs:
            known = envs[0].metadata.get("rlbench")
            if known is None:
                raise SimdError(f"{env} is not an RLBench env, and only those can record demos")
            settings = {key: known[key] for key in _RECORDED_SETTINGS}
            if all_variations:
                settings["variation"] = "all"
            seed = writer.begin_or_resume(folder, settings, None if seed is None else int(seed))
            variations = known["variation_count"] if all_variations else None
            _Collection(folder, missing, seed, attempts, variations).run(envs, begun, report)
    return load(folder)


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


@dataclass(frozen=True)
class _Attempt:
    episode: int
    number: int
    error: Exception | None


class _Collection:
    def __init__(self, folder: Path, missing: list[int], seed: int, attempts: int, variations: int | None) -> None:
        self._folder, self._seed, self._attempts, self._variations = folder, seed, attempts, variations
        self._waiting = collections.deque(missing)
        self._outcomes: queue.SimpleQueue[_Attempt] = queue.SimpleQueue()

    def run(self, envs: list[RemoteEnv], progress: Progress, report: Callable[[Progress], None]) -> None:
        threads = [_thread(self._work, env) for env in envs]
        try:
            self._follow(progress, report)
        finally:
            self._waiting.clear()
            _close(envs)  # This ends the calls under way, and their threads then drop their partial files.
            for thread in threads:
                thread.join(_STOP_SECONDS)

    def _follow(self, progress: Progress, report: Callable[[Progress], None]) -> None:
        given_up: list[_Attempt] = []
        while progress.done + len(given_up) < progress.total:
            attempt = self._outcomes.get()
            if attempt.error is None:
                progress = replace(progress, done=progress.done + 1, problem=None)
            elif _worth_retrying(attempt.error):
                cause = str(attempt.error).partition("\n")[0]
                problem = f"episode {attempt.episode}, attempt {attempt.number + 1} of {self._attempts}: {cause}"
                progress = replace(progress, failures=progress.failures + 1, problem=problem)
                if attempt.number + 1 == self._attempts:
                    given_up.append(attempt)
            else:
                raise attempt.error
            report(progress)
            if progress.done == 0 and given_up and progress.failures >= _HOPELESS_FAILURES:
                break
        if given_up:
            failed = ", ".join(map(str, sorted(attempt.episode for attempt in given_up)))
            raise DemosIncomplete(
                f"{self._folder} has {progress.done} of {progress.total} demos. These episodes failed all "
                f"{self._attempts} attempts: {failed}. Run again with more attempts to try other placements.\n"
                f"The last failure: {given_up[-1].error}"
            ) from given_up[-1].error

    def _work(self, env: RemoteEnv) -> None:
        while True:
            try:
                episode = self._waiting.popleft()
            except IndexError:
                return
            for number in range(self._attempts):
                try:
                    self._record(env, episode, number)
                except Exception as error:
                    self._outcomes.put(_Attempt(episode, number, error))
                    if not _worth_retrying(error):
                        return
                else:
                    self._outcomes.put(_Attempt(episode, number, None))
                    break

    def _record(self, env: RemoteEnv, episode: int, attempt: int) -> None:
        seed = np.random.SeedSequence(self._seed, spawn_key=(episode, attempt)).generate_state(1, np.uint64)[0]
        # A reset is also where a lost process is replaced, and one that has grown is recycled.
        env.reset(seed=int(seed), options={"variation": episode % self._variations} if self._variations else None)
        writer.write_episode(self._folder, episode, env.record_demo(), env.read_demo)


def _worth_retrying(error: Exception) -> bool:
    if isinstance(error, RemoteError):
        # An AttributeError is a restricted daemon's refusal.
        return not isinstance(error, AttributeError) and error.remote_type != MessageTooLarge.__name__
    return isinstance(error, InstanceLost) and not isinstance(error, DaemonLost)
