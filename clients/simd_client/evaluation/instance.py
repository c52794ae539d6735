"""One instance of an evaluation. It is a vector env of one, because it lives and ends apart from the others."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import Future, wait
from typing import Any, Callable

from simd_client.checkpoints import save
from simd_client.errors import SimdError
from simd_client.evaluation.background import in_background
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
        self.frame: Any = None
        self._rendering: tuple[tuple[Any, ...], Future[Any]] | None = None
        self._policy_seconds_then = timing.policy_seconds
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
        self._last_seen_busy, thought = self._sent_at, self._timing.policy_seconds - self._policy_seconds_then
        self._timing.waiting_seconds += min(self._sent_at - self._answered_at, thought)
        self._policy_seconds_then = self._timing.policy_seconds

    def receive(self, seconds: float, needs_render: Callable[[Any], bool]) -> tuple[Any, ...] | None:
        """The result of its reset or step, if that comes in time. For an observation that needs one, with `frame`."""
        result = self._receive(seconds, needs_render)
        now, kind = time.monotonic(), self.rollout.has_begun
        if result is None:
            self._last_seen_busy = now
            return None
        # A result that came while the policy ran has lain there for a time that nobody saw.
        least, most = self._last_seen_busy - self._sent_at, now - self._sent_at
        took = self._seconds[kind] = most if seconds else min(max(self._seconds[kind], least), most)
        self._timing.simulating_seconds += took
        self.is_busy, self._answered_at = False, self._sent_at + took
        return result

    def _receive(self, seconds: float, needs_render: Callable[[Any], bool]) -> tuple[Any, ...] | None:
        if self._rendering is None:
            *columns, ids = self.envs.recv(1, timeout=seconds, batched=False)
            result, self.frame = tuple(column[0] for column in columns) if len(ids) else None, None
            if not (result and self.envs.render_mode == "rgb_array" and needs_render(result[0])):
                return result
            self._rendering = result, in_background(self.envs.render)
        result, frames = self._rendering
        if not wait([frames], seconds).done:
            return None
        self._rendering = None
        self.frame = frames.result()[0]
        return result

    def journal(self) -> bytes | None:
        with contextlib.suppress(SimdError):  # It keeps none, or the episode outgrew it.
            return save(self.envs, check=False)
        return None
