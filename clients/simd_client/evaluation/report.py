"""From episodes to rates, intervals and a table."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from simd_client.text import printable

_Z = 1.959964
_LISTED_ERRORS = 10
HEADINGS = ("Task", "Successes", "Rate", "95% interval", "Errors", "Reward", "Steps")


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
    """None, as are the rate and its interval, if no episode said whether it succeeded."""
    rate: float | None
    interval: tuple[float, float] | None
    reward: float | None
    """The mean, as is `steps`, of the episodes with no error."""
    steps: float | None

    @classmethod
    def of(cls, episodes: Sequence[dict[str, Any]]) -> Score:
        ran, count = [episode for episode in episodes if not episode["error"]], len(episodes)
        reward, steps = (sum(one[key] for one in ran) / len(ran) if ran else None for key in ("reward", "steps"))
        if all(episode["success"] is None for episode in episodes):
            return cls(count, count - len(ran), None, None, None, reward, steps)
        won = sum(bool(episode["success"]) for episode in episodes)
        return cls(count, count - len(ran), won, won / count, wilson_interval(won, count), reward, steps)

    def cells(self) -> list[str]:
        """For the columns after the first."""
        rated = [f"-/{self.episodes}", "-", "-"]
        if self.interval:
            rated = [f"{self.successes}/{self.episodes}", f"{self.rate:.1%}", "{:.1%} - {:.1%}".format(*self.interval)]
        return [
            *rated,
            str(self.errors),
            *("-" if mean is None else f"{mean:.1f}" for mean in (self.reward, self.steps)),
        ]


@dataclasses.dataclass
class Timing:
    """Of this call, without the episodes that an earlier one ran."""

    seconds: float = 0.0
    episodes: int = 0
    instances: int = 0
    """The most at one time."""
    batches: int = 0
    rows: int = 0
    policy_seconds: float = 0.0
    simulating_seconds: float = 0.0
    """Summed over instances: resets, steps, and starts after the first batch."""
    waiting_seconds: float = 0.0
    """Summed over instances: the policy's time between a result and the next action."""

    @property
    def held_up_by(self) -> str | None:
        if not self.batches:
            return None
        return "policy" if self.waiting_seconds > self.simulating_seconds else "simulators"

    def __str__(self) -> str:
        if not self.batches:
            return "The policy was not called in this run."
        share = self.waiting_seconds / (self.waiting_seconds + self.simulating_seconds)
        verdict = f"The simulators held the run up: they worked {1 - share:.0%} of their time."
        if self.held_up_by == "policy":
            verdict = f"The policy held the run up: instances waited for it {share:.0%} of their time."
        return (
            f"It took {self.seconds:.1f} s: {self.episodes / self.seconds * 3600:,.0f} episodes an hour, "
            f"{self.instances} at a time. A batch had {self.rows / self.batches:.1f} rows and took "
            f"{self.policy_seconds / self.batches * 1e3:.0f} ms.\n{verdict}"
        )


class Report:
    def __init__(
        self, tasks: Iterable[str], episodes: Iterable[dict[str, Any]], timing: Timing, page: Path | None = None
    ) -> None:
        by_task: dict[str, list[dict[str, Any]]] = {task: [] for task in tasks}
        for episode in sorted(episodes, key=lambda episode: episode["index"]):
            by_task[episode["task"]].append(episode)
        self.episodes = [episode for own in by_task.values() for episode in own]
        """A dict for each, in the order of the tasks: task, index, seed, success, reward, steps and error."""
        self.tasks = {task: Score.of(own) for task, own in by_task.items()}
        # A task that failed outright might have had a rate, so it stays in.
        self._unrated = [task for task, score in self.tasks.items() if score.rate is None and score.steps is not None]
        rated = [episode for episode in self.episodes if episode["task"] not in self._unrated]
        self.overall = Score.of(
            rated if any(score.rate is not None for score in self.tasks.values()) else self.episodes
        )
        """Of all episodes, but for those of tasks that report no success while others do."""
        self.timing, self.page = timing, page

    def rows(self) -> list[tuple[str, Score]]:
        return [*self.tasks.items(), *([("All", self.overall)] if len(self.tasks) > 1 else [])]

    def notes(self) -> list[str]:
        notes = []
        if self._unrated:
            left_out = ', and no part in "All"' if self.overall.rate is not None else ""
            notes.append(f"No rate{left_out}: {', '.join(self._unrated)} never reported success or is_success.")
        if errors := sum(score.errors for score in self.tasks.values()):
            notes.append(f"Episodes that ended in an error count as failures. There are {errors}.")
        return [*notes, *str(self.timing).splitlines()]

    def __str__(self) -> str:
        table = [HEADINGS, *((_one_line(name), *score.cells()) for name, score in self.rows())]
        first, *widths = (max(map(len, column)) for column in zip(*table))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
        errors = [f"{one['task']}, episode {one['index']}: {one['error']}" for one in self.episodes if one["error"]]
        if len(errors) > _LISTED_ERRORS:
            errors[_LISTED_ERRORS:] = [f"... and {len(errors) - _LISTED_ERRORS} more, in report.episodes."]
        page = [f"The report is in {self.page}"] if self.page else []
        rest = [*(error.partition("\n")[0] for error in errors), *self.notes(), *page]
        return "\n".join([*lines, "", *map(_one_line, rest)])

    __repr__ = __str__


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
