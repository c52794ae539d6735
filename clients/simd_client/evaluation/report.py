"""From episodes to rates, intervals and a table."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from simd_client.errors import SimdError
from simd_client.evaluation.results import Results, read_folder
from simd_client.evaluation.rollouts import Rollout, regenerate
from simd_client.evaluation.tasks import SCORE_NAMES
from simd_client.text import one_line

_Z = 1.959964
_LISTED_ERRORS = 10
_LOG_SECONDS = 30.0
_TASKS_IN_BAR = 4


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """At 95%. Unlike the normal approximation it holds near 0 and 1, where benchmarks often are."""
    spread = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    low, high = ((successes + _Z**2 / 2 + sign * spread) / (trials + _Z**2) for sign in (-1, 1))
    return (low if successes else 0.0), (high if successes < trials else 1.0)


@dataclasses.dataclass(frozen=True)
class Score:
    episodes: int
    """Those that ended in an error too: they count as failures."""
    errors: int
    successes: int | None
    """None, as are the rate and its interval, if success was not measured."""
    rate: float | None
    interval: tuple[float, float] | None
    reward: float | None
    """The mean, as are `steps` and `metrics`, of the episodes with no error."""
    steps: float | None
    metrics: dict[str, float | None]

    @classmethod
    def of(cls, episodes: Sequence[dict[str, Any]], metrics: Iterable[str], is_rated: bool) -> Score:
        ran, count = [episode for episode in episodes if not episode["error"]], len(episodes)
        reward, steps = (_mean([one[key] for one in ran]) for key in ("reward", "steps"))
        means = {name: _mean([one["metrics"].get(name) for one in ran]) for name in metrics}
        if not (is_rated and count):
            return cls(count, count - len(ran), None, None, None, reward, steps, means)
        won = sum(bool(episode["success"]) for episode in episodes)
        return cls(count, count - len(ran), won, won / count, wilson_interval(won, count), reward, steps, means)

    def cells(self) -> list[str]:
        """For the columns after the first."""
        rated = [f"-/{self.episodes}", "-", "-"]
        if self.interval:
            rated = [f"{self.successes}/{self.episodes}", f"{self.rate:.1%}", "{:.1%} - {:.1%}".format(*self.interval)]
        return [
            *rated,
            str(self.errors),
            *("-" if mean is None else f"{mean:.1f}" for mean in (self.reward, self.steps)),
            *("-" if mean is None else f"{mean:.3g}" for mean in self.metrics.values()),
        ]


def _mean(values: list[Any]) -> float | None:
    """Of all or none, since a mean of only some episodes would pass for that of all."""
    return sum(values) / len(values) if values and None not in values else None


def _why_no_rate(episodes: list[dict[str, Any]]) -> str | None:
    if not all(episode["attempts"] for episode in episodes):
        return "could not start"
    if episodes and all(episode["error"] for episode in episodes):
        return "ended every episode in an error"
    if episodes and all(episode["success"] is None for episode in episodes):
        return "never reported success or is_success"
    return None


class Report:
    def __init__(self, results: Results, keywords: dict[str, Any] | None = None) -> None:
        """`keywords` are the evaluator's, if this program made the folder's journals."""
        self.settings, self.timing, self.packages = results.settings, results.timing, results.packages
        self.folder, self._keywords = results.folder, keywords
        self.page = self.folder / "report.html" if self.folder else None
        by_task: dict[str, list[dict[str, Any]]] = {task: [] for task in self.settings["tasks"]}
        self.starts: dict[tuple[str, int], list[float]] = {}
        for record in sorted(results.records, key=lambda record: record["index"]):
            by_task[record["task"]].append(episode := dict(record))
            if "start" in episode:
                self.starts[record["task"], record["index"]] = episode.pop("start")
        self.episodes = [episode for own in by_task.values() for episode in own]
        """A dict for each, in the order of the tasks."""
        self.unrated = {task: why for task, own in by_task.items() if (why := _why_no_rate(own))}
        metrics = self.settings.get("metrics", ())
        self.tasks = {task: Score.of(own, metrics, task not in self.unrated) for task, own in by_task.items()}
        self.overall = Score.of(self.episodes, metrics, not self.unrated)
        self.planned: int = len(by_task) * self.settings["episodes"]

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """Flat, for wandb or TensorBoard. What is not a finite number is left out."""
        flat = {}
        for path, score in [*((f"{task}/", score) for task, score in self.tasks.items()), ("", self.overall)]:
            own = {**vars(score), **dict(zip(("rate_low", "rate_high"), score.interval or ()))}
            figures = {**{name: own.get(name) for name in SCORE_NAMES}, **score.metrics}
            flat.update({prefix + path + name: one for name, one in figures.items() if one is not None})
        return {name: number for name, number in flat.items() if math.isfinite(number)}

    def rollouts(
        self, *, success: bool | None = None, task: str | None = None, parallel: int | None = None, **keywords: Any
    ) -> Iterator[Rollout]:
        """Plays the stored actions again, with every frame drawn. Keywords are as for `load`."""
        if not self.folder:
            raise SimdError("rollouts come from the journals in an evaluation's folder; run it with `out`")
        if task not in (None, *self.tasks):
            raise KeyError(f"there is no task {task!r}, only {', '.join(self.tasks)}")
        chosen = (one for one in self.episodes if task in (None, one["task"]) and not one["error"])
        wanted = [one for one in chosen if success in (None, bool(one["success"]))]
        return regenerate(self.folder, wanted, parallel, self._keywords, keywords)

    def rows(self) -> list[tuple[str, Score]]:
        return [*self.tasks.items(), *([("All", self.overall)] if len(self.tasks) > 1 else [])]

    def notes(self) -> list[str]:
        notes = []
        if len(self.episodes) < self.planned:
            notes.append(
                f"Unfinished: {len(self.episodes)} of {self.planned} episodes. The same call goes on from here."
            )
        for why in dict.fromkeys(self.unrated.values()):
            names = ", ".join(task for task, own in self.unrated.items() if own == why)
            notes.append(f"No {'overall ' * (len(self.tasks) > 1)}rate: {names} {why}.")
        if errors := sum(score.errors for score in self.tasks.values() if score.rate is not None):
            notes.append(f"Episodes that ended in an error count as failures. There are {errors}.")
        if lacking := [name for name, mean in self.overall.metrics.items() if mean is None and self.overall.steps]:
            notes.append(f"Some episodes have no {' or '.join(lacking)} in their infos.")
        return [*notes, *str(self.timing).splitlines()]

    def table(self) -> list[list[str]]:
        """With its headings. It has a column of attempts if any episode took more than one."""
        headings = ["Task", "Successes", "Rate", "95% interval", "Errors", "Reward", "Steps", *self.overall.metrics]
        table = [headings, *([name, *score.cells()] for name, score in self.rows())]
        if any(episode["attempts"] > 1 for episode in self.episodes):
            counts = [sum(one["attempts"] for one in self.episodes if one["task"] == task) for task in self.tasks]
            for row, count in zip(table, ["Attempts", *counts, sum(counts)]):
                row.insert(5, str(count))
        return table

    def __str__(self) -> str:
        errors = [f"{one['task']}, episode {one['index']}: {one['error']}" for one in self.episodes if one["error"]]
        if len(errors) > _LISTED_ERRORS:
            errors[_LISTED_ERRORS:] = [f"... and {len(errors) - _LISTED_ERRORS} more, in report.episodes."]
        page = [f"The report is in {self.page}"] if self.page else []
        return as_text(self.table(), [*(error.partition("\n")[0] for error in errors), *self.notes(), *page])

    __repr__ = __str__


def load_report(path: str | os.PathLike[str]) -> Report:
    """Of an evaluation's folder. It needs no daemon, and runs no code."""
    return Report(read_folder(Path(path).expanduser().absolute()))


class ProgressBar:
    def __init__(self, results: Results, quiet: bool) -> None:
        options = {"disable": quiet, "mininterval": 0, "miniters": 1, "smoothing": 0, "dynamic_ncols": True}
        self._bar = tqdm(total=Report(results).planned, initial=len(results.records), unit="episode", **options)
        self._results, self._next_showing = results, 0.0

    def show(self, at_once: bool = False) -> None:
        if self._bar.disable or not (at_once or time.monotonic() > self._next_showing):
            return
        is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._next_showing = time.monotonic() + (0.25 if is_watched else _LOG_SECONDS)
        report = Report(self._results)
        latest = list(dict.fromkeys(record["task"] for record in reversed(self._results.records)))[:_TASKS_IN_BAR]
        scores = [("all", report.overall)] if len(report.tasks) > 1 else []
        scores += [(task, report.tasks[task]) for task in sorted(latest)]
        parts = [f"{name[:24]} {score.rate:.1%}" for name, score in scores if score.rate is not None]
        errors = [f"{report.overall.errors} errors"] * bool(report.overall.errors)
        self._bar.set_postfix_str(one_line(", ".join(parts + errors)), refresh=False)
        self._bar.update(len(report.episodes) - self._bar.n)

    def close(self) -> None:
        self.show(at_once=True)
        self._bar.close()


def as_text(table: list[list[str]], notes: list[str]) -> str:
    table = [list(map(one_line, row)) for row in table]
    first, *widths = (max(map(len, column)) for column in zip(*table))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
    return "\n".join([*lines, "", *map(one_line, notes)]).rstrip()
