"""One thread at work on one task. It holds an instance at a time, and plays episodes on it as a plain loop would."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import warnings
from typing import Any, Callable

from simd_client.checkpoints import save_episode
from simd_client.env import RemoteEnv
from simd_client.errors import (
    Batched,
    DaemonLost,
    InstanceLost,
    NoCapacity,
    RemoteError,
    SimdError,
    SimdWarning,
    SpawnFailed,
)
from simd_client.evaluation.order import History, Order, is_same_start, start_of
from simd_client.evaluation.policies import Ask, Caller, PolicyFailed
from simd_client.evaluation.results import Results
from simd_client.evaluation.tally import EpisodeVideo, Tally
from simd_client.evaluation.tasks import Episode, Rules
from simd_client.pool import Instance, Pool, Stopped

_ENDLESS_SECONDS = 3.0
_RECONNECT_SECONDS = 0.5
_FAILURES = (InstanceLost, RemoteError)


@dataclasses.dataclass
class Job:
    """What the threads of a run share."""

    pool: Pool
    policy: Caller
    rules: Rules
    results: Results
    attempts: int
    video: bool | Callable[[Any], Any]
    stepping: set[Player] = dataclasses.field(default_factory=set)
    """Those whose instance is in an episode."""


class _BeginAgain(Exception):
    """The episode was lost, and the env does not repeat it."""


class _Forgot(Exception):
    """A new process has taken the place of one that was lost, and has not had its resets."""


@dataclasses.dataclass(eq=False)
class Player:
    job: Job
    order: Order
    is_starting: bool = False
    """It is to take episodes once it has an instance."""
    instance: Instance | None = None
    _attempt: int = 1

    @property
    def env(self) -> RemoteEnv:
        assert self.instance
        return self.instance.env

    def take_instance(self, is_usable: Callable[[Instance], bool], is_needed: Callable[[], bool]) -> None:
        """A start that fails is tried again."""
        job, order = self.job, self.order
        self.drop_instance()
        while not self.instance:
            began = time.monotonic()
            try:
                self.instance = job.pool.acquire(
                    order.task.env, is_usable, lambda: is_needed() and not job.policy.is_stopped
                )
            except Batched:
                raise ValueError(
                    f"the env of {order.name} is batched, and evaluate cannot use it: each episode needs an env that "
                    "is seeded, stepped and replaced alone. Leave `batched` out."
                ) from None
            except SpawnFailed:
                order.failed_starts += 1
                if order.failed_starts >= job.attempts:
                    raise
        order.failed_starts = 0
        if job.results.timing.batches:  # First starts would decide a short run.
            job.results.timing.simulating_seconds += time.monotonic() - began
        description = self.env._simd_session.instances.description
        job.results.note_packages(order.name, ((description and description.code) or {}).get("packages", {}))

    def drop_instance(self) -> None:
        instance, self.instance = self.instance, None
        self.job.stepping.discard(self)
        if instance:
            self.job.pool.discard(instance)

    def play(self, index: int) -> None:
        """Plays that episode to its result, whatever fails on the way, and hands that in."""
        self._attempt, anew = 1, False
        while True:
            video = EpisodeVideo(self.job.video, self.job.results.folder)
            try:
                with self.job.policy.episode(anew) as ask, contextlib.closing(video):
                    return self._play(index, ask, video)
            except _BeginAgain:
                _warn(f"{self.order.name}, episode {index}, is run again: its env did not repeat what was lost")
            except PolicyFailed as failure:
                if not self._may_retry(index, failure):
                    raise failure.__cause__ or failure from None
                anew = True
                time.sleep(_RECONNECT_SECONDS * (self._attempt - 2))

    def _play(self, index: int, ask: Ask, video: EpisodeVideo) -> None:
        """After a failure the same actions run in a new process, so that a policy never gets a second chance."""
        tally, failed_after, was_lost = None, None, False
        while True:
            has_begun = False
            try:
                observation, info = self.reset(index)
                has_begun = True
                if tally is None:
                    start, tally = start_of(observation), self.begin(index, observation, info)
                    video.add(self.env, tally)
                elif not self._catch_up(tally, observation) and was_lost:
                    raise _BeginAgain
                self._play_on(tally, ask, video)
            except _FAILURES as error:
                sent = len(tally.sent) if tally and (tally.sent or tally.pending is not None) else None
                is_repeated = has_begun and sent is not None and sent == failed_after
                if has_begun:
                    failed_after, was_lost = sent, isinstance(error, InstanceLost)
                is_final = (is_repeated and not isinstance(error, DaemonLost)) or not self._may_retry(index, error)
                if is_final:
                    journal = getattr(error, "journal", None) or (journal_of(self.env) if self.instance else None)
                    outcome = tally.outcome() if tally and sent is not None else {}
                    outcome.update(success=None, error=error, attempts=self._attempt)
                    self.job.results.add(self.order.name, index, outcome, journal, video.finish())
                self.drop_instance()
                if is_final:
                    return
            else:
                return self._finish(tally, start, video)

    def _may_retry(self, index: int, error: Exception) -> bool:
        if self.job.policy.is_stopped:
            raise Stopped
        if isinstance(error, InstanceLost) and error.kills_all:
            raise error
        if isinstance(error, DaemonLost):  # No fault of the episode's.
            return True
        if self._attempt == self.job.attempts:
            return False
        self._attempt += 1
        _warn(f"{self.order.name}, episode {index}, gets attempt {self._attempt}: {error}")
        return True

    def begin(self, index: int, observation: Any, info: dict[str, Any]) -> Tally:
        order = self.order
        episode = Episode(order.name, index, order.seed + index, info=info)
        return Tally(order.task, self.job.rules, episode, self.env, observation)

    def _catch_up(self, tally: Tally, observation: Any) -> bool:
        """Says whether the env has come to where it was."""
        for action in tally.sent:
            observation = self.env.step(action)[0]
        return is_same_start(start_of(observation), start_of(tally.observation))

    def _play_on(self, tally: Tally, ask: Ask, video: EpisodeVideo) -> None:
        order, timing, began = self.order, self.job.results.timing, time.monotonic()
        stepped, simulated = began, 0.0
        self.job.stepping.add(self)
        timing.instances = max(timing.instances, len(self.job.stepping))
        while not tally.is_over:
            if tally.pending is None:
                tally.plan(ask(tally.observation, tally.episode))
            if self.job.policy.is_stopped:
                raise Stopped
            asked = time.monotonic()
            timing.waiting_seconds += asked - stepped
            tally.step(self.env)
            video.add(self.env, tally)
            stepped = time.monotonic()
            timing.simulating_seconds += stepped - asked
            simulated += stepped - asked
            if not (tally.limit or order.has_ended_once) and stepped - began > _ENDLESS_SECONDS:
                order.has_ended_once = True
                if not hasattr(self.env, "horizon"):  # robosuite's limit, which it keeps itself.
                    _warn(f"{order.name} states no time limit. If its episodes may never end, pass max_steps")
        order.has_ended_once, order.episode_seconds = True, simulated
        self.job.stepping.remove(self)

    def _finish(self, tally: Tally, start: list[float], video: EpisodeVideo) -> None:
        order, index, results = self.order, tally.episode.index, self.job.results
        is_sample = order.evidence.seed_decides is None and order.sample is None
        journal = journal_of(self.env) if is_sample or results.folder else None
        outcome = {**tally.outcome(), "attempts": self._attempt, "start": start}
        if is_sample and journal:
            order.sample = index, outcome, journal
        results.add(order.name, index, outcome, journal, video.finish())

    def reset(self, index: int) -> tuple[Any, dict[str, Any]]:
        """Begins that episode, on another instance if need be. It raises only for that episode's own reset."""
        order = self.order
        while True:
            if self.job.policy.is_stopped:
                raise Stopped
            if not (self.instance and order.can_play(self.instance, index)):
                self.take_instance(lambda one: order.can_play(one, index), lambda: True)
            instance = self.instance
            assert instance
            position = index if order.evidence.seed_decides else order.position(instance) or 0
            is_new, began = instance.history is None, time.monotonic()
            try:
                if position == index:
                    return self._reset(instance, index)
                self._pass_over(instance, position)
                order.passing_seconds += 0 if is_new else time.monotonic() - began
            except _Forgot:
                self.drop_instance()
            except NoCapacity as error:
                self.instance = None
                self.job.pool.did_not_fit(instance, error)
            except (*_FAILURES, SpawnFailed) as error:
                if self.job.policy.is_stopped or getattr(error, "kills_all", False):
                    raise
                self.drop_instance()
                if isinstance(error, SpawnFailed) and is_new:
                    raise
                if isinstance(error, (DaemonLost, SpawnFailed)):
                    continue
                order.failed_resets.setdefault(position, []).append(error)
                if position == index:
                    raise
            finally:
                self.job.results.timing.simulating_seconds += time.monotonic() - began

    def _pass_over(self, instance: Instance, index: int) -> None:
        """A reset that has failed twice always does. It is run if it only raises, since it may count all the same."""
        failures = self.order.failed_resets.get(index, [])
        if len(failures) < 2:
            self._reset(instance, index)
        elif isinstance(failures[-1], RemoteError):
            with contextlib.suppress(RemoteError):
                self._reset(instance, index)
        instance.history = self.order.history_before(index + 1)

    def _reset(self, instance: Instance, index: int) -> tuple[Any, dict[str, Any]]:
        order, env = self.order, instance.env
        is_in_order, instance.history = order.position(instance) == index, History(order.evidence)
        needs_steps = callable(order.task.success) or self.job.rules.metrics
        if needs_steps and env.metadata.get("action_chunk") and not env.chunk_keeps_steps:
            env.chunk_keeps_steps = True
        observation, info = env.reset(**order.reset_arguments(index))
        if is_in_order and index and info.get("simd", {}).get("reason") not in (None, "recycled"):
            raise _Forgot
        if is_in_order:
            instance.history = order.history_before(index + 1)
            order.note_start(index, start_of(observation))
        return observation, info


def journal_of(env: RemoteEnv) -> bytes | None:
    try:
        return save_episode(env)
    except SimdError:  # The episode was lost, or outgrew it.
        return None


def _warn(text: str) -> None:
    warnings.warn(text.partition("\n")[0], SimdWarning, stacklevel=1)
