"""One attempt at an episode: what it has come to so far."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from simd_client.episodes.success import reported_success
from simd_client.episodes.waiting import Attempt
from simd_client.evaluation.tasks import Episode, Task


class Rollout:
    def __init__(self, attempt: Attempt, task: Task, first_seed: int, stops_on_success: bool) -> None:
        self.attempt, self.task, self._stops_on_success = attempt, task, stops_on_success
        self.episode = Episode(attempt.task, attempt.episode, first_seed + attempt.episode)
        self.observation: Any = None
        self.has_begun = self.is_over = False
        self._steps, self._reward = 0, 0.0
        self._success: bool | None = None

    @property
    def steps_left(self) -> int | None:
        return self.task.max_steps and self.task.max_steps - self._steps

    def take(self, result: tuple[Any, ...], is_chunk: bool) -> None:
        """The reset's result, and then each step's."""
        self.observation, _, terminated, truncated, info = result
        if not self.has_begun:
            self.has_begun, self.episode.info = True, info
            return
        for reward, success in self._each_step(result, is_chunk):
            self._steps += 1
            self._reward += float(np.sum(reward))
            if success is not None:
                self._success = bool(self._success or success)
            if success and self._stops_on_success:  # The rest of the chunk was run, but does not count.
                self.is_over = True
                break
        self.episode.step = self._steps
        self.is_over |= bool(terminated or truncated or self.steps_left == 0)

    def _each_step(self, result: tuple[Any, ...], is_chunk: bool) -> Iterator[tuple[Any, bool | None]]:
        info, judge = result[4], self.task.success
        rewards = info["chunk_rewards"][: info["chunk_steps"]] if is_chunk else [result[1]]
        if judge:
            steps = [*info.get("chunk_earlier_steps", ()), (result[0], rewards[-1], *result[2:])]
            return zip(rewards, (bool(judge(*step)) for step in steps))
        return zip(rewards, info.get("chunk_success", [None] * len(rewards)) if is_chunk else [reported_success(info)])

    def record(self, error: str | None = None) -> dict[str, Any]:
        return {
            "task": self.attempt.task,
            "index": self.attempt.episode,
            "seed": self.episode.seed,
            "success": None if error else self._success,
            "reward": self._reward,
            "steps": self._steps,
            "error": error,
        }
