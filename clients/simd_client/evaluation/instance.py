"""One instance of an evaluation. It is a vector env of one, because it lives and ends apart from the others."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from simd_client.checkpoints import save
from simd_client.errors import SimdError
from simd_client.evaluation.batches import batch_of_one
from simd_client.evaluation.report import Timing
from simd_client.evaluation.rollout import Rollout
from simd_client.vector import RemoteVectorEnv


class Instance:
    rollout: Rollout

    def __init__(self, envs: RemoteVectorEnv, tasks: tuple[str, ...], address: str | None, timing: Timing) -> None:
        self.envs, self.tasks, self.address, self._timing = envs, tasks, address, timing
        self.chunk: int | None = envs.metadata.get("action_chunk")
        self.is_busy = False
        self._sent_at = self._last_seen_busy = self._answered_at = time.monotonic()
        self._seconds = {False: 0.0, True: 0.0}
        """What its latest call took, by whether that was a step."""

    @property
    def due(self) -> float:
        """When the call under way should be over, by the one before."""
        return self._sent_at + self._seconds[self.rollout.has_begun]

    def begin(self, rollout: Rollout) -> None:
        self.rollout, episode = rollout, rollout.episode
        episode.action_space = self.envs.single_action_space
        self.envs.async_reset(seed=[episode.seed], options=[rollout.task.options_for(episode.index)], ids=[0])
        self._note_sent()

    def send(self, action: Any) -> None:
        self.envs.send(batch_of_one(action, self.envs.single_action_space, self.chunk, self.rollout.steps_left))
        self._note_sent()

    def _note_sent(self) -> None:
        self.is_busy, self._sent_at = True, time.monotonic()
        self._last_seen_busy = self._sent_at
        self._timing.waiting_seconds += self._sent_at - self._answered_at

    def receive(self, seconds: float) -> tuple[Any, ...] | None:
        """The result of its reset or step, if that comes in time."""
        *columns, ids = self.envs.recv(1, timeout=seconds, batched=False)
        now, kind = time.monotonic(), self.rollout.has_begun
        if not len(ids):
            self._last_seen_busy = now
            return None
        # A result that came while the policy ran has lain there for a time that nobody saw.
        least, most = self._last_seen_busy - self._sent_at, now - self._sent_at
        took = self._seconds[kind] = most if seconds else min(max(self._seconds[kind], least), most)
        self._timing.simulating_seconds += took
        self.is_busy, self._answered_at = False, self._sent_at + took
        return tuple(column[0] for column in columns)

    def journal(self) -> bytes | None:
        with contextlib.suppress(SimdError):  # It keeps none, or the episode outgrew it.
            return save(self.envs, check=False)
        return None
