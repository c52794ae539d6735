"""Which instance plays which episode, so that each is the one that a plain loop over its task would play.

Some envs choose a start by counting resets. So an instance only goes forward, and runs the resets of the episodes that
it passes over, until results have shown that the seed alone decides.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, List, NamedTuple

import numpy as np

from simd_client.evaluation.tally import USERS_FUNCTIONS
from simd_client.evaluation.tasks import Task
from simd_client.pool import Instance
from simd_client.wire.trees import leaves

Start = List[float]
"""Three numbers for each array of an episode's first observation."""

_MOST_VALUES, _TOLERANCE = 2**16, 1e-3


def start_of(observation: Any) -> Start:
    """Its length, and its projections on two fixed directions."""
    start = []
    for leaf in leaves(observation):
        if isinstance(leaf, (np.ndarray, np.generic, int, float)) and (array := np.ravel(leaf)).dtype.kind in "biuf":
            values = np.nan_to_num(array[:: array.size // _MOST_VALUES | 1].astype(float), posinf=0, neginf=0)
            start += [float(np.sqrt(np.square(values).sum())), *(values * _weights(len(values))).sum(axis=1).tolist()]
    return start


@functools.lru_cache(32)
def _weights(count: int) -> Any:
    return np.sin(np.arange(1.0, 2 * count + 1) ** 2).reshape(2, count)


def is_same_start(one: Start, other: Start) -> bool:
    """Up to what a renderer's or a solver's rounding does."""
    bounds = np.repeat(one[::3], 3) * _TOLERANCE
    return len(one) == len(other) and bool((np.abs(np.subtract(one, other)) <= bounds).all())


@dataclasses.dataclass
class Evidence:
    """About an env with one kind of options. It outlasts a run."""

    seed_decides: bool | None = None
    is_being_tested: bool = False


class History(NamedTuple):
    """An instance has had the resets of a task's first episodes, in order and no others; with no task, any others."""

    evidence: Evidence
    """Of the task that used it last."""
    task: str | None = None
    seed: int = 0
    resets: int = 0


class Order:
    """One task's episodes in one run. Its user holds a lock while it takes one."""

    def __init__(self, name: str, task: Task, seed: int, evidence: Evidence, waiting: list[int]) -> None:
        self.name, self.task, self.seed, self.evidence, self.waiting = name, task, seed, evidence, waiting
        self.playing: set[int] = set()
        self.starts: dict[int, Start] = {}
        """As they were in order."""
        self.first_start_repeats: bool | None = None
        self.failed_resets: dict[int, list[Exception]] = {}
        self.sample: tuple[int, dict[str, Any], bytes] | None = None
        """The index, outcome and journal of an episode that was played in order."""
        self.passing_seconds = self.episode_seconds = 0.0
        self.failed_starts = 0
        self.has_ended_once = False

    def reset_arguments(self, index: int) -> dict[str, Any]:
        with USERS_FUNCTIONS:
            return {"seed": self.seed + index, "options": self.task.options_for(index)}

    def position(self, instance: Instance) -> int | None:
        """The episode that its next reset would begin in a plain loop, if any."""
        _, task, seed, resets = instance.history or self.history_before(0)
        return resets if (task, seed) == (self.name, self.seed) else None

    def history_before(self, index: int) -> History:
        return History(self.evidence, self.name, self.seed, index)

    def can_play(self, instance: Instance, index: int) -> bool:
        position = self.position(instance)
        is_ahead = position is not None and position <= index
        # An env may keep an option that another task gave, and that this one's resets do not set again.
        is_alike = not instance.history or instance.history.evidence is self.evidence or self.task.seed_decides
        return instance.source is self.task.env and bool(is_ahead or (is_alike and self.evidence.seed_decides))

    def has_work_for(self, instance: Instance) -> bool:
        return any(self.can_play(instance, last) for last in self.waiting[-1:])

    def take(self, instance: Instance) -> int | None:
        if not self.has_work_for(instance):
            return None
        position = 0 if self.evidence.seed_decides else self.position(instance) or 0
        index = next(index for index in self.waiting if index >= position)
        if self.evidence.seed_decides is False and index != position:
            index = self._new_block(position)
        self.waiting.remove(index)
        self.playing.add(index)
        return index

    def _new_block(self, position: int) -> int:
        """The first episode that no instance is heading for, or else the middle of the longest stretch."""
        stretches: list[list[int]] = []
        for index in self.waiting:
            if not stretches or index != stretches[-1][-1] + 1:
                stretches.append([])
            stretches[-1].append(index)
        ahead = [stretch for stretch in stretches if stretch[-1] >= position]
        free = [stretch for stretch in ahead if stretch[0] - 1 not in self.playing]
        longest = max(ahead, key=len)
        wanted = free[0][0] if free else longest[len(longest) // 2]
        return max(wanted, position)

    def note_start(self, index: int, start: Start) -> None:
        """Of a reset that was in order."""
        known = self.starts.setdefault(index, start)
        if known is start:
            return
        is_same = is_same_start(known, start)
        if index == 0:
            self.first_start_repeats = is_same and self.first_start_repeats is not False
        elif self.first_start_repeats and not (is_same or self.failed_resets or self.evidence.seed_decides):
            raise ValueError(
                f"episode {index} of {self.name} began differently in two instances that had had the same resets. So "
                "its start depends on how earlier episodes were played, and only one instance that plays them all "
                "gives a plain loop's. Pass parallel=1, or have reset() use its seed. If the difference does not "
                "matter, say Task(env, seed_decides=True)."
            )
