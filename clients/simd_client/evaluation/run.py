"""The loop of an evaluation: take the results that are ready, ask the policy, send its actions."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Hashable
from typing import Any, Callable

from simd_client.episodes.waiting import Attempt, EpisodeQueue
from simd_client.errors import InstanceLost, RemoteError, SimdWarning, SpawnFailed
from simd_client.evaluation import batches
from simd_client.evaluation.instance import Instance
from simd_client.evaluation.pool import Pool
from simd_client.evaluation.report import Timing
from simd_client.evaluation.results import Results
from simd_client.evaluation.rollout import Rollout
from simd_client.evaluation.tasks import Episode

Policy = Callable[[Any, "list[Episode]"], Any]

_SHORTEST_WAIT, _LONGEST_WAIT = 0.001, 0.01
_FIRST_BATCH_SECONDS, _FINISHING_SECONDS = 1.0, 2.0
_EPISODE_FAILURES = (InstanceLost, RemoteError, SpawnFailed)


class Run:
    def __init__(
        self,
        policy: Policy,
        queue: EpisodeQueue,
        pool: Pool,
        results: Results,
        timing: Timing,
        rollout_of: Callable[[Attempt], Rollout],
    ) -> None:
        self._policy, self._queue, self._pool, self._results = policy, queue, pool, results
        self._timing, self._rollout_of = timing, rollout_of
        self._policy_seconds = 0.0
        """Of its latest call."""
        self._start_errors: dict[str, SpawnFailed] = {}

    def run(self) -> None:
        while ready := self._gather():
            alike: dict[Hashable, list[Instance]] = {}
            for instance in ready:
                alike.setdefault(batches.form_of(instance.rollout.observation), []).append(instance)
            try:
                for batch in alike.values():
                    self._act(batch)
            except Exception:
                self._keep_what_is_finishing()
                raise
        if self._start_errors and not self._timing.instances:
            raise next(iter(self._start_errors.values()))

    def _keep_what_is_finishing(self) -> None:
        """The steps under way may be their episodes' last."""
        give_up = time.monotonic() + _FINISHING_SECONDS
        for instance in self._pool.instances:
            with contextlib.suppress(Exception):  # The policy's error is the one to raise.
                if instance.is_busy and instance.rollout.has_begun:
                    self._take(instance, max(give_up - time.monotonic(), 0.0))

    def _gather(self) -> list[Instance]:
        """Those that wait for an action; none once every episode is over."""
        pool, began, first_ready, patience = self._pool, time.monotonic(), None, 0.0
        while True:
            for attempt, outcome in pool.arrivals():
                self._welcome(attempt, outcome)
            busy = sorted((instance for instance in pool.instances if instance.is_busy), key=lambda one: one.due)
            if not busy:
                time.sleep(patience)
            for instance in busy:
                self._hear(instance, patience if instance is busy[0] else 0.0)
            pool.fill()
            now, ready = time.monotonic(), [instance for instance in pool.instances if not instance.is_busy]
            if ready:
                first_ready = first_ready or now
                if not self._is_worth_waiting(first_ready, now):
                    return ready
            elif not (pool.instances or pool.starting or len(self._queue)):
                return []
            patience = min(max((now - (first_ready or began)) / 10, _SHORTEST_WAIT), _LONGEST_WAIT)

    def _is_worth_waiting(self, first_ready: float, now: float) -> bool:
        """Taken as they come, instances would split into groups that take turns, and a slow policy do half as much."""
        busy = [instance for instance in self._pool.instances if instance.is_busy]
        if not self._timing.batches:
            return bool(busy or self._pool.starting) and now < first_ready + _FIRST_BATCH_SECONDS
        give_up = first_ready + self._policy_seconds / 2
        return now < give_up and any(instance.due < give_up for instance in busy)

    def _act(self, batch: list[Instance]) -> None:
        observations = batches.stack([instance.rollout.observation for instance in batch])
        began = time.monotonic()
        actions = self._policy(observations, [instance.rollout.episode for instance in batch])
        rows = batches.rows_of(actions, len(batch), batch[0].envs.single_action_space)
        self._policy_seconds = time.monotonic() - began
        self._timing.policy_seconds += self._policy_seconds
        self._timing.batches += 1
        self._timing.rows += len(batch)
        for instance, action in zip(batch, rows):
            instance.send(action)

    def _hear(self, instance: Instance, seconds: float) -> None:
        try:
            self._take(instance, seconds)
        except _EPISODE_FAILURES as error:
            self._fail(instance, error)
        else:
            if instance.rollout.is_over:
                self._go_on(instance)

    def _take(self, instance: Instance, seconds: float) -> None:
        if result := instance.receive(seconds, self._results.needs_render):
            instance.rollout.take(result, is_chunk=instance.chunk is not None)
            self._results.film(instance)
            if instance.rollout.is_over:
                self._results.add(instance.rollout, instance)
                self._timing.episodes += 1

    def _go_on(self, instance: Instance) -> None:
        if attempt := self._queue.take(instance.rollout.attempt.task, *instance.tasks):
            instance.begin(self._rollout_of(attempt))
        else:
            self._pool.retire(instance)

    def _fail(self, instance: Instance, error: Exception) -> None:
        if isinstance(error, InstanceLost) and error.kills_all:
            raise error
        attempt = instance.rollout.attempt
        if self._queue.retry(attempt):
            cause = str(error).partition("\n")[0]
            warnings.warn(
                f"{attempt.task}, episode {attempt.episode}, is run again: {cause}", SimdWarning, stacklevel=1
            )
            self._results.discard(instance.rollout)
        else:
            self._results.add(instance.rollout, instance, error)
        if isinstance(error, RemoteError) and instance.rollout.has_begun:
            self._go_on(instance)
        else:  # A reset that failed may have left it half built.
            self._pool.retire(instance)

    def _welcome(self, attempt: Attempt, outcome: Instance | SpawnFailed) -> None:
        if isinstance(outcome, Instance):
            outcome.begin(self._rollout_of(attempt))
        else:
            if attempt.task not in self._start_errors:  # The table, which also tells, may be hours away.
                cause = str(outcome).partition("\n")[0]
                warnings.warn(f"the episodes of {attempt.task} are errors: {cause}", SimdWarning, stacklevel=1)
            self._start_errors.setdefault(attempt.task, outcome)
            self._results.add(self._rollout_of(attempt), error=outcome)
