"""Has several instances record demos at once. Each has a thread here, so nothing is forked or pickled."""

from __future__ import annotations

import contextlib
import os
import queue
from collections import deque
from concurrent.futures import wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Literal, overload

from simd_client.demos import writer
from simd_client.demos.reader import MANIFEST, Demos
from simd_client.demos.writer import ArchiveLayout, Dataset, RLBenchLayout
from simd_client.env import RemoteEnv
from simd_client.errors import DaemonLost, InstanceLost, MessageTooLarge, RemoteError, SimdError
from simd_client.pool import Pool, Stopped, check_count, in_background

# A task that has no demos at all should not be tried for every episode.
_HOPELESS_FAILURES = 30
_STOP_SECONDS = 2.0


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
    for name, count in {"episodes": episodes, "parallel": parallel, "attempts": attempts}.items():
        check_count(name, count)
    seed = None if seed is None else check_count("seed", seed, least=0)
    if layout not in ("simd", "rlbench"):
        raise ValueError(f'layout must be "simd" or "rlbench", not {layout!r}')
    folder, report = Path(out).expanduser().absolute(), progress or (lambda _: None)
    if layout == "rlbench":
        keywords.pop("observation_mode", None)
        keywords["kwargs"] = {**(keywords.get("kwargs") or {}), "observation_mode": "dataset"}
    with contextlib.closing(Pool(keywords)) as pool:
        first = pool.acquire(env)  # Only an instance knows the task's settings and folder, and which RLBench it is.
        if "rlbench" not in first.env.metadata:
            raise SimdError(f"{env} is not an RLBench env, and only those can record demos")
        is_own = layout == "simd"
        store = ArchiveLayout(folder, all_variations) if is_own else RLBenchLayout(folder, all_variations, first.env)
        with MANIFEST.claim(store.folder):
            settings = store.settings(first.env)
            seed = writer.begin_or_resume(store.folder, store.format, settings, seed)
            pool.release(first)
            missing = [index for index in range(episodes) if not store.path(index).exists()]
            report(begun := Progress(episodes, episodes - len(missing)))
            _Collection(store, missing, seed, attempts).run(pool, env, parallel, begun, report)
    return store.result(seed)


class _Collection:
    def __init__(self, layout: ArchiveLayout | RLBenchLayout, missing: list[int], seed: int, attempts: int) -> None:
        self._layout, self._seed, self._attempts, self._waiting = layout, seed, attempts, deque(missing)
        self._outcomes: queue.SimpleQueue[tuple[int, int, Exception | None]] = queue.SimpleQueue()
        """Of each attempt: the episode, how many attempts it has now had, and the error."""
        self._stopping = False

    def run(self, pool: Pool, env: str, parallel: int, progress: Progress, report: Callable[[Progress], None]) -> None:
        threads = [in_background(self._work, pool, env) for _ in range(min(parallel, len(self._waiting)))]
        try:
            self._follow(progress, report)
        finally:
            self._stopping = True
            pool.close()  # This ends the calls under way, and their threads then drop their partial files.
            wait(threads, _STOP_SECONDS)

    def _follow(self, progress: Progress, report: Callable[[Progress], None]) -> None:
        given_up: dict[int, Exception] = {}
        while progress.done + len(given_up) < progress.total:
            episode, attempts, error = self._outcomes.get()
            if error is None:
                progress = replace(progress, done=progress.done + 1, problem=None)
            elif _worth_retrying(error):
                cause = str(error).partition("\n")[0]
                problem = f"episode {episode}, attempt {attempts} of {self._attempts}: {cause}"
                progress = replace(progress, failures=progress.failures + 1, problem=problem)
                if attempts == self._attempts:
                    given_up[episode] = error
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

    def _work(self, pool: Pool, env: str) -> None:
        try:
            instance = pool.acquire(env, is_needed=lambda: bool(self._waiting))
            while not self._stopping and (episode := self._take()) is not None:
                self._record(instance.env, episode)
        except Stopped:
            pass
        except Exception as error:
            self._outcomes.put((-1, 0, error))

    def _take(self) -> int | None:
        with contextlib.suppress(IndexError):
            return self._waiting.popleft()
        return None

    def _record(self, env: RemoteEnv, episode: int) -> None:
        for attempt in range(self._attempts):
            try:
                self._layout.record(env, episode, self._seed, attempt)
            except Exception as error:
                if self._stopping or not _worth_retrying(error):
                    raise
                self._outcomes.put((episode, attempt + 1, error))
            else:
                return self._outcomes.put((episode, attempt + 1, None))


def _worth_retrying(error: Exception) -> bool:
    if isinstance(error, RemoteError):
        # An AttributeError is a restricted daemon's refusal.
        return not isinstance(error, AttributeError) and error.remote_type != MessageTooLarge.__name__
    return isinstance(error, InstanceLost) and not isinstance(error, DaemonLost)
