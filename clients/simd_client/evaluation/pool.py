"""Starts and closes an evaluation's instances in the background, as its queue and the hosts' room allow."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any

from simd_client.episodes.waiting import Attempt, EpisodeQueue
from simd_client.errors import Batched, NoCapacity, SpawnFailed
from simd_client.evaluation.background import in_background
from simd_client.evaluation.hosts import Hosts
from simd_client.evaluation.instance import Instance
from simd_client.evaluation.report import Timing
from simd_client.evaluation.tasks import Task, by_env
from simd_client.vector import AutoresetMode, RemoteVectorEnv, start

_FIRST_PAUSE_SECONDS = 1.0
_ABANDON_SECONDS = 3.0


class Pool:
    def __init__(self, tasks: Mapping[str, Task], queue: EpisodeQueue, hosts: Hosts, size: int, timing: Timing) -> None:
        self._tasks, self._queue, self._hosts, self._size, self._timing = tasks, queue, hosts, size, timing
        self._group_of = {task: group for group in by_env(tasks) for task in group}
        self.instances: list[Instance] = []
        self.starting: dict[Future[Instance], Attempt] = {}
        self._closing: list[Future[None]] = []
        self._failed_starts: Counter[tuple[str, ...]] = Counter()
        """In a row, for each env."""
        self._room = math.inf
        """How many there were when a host last refused one. Beyond that, one at a time is tried, ever more rarely."""
        self._pause, self._next_try, self._was_alone = _FIRST_PAUSE_SECONDS, 0.0, False

    def fill(self) -> None:
        for closed in [future for future in self._closing if future.done()]:
            self._closing.remove(closed)
            closed.result()
        while (held := len(self.instances) + len(self.starting) + len(self._closing)) < self._size:
            if held >= max(self._room, 1) and (self.starting or time.monotonic() < self._next_try):
                return
            attempt = self._queue.take(*self._neediest())
            if attempt is None:
                return
            self._was_alone = not held
            self.starting[in_background(self._start, self._group_of[attempt.task])] = attempt

    def _served(self) -> Counter[tuple[str, ...]]:
        """How many instances each env has, or is about to."""
        starting = (self._group_of[attempt.task] for attempt in self.starting.values())
        return Counter([*(instance.tasks for instance in self.instances), *starting])

    def _neediest(self) -> tuple[str, ...]:
        """The tasks of an env that no instance has, or else of the one with the most episodes waiting for each."""
        served = self._served()
        waiting = {group: sum(map(self._queue.count, group)) for group in dict.fromkeys(self._group_of.values())}
        failing = {group for group in served if self._failed_starts[group] >= self._queue.attempts}
        groups = [group for group in waiting if waiting[group] and group not in failing]
        group = max(groups, key=lambda one: waiting[one] / served[one] if served[one] else math.inf, default=())
        busy = Counter(instance.rollout.attempt.task for instance in self.instances)
        busy.update(attempt.task for attempt in self.starting.values())
        return tuple(sorted(group, key=busy.__getitem__))

    def _start(self, tasks: tuple[str, ...]) -> Instance:
        def make(keywords: dict[str, Any]) -> RemoteVectorEnv:
            try:
                envs = RemoteVectorEnv(*start(self._tasks[tasks[0]].env, 1, keywords), AutoresetMode.DISABLED)
            except Batched:
                raise ValueError(
                    f"the env of {tasks[0]} is batched, and evaluate cannot use it: each episode needs an env that is "
                    "seeded, stepped and replaced alone. Leave `batched` out."
                ) from None
            try:
                if envs.metadata.get("action_chunk") and any(self._tasks[task].success for task in tasks):
                    envs.set_attr("chunk_keeps_steps", True)
            except BaseException:
                envs.close()
                raise
            return envs

        began, is_a_change = time.monotonic(), self._timing.batches > 0
        envs, address = self._hosts.start(make)
        if is_a_change:  # The first starts would decide a short run's verdict.
            self._timing.simulating_seconds += time.monotonic() - began
        return Instance(envs, tasks, address, self._timing)

    def arrivals(self) -> Iterator[tuple[Attempt, Instance | SpawnFailed]]:
        """Each episode that has got an instance, or that never will. A start that failed is first tried again."""
        for future in [future for future in self.starting if future.done()]:
            attempt = self.starting.pop(future)
            tasks = self._group_of[attempt.task]
            try:
                self.instances.append(future.result())
            except NoCapacity:
                if self._was_alone:
                    raise
                self._queue.put_back(attempt)
                self._room, self._next_try = len(self.instances), time.monotonic() + self._pause
                self._pause *= 1 if self.starting else 2
            except SpawnFailed as error:
                self._queue.put_back(attempt)
                self._failed_starts[tasks] += 1
                if self._failed_starts[tasks] >= self._queue.attempts and not self._served()[tasks]:
                    while waiting := self._queue.take(*tasks):
                        yield waiting, error
            else:
                self._failed_starts[tasks], self._room = 0, max(self._room, len(self.instances))
                self._timing.instances = max(self._timing.instances, len(self.instances))
                yield attempt, self.instances[-1]

    def retire(self, instance: Instance) -> None:
        self.instances.remove(instance)
        self._closing.append(in_background(self._close, instance))

    def _close(self, instance: Instance) -> None:
        instance.envs.close()
        self._hosts.release(instance.address)

    def close(self) -> None:
        """A start that is still under way is waited for only briefly. Its instance is closed when it comes."""

        def close_once_started(start: Future[Instance]) -> None:
            if start.exception() is None:
                self._close(start.result())

        for instance in list(self.instances):
            self.retire(instance)
        wait([in_background(close_once_started, start) for start in self.starting], _ABANDON_SECONDS)
        wait(self._closing)
