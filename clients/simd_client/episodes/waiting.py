"""The queue in which episodes wait for an instance."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Attempt(NamedTuple):
    task: str
    episode: int
    number: int = 0
    """How many have failed before it."""


class EpisodeQueue:
    """Threads may share one."""

    def __init__(self, episodes: Mapping[str, Iterable[int]], attempts: int) -> None:
        self.attempts = attempts
        self._waiting = {task: deque(Attempt(task, index) for index in own) for task, own in episodes.items()}

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def count(self, task: str) -> int:
        return len(self._waiting[task])

    def take(self, *tasks: str) -> Attempt | None:
        """The next episode of the first of these tasks that has any left."""
        for task in tasks:
            with contextlib.suppress(IndexError):
                return self._waiting[task].popleft()
        return None

    def put_back(self, attempt: Attempt) -> None:
        """It was never begun."""
        self._waiting[attempt.task].appendleft(attempt)

    def retry(self, failed: Attempt) -> bool:
        """Makes its episode the task's next, unless that has had all its attempts."""
        may_retry = failed.number + 1 < self.attempts
        if may_retry:
            self.put_back(failed._replace(number=failed.number + 1))
        return may_retry
