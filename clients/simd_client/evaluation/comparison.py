"""Two evaluations of the same episodes, set against each other."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from simd_client.errors import SimdError
from simd_client.evaluation.order import is_same_start
from simd_client.evaluation.report import Report, as_text, wilson_interval
from simd_client.job_folder import differences

_LISTED = 12


class NotPaired(SimdError, ValueError):
    """The runs did not play the same episodes by the same rules."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    episodes: int
    rates: tuple[float, float]
    difference: float
    """The second run's rate, less the first's."""
    interval: tuple[float, float]
    """At 95%, by Newcombe's method for paired proportions."""
    p: float
    """By McNemar's exact test, two-sided."""
    gained: list[tuple[str, int]]
    """The task and index of each episode that only the second run won."""
    lost: list[tuple[str, int]]
    tasks: dict[str, Comparison] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, pairs: dict[tuple[str, int], tuple[bool, bool]]) -> Comparison:
        both, lost, gained, neither = (
            [key for key, pair in pairs.items() if pair == (a, b)] for a in (True, False) for b in (True, False)
        )
        count, won = len(pairs), (len(both) + len(lost), len(both) + len(gained))
        rates, difference = (won[0] / count, won[1] / count), (len(gained) - len(lost)) / count
        flips = len(gained) + len(lost)
        tail = sum(math.comb(flips, k) for k in range(min(len(gained), len(lost)) + 1))
        agreement = len(both) * len(neither) - len(gained) * len(lost)
        spread = math.sqrt(math.prod(one * (count - one) for one in won))
        correlation = (max(agreement - count / 2, 0) if agreement > 0 else agreement) / spread if spread else 0.0
        (a_low, a_high), (b_low, b_high) = (wilson_interval(one, count) for one in won)
        below, above = (
            math.sqrt(max(x * x - 2 * correlation * x * y + y * y, 0))
            for x, y in ((rates[1] - b_low, a_high - rates[0]), (b_high - rates[1], rates[0] - a_low))
        )
        interval = difference - below, difference + above
        return cls(count, rates, difference, interval, min(2 * tail / 2**flips, 1.0), gained, lost)

    def table(self) -> list[list[str]]:
        rows = [*self.tasks.items(), *([("All", self)] if len(self.tasks) != 1 else [])]
        headings = ["Task", "Episodes", "First", "Second", "Difference", "95% interval", "Gained", "Lost", "p"]
        return [headings, *([name, *one._cells()] for name, one in rows)]

    def _cells(self) -> list[str]:
        shares = "{:.1%}|{:.1%}|{:+.1%}|{:+.1%} to {:+.1%}".format(*self.rates, self.difference, *self.interval)
        return [str(self.episodes), *shares.split("|"), str(len(self.gained)), str(len(self.lost)), f"{self.p:.2g}"]

    def __repr__(self) -> str:
        notes = []
        for task, one in self.tasks.items():
            for word, flipped in (("gained", one.gained), ("lost", one.lost)):
                indices = [str(index) for _, index in flipped[:_LISTED]] + ["..."] * (len(flipped) > _LISTED)
                notes += [f"{task} {word}: {', '.join(indices)}"] * bool(flipped)
        return as_text(self.table(), notes)


def compare(first: Report, second: Report, *, assume_paired: bool = False) -> Comparison:
    """How much more often the second run succeeds, episode for episode.

    `assume_paired` is for runs whose episodes are the same though they look different, as with other cameras.
    """
    for report in (first, second):
        if not isinstance(report, Report):
            raise TypeError(f"compare takes reports, not a {type(report).__name__}; for a folder, use load_report")
        for task, why in report.unrated.items():
            raise NotPaired(f"there is no rate to compare: {task} {why}")
    a, b = ({(one["task"], one["index"]): one for one in report.episodes} for report in (first, second))
    if a.keys() != b.keys() or not a:
        odd = "; only one has episode {1} of {0}".format(*min(a.keys() ^ b.keys())) if a or b else ""
        raise NotPaired(
            f"the runs have {len(a)} and {len(b)} episodes{odd}. Evaluate again with the same `out` to add more."
        )
    if first.settings["seed"] != second.settings["seed"]:
        raise NotPaired(f"the runs began with the seeds {first.settings['seed']} and {second.settings['seed']}")
    if not assume_paired:
        _require_same_episodes(first, second)
    pairs = {key: (bool(a[key]["success"]), bool(b[key]["success"])) for key in a}
    tasks = {task: {key: pair for key, pair in pairs.items() if key[0] == task} for task in dict(a.keys())}
    return dataclasses.replace(Comparison.of(pairs), tasks={task: Comparison.of(own) for task, own in tasks.items()})


def _require_same_episodes(first: Report, second: Report) -> None:
    def rules(report: Report) -> dict[str, Any]:
        """Without starts, as in format 1, only the envs' settings can tell."""
        ignored = {"env"} if first.starts and second.starts else set()
        tasks = report.settings["tasks"].items()
        return {name: {key: value for key, value in task.items() if key not in ignored} for name, task in tasks}

    shared = sorted(first.starts.keys() & second.starts.keys())
    unlike = (key for key in shared if not is_same_start(first.starts[key], second.starts[key]))
    problem = next((f"episode {index} of {task} began differently in the two runs" for task, index in unlike), None)
    problem = problem or next((f"the first run has {one}" for one in differences(rules(first), rules(second))), None)
    if problem:
        raise NotPaired(f"{problem}. If the episodes are in fact the same, pass assume_paired=True or --assume-paired.")
