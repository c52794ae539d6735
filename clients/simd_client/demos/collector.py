"""Has several instances record demos at once. Each attempt has a thread here, so nothing is forked or pickled."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from concurrent.futures import Future, as_completed, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable, Literal, overload

from simd_client.demos import writer
from simd_client.demos.reader import MANIFEST, Demos
from simd_client.demos.writer import ArchiveLayout, Dataset, RLBenchLayout
from simd_client.errors import DaemonLost, InstanceLost, MessageTooLarge, RemoteError, SimdError
from simd_client.pool import Pool, check_count, in_background

# A task that has no demos at all should not be tried for every episode.
_HOPELESS_FAILURES = 30
_STOP_SECONDS = 2.0
_LAYOUTS: dict[str, type[ArchiveLayout | RLBenchLayout]] = {"simd": ArchiveLayout, "rlbench": RLBenchLayout}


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
    if layout not in _LAYOUTS:
        raise ValueError(f'layout must be "simd" or "rlbench", not {layout!r}')
    folder, report = Path(out).expanduser().absolute(), progress or (lambda _: None)
    if layout == "rlbench":
        keywords.pop("observation_mode", None)
        keywords["kwargs"] = {**(keywords.get("kwargs") or {}), "observation_mode": "dataset"}
    with contextlib.closing(Pool(keywords)) as pool:
        first = pool.acquire(env)  # Only an instance knows the task's settings and folder, and which RLBench it is.
        if "rlbench" not in first.env.metadata:
            raise SimdError(f"{env} is not an RLBench env, and only those can record demos")
        store = _LAYOUTS[layout](folder, first.env.metadata["rlbench"], all_variations)
        with MANIFEST.claim(store.folder):
            seed = writer.begin_or_resume(store.folder, store.format, store.settings, seed)
            pool.release(first)
            missing = [index for index in range(episodes) if not store.path(index).exists()]
            report(begun := Progress(episodes, episodes - len(missing)))
            _Collection(pool, env, store, seed).run(missing, parallel, attempts, begun, report)
    return store.result(seed)


@dataclass
class _Collection:
    pool: Pool
    env: str
    store: ArchiveLayout | RLBenchLayout
    seed: int

    def run(
        self, missing: list[int], parallel: int, attempts: int, progress: Progress, report: Callable[[Progress], None]
    ) -> None:
        waiting = deque((episode, 0) for episode in missing)
        under_way: dict[Future[None], tuple[int, int]] = {}
        given_up: dict[int, BaseException] = {}
        try:
            while waiting or under_way:
                while waiting and len(under_way) < parallel:
                    episode, attempt = waiting.popleft()
                    under_way[in_background(self._record, episode, attempt)] = episode, attempt + 1
                episode, tried = under_way.pop(ended := next(as_completed(under_way)))
                if (error := ended.exception()) is None:
                    progress = replace(progress, done=progress.done + 1, problem=None)
                elif _worth_retrying(error):
                    cause = str(error).partition("\n")[0]
                    problem = f"episode {episode}, attempt {tried} of {attempts}: {cause}"
                    progress = replace(progress, failures=progress.failures + 1, problem=problem)
                    if tried < attempts:
                        waiting.appendleft((episode, tried))
                    else:
                        given_up[episode] = error
                else:
                    raise error
                report(progress)
                if progress.done == 0 and given_up and progress.failures >= _HOPELESS_FAILURES:
                    break
        finally:
            self.pool.close()  # This ends the calls under way, and their threads then drop their partial files.
            wait(under_way, _STOP_SECONDS)
        if given_up:
            failed, last = ", ".join(map(str, sorted(given_up))), list(given_up.values())[-1]
            raise DemosIncomplete(
                f"{self.store.folder} has {progress.done} of {progress.total} demos. These episodes failed all "
                f"{attempts} attempts: {failed}. Run again with more attempts to try other placements.\n"
                f"The last failure: {last}"
            ) from last

    def _record(self, episode: int, attempt: int) -> None:
        instance = self.pool.acquire(self.env)
        try:
            self.store.record(instance.env, episode, self.seed, attempt)
        finally:
            self.pool.release(instance)


def _worth_retrying(error: BaseException) -> bool:
    if isinstance(error, RemoteError):
        # An AttributeError is a restricted daemon's refusal.
        return not isinstance(error, AttributeError) and error.remote_type != MessageTooLarge.__name__
    return isinstance(error, InstanceLost) and not isinstance(error, DaemonLost)
