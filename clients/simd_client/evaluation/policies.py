"""The two ways to call a policy: in batches on the caller's thread, or one policy for each running episode."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Callable, ContextManager

import numpy as np

from simd_client.evaluation.actions import rows_of
from simd_client.evaluation.results import Timing
from simd_client.evaluation.tasks import Episode
from simd_client.pool import Stopped, check_count
from simd_client.wire.trees import NUMERIC, stack

Ask = Callable[[Any, Episode], Any]
"""Gives the policy's answer to one observation."""

_POLL_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class PerEpisode:
    make_policy: Callable[[], Any]
    concurrency: int


def per_episode(make_policy: Callable[[], Any], concurrency: int = 1) -> PerEpisode:
    """A policy for `evaluate` that has a memory, or is behind a server. Up to `concurrency` calls run at once.

    `make_policy()` returns `act(observation, episode)`, or an object with openpi's `infer(observation)`. Each running
    episode has one to itself. Its `reset()` begins each episode and its `close()` ends the run, if it has them.
    """
    if not callable(make_policy):
        raise TypeError(f"per_episode takes a function that returns a policy, not a {type(make_policy).__name__}")
    return PerEpisode(make_policy, check_count("concurrency", concurrency))


class PolicyFailed(Exception):
    """One episode's own policy raised the cause of this."""


class Caller:
    """The run's threads ask it for actions, while the caller's thread is in `serve`."""

    def __init__(self, timing: Timing) -> None:
        self.is_stopped = False
        self._timing = timing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def episode(self, anew: bool) -> ContextManager[Ask]:
        """`anew` is for an episode whose policy has failed: an idle one may have lost its connection too."""
        raise NotImplementedError

    def serve(self) -> None:
        """Returns within a moment, or at `wake`."""
        with contextlib.suppress(queue.Empty):
            if request := self._inbox.get(timeout=_POLL_SECONDS):
                self._answer(request)

    def wake(self) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        self.is_stopped = True

    def _answer(self, first: _Request) -> None:
        raise NotImplementedError

    def _wait_for(self, lock: Any) -> None:
        while not self.is_stopped:
            if lock.acquire(timeout=_POLL_SECONDS):
                return
        raise Stopped


def caller_for(policy: Any, timing: Timing) -> Caller:
    if isinstance(policy, PerEpisode):
        return _OwnPolicies(policy, timing)
    function = policy.func if isinstance(policy, functools.partial) else policy
    if callable(getattr(getattr(function, "__self__", function), "reset", None)):
        raise TypeError(
            "this policy has reset(), so it keeps a memory, and a batch that mixes episodes would scramble it. Pass "
            "simd_client.per_episode(make_policy), which gives each running episode a policy of its own. If it "
            "keeps none, wrap it in a plain function."
        )
    if not callable(policy):
        raise TypeError(f"policy is a function of (observations, episodes), not a {type(policy).__name__}")
    return _Batches(policy, timing)


class _OwnPolicies(Caller):
    def __init__(self, policy: PerEpisode, timing: Timing) -> None:
        super().__init__(timing)
        self._make, self._turns = policy.make_policy, threading.Semaphore(policy.concurrency)
        self._lock = threading.Lock()
        self._free: list[Any] = []
        self._in_use: list[Any] = []

    @contextlib.contextmanager
    def episode(self, anew: bool) -> Iterator[Ask]:
        with self._lock:
            policy = self._free.pop() if self._free and not anew else None
        policy = self._call(self._make) if policy is None else policy
        if not (callable(policy) or hasattr(policy, "infer")):
            raise TypeError(f"make_policy must return act(observation, episode), not a {type(policy).__name__}")
        owner, is_sound = getattr(policy, "__self__", policy), True
        with self._lock:
            if hasattr(owner, "reset") and any(owner is other for other in self._in_use):
                raise ValueError("make_policy returned one object twice, so two episodes would share its memory")
            self._in_use.append(owner)
        try:
            if hasattr(owner, "reset"):
                self._call(owner.reset)
            yield functools.partial(self._call, self._act, policy)
        except PolicyFailed:
            is_sound = False
            raise
        finally:
            with self._lock:
                del self._in_use[next(place for place, other in enumerate(self._in_use) if other is owner)]
                if is_kept := is_sound and not self.is_stopped:
                    self._free.append(policy)
            if not is_kept:
                _close(policy)

    def _act(self, policy: Any, observation: Any, episode: Episode) -> Any:
        began = time.monotonic()
        answer = policy(observation, episode) if callable(policy) else policy.infer(observation)["actions"]
        with self._lock:
            self._timing.add_batch(1, time.monotonic() - began)
        return answer

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._wait_for(self._turns)
        try:
            return function(*arguments)
        except Exception as error:
            raise PolicyFailed(f"the policy raised {type(error).__name__}: {error}") from error
        finally:
            self._turns.release()

    def close(self) -> None:
        with self._lock:
            self.is_stopped, free, self._free = True, self._free, []
        for policy in free:
            _close(policy)


def _close(policy: Any) -> None:
    with contextlib.suppress(Exception):  # It has no close(), or its connection is gone already.
        getattr(policy, "__self__", policy).close()


class _Request:
    answer: Any

    def __init__(self, observation: Any, episode: Episode) -> None:
        self.observation, self.episode = observation, episode
        self.thread, self.asked_at = threading.get_ident(), time.monotonic()
        self.answered = threading.Lock()
        self.answered.acquire()


class _Batches(Caller):
    def __init__(self, policy: Callable[[Any, list[Episode]], Any], timing: Timing) -> None:
        super().__init__(timing)
        self._policy, self._seconds = policy, 0.0
        self._away: dict[int, tuple[float, float]] = {}
        """By thread: when it got its last answer, and how long it took to come back the time before."""

    def episode(self, anew: bool) -> ContextManager[Ask]:
        return contextlib.nullcontext(self._ask)

    def _ask(self, observation: Any, episode: Episode) -> Any:
        self._inbox.put(request := _Request(observation, episode))
        self._wait_for(request.answered)
        return request.answer

    def _answer(self, first: _Request) -> None:
        alike: dict[Hashable, list[_Request]] = {}
        for request in self._gather(first):
            alike.setdefault(_form_of(request.observation), []).append(request)
        for batch in alike.values():
            observations, began = stack([request.observation for request in batch]), time.monotonic()
            answer = self._policy(observations, [request.episode for request in batch])
            rows = rows_of(answer, len(batch), batch[0].episode.action_space)
            now = time.monotonic()
            self._seconds = now - began
            self._timing.add_batch(len(batch), self._seconds)
            for request, row in zip(batch, rows):
                request.answer = row
                left_at = self._away.get(request.thread, (request.asked_at,))[0]
                self._away[request.thread] = now, request.asked_at - left_at
                request.answered.release()

    def _gather(self, first: _Request) -> list[_Request]:
        """Taken as they come, instances would split into groups that take turns, and a slow policy do half as much."""
        requests, now = {first.thread: first}, time.monotonic()
        overdue, give_up = now - 2 * self._seconds, now + self._seconds / 2
        due = {thread for thread, times in self._away.items() if overdue < sum(times) < give_up}
        with contextlib.suppress(queue.Empty):
            while True:
                patience = max(give_up - time.monotonic(), 0.0) if due - requests.keys() else 0.0
                if request := self._inbox.get(timeout=patience):
                    requests[request.thread] = request
        return list(requests.values())


def _form_of(observation: Any) -> Hashable:
    """Equal for observations that can share a batch."""
    if isinstance(observation, Mapping):
        return frozenset((key, _form_of(value)) for key, value in observation.items())
    if type(observation) is tuple:
        return tuple(map(_form_of, observation))
    return (np.shape(observation), np.asarray(observation).dtype.str) if isinstance(observation, NUMERIC) else None
