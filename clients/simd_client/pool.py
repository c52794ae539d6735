"""Instances for jobs of many episodes. Each thread of a job takes one, uses it as any env, and gives it back."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import numbers
import os
import sys
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import Future, wait
from typing import Any, Callable

from simd_client.admin import Admin, instance_path
from simd_client.daemons.address import list_addresses, names_ray
from simd_client.daemons.host import Host
from simd_client.daemons.survey import ANSWER_SECONDS, ask_statuses
from simd_client.env import RemoteEnv, make
from simd_client.errors import DaemonUnavailable, NoCapacity, SimdError, SimdWarning

_RESTART_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
_POLL_SECONDS, _ABANDON_SECONDS = 0.2, 3.0


class Stopped(Exception):
    """Ends a thread whose work is no longer wanted."""


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def in_background(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """On a daemon thread, so that Ctrl-C never waits for a simulator."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="simd-job", daemon=True).start()
    return future


@dataclasses.dataclass(eq=False)
class Instance:
    source: Any
    """What `make` is given."""
    was_alone: bool
    """The pool has had no other instance during its life."""
    address: str | None = None
    history: Any = None
    """What its user has done with it; None while it is new."""
    env: RemoteEnv = dataclasses.field(init=False, repr=False)

    @property
    def host(self) -> Host | None:
        """None while it has no process."""
        routes = list(self.env._simd_session.instances._routes.values())
        return routes[0][0] if routes else None


class Pool:
    def __init__(self, keywords: dict[str, Any], make: Callable[..., RemoteEnv] = make) -> None:
        """`keywords` are for `make`."""
        self._make_env = make
        self.size: float = math.inf
        """At this many, an idle instance is closed for each that starts."""
        self._keywords, self._changed, self._is_closed = keywords, threading.Condition(), False
        self._held: list[Instance] = []
        """From before its start until it is gone."""
        self._idle: list[Instance] = []
        self._renewals: list[tuple[Any, Future[None]]] = []
        self._room: float = math.inf
        """How many there were when a host last refused one. Beyond that, one at a time is tried, ever more rarely."""
        self._pause, self._next_try = _FIRST_PAUSE_SECONDS, 0.0
        self._has_answered = False
        self._cores = self._count_cores()
        """By address; None where the keywords name only one."""

    @property
    def cores(self) -> int:
        return sum(self._cores.values())

    def _count_cores(self) -> dict[str | None, int]:
        keywords, addresses = self._keywords, list_addresses(self._keywords.get("address"))
        if names_ray(addresses[0]):
            return {None: _room_on_ray(addresses[0], keywords.get("ray_resources") or {})}

        def ask(address: str | None) -> dict[str, Any]:
            given = address or keywords.get("address")
            return Admin(given, keywords.get("token"), keywords.get("ca_file"), ANSWER_SECONDS).status()

        hosts: list[str | None] = [*addresses] if len(addresses) > 1 else [None]
        statuses, failures = ask_statuses(hosts, ask)
        for address, error in failures.items() if statuses else ():
            warnings.warn(f"skipping the host {address}: {error}", SimdWarning, stacklevel=2)
        self._has_answered = bool(statuses)
        own_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1  # For a daemon that autostarts.
        return {address: status["cpus"] for address, status in statuses.items()} or {None: own_cores}

    def idle(self) -> list[Instance]:
        return list(self._idle)

    def started(self) -> list[Instance]:
        return [one for one in list(self._held) if hasattr(one, "env")]

    def drop_lost(self) -> None:
        """Closes the idle instances whose process has ended. A start is quicker than a replay of their past."""
        for instance in self.idle():
            with contextlib.suppress(SimdError):
                found = instance.host and instance.host.request("GET", instance_path(instance.env.instance_id or ""))
                if found and not found["last_exit"]:
                    continue
            if self._take_idle(instance):
                self.discard(instance)

    def _take_idle(self, instance: Instance) -> bool:
        with self._changed, contextlib.suppress(ValueError):
            self._idle.remove(instance)
            return True
        return False

    def acquire(
        self,
        source: Any,
        is_usable: Callable[[Instance], bool] = lambda _: True,
        is_needed: Callable[[], bool] = lambda: True,
    ) -> Instance:
        """An idle instance, or else a new one. While the hosts are full it waits for room, if this pool holds any."""
        while is_needed():
            with self._changed:
                if self._is_closed:
                    raise SimdError("this job's instances have been closed")
                if ready := [one for one in self._idle if one.source is source and is_usable(one)]:
                    self._idle.remove(ready[0])
                    return ready[0]
                step = self._next_step(source)
            if started := step():
                return started
        raise Stopped

    def _next_step(self, source: Any) -> Callable[[], Instance | None]:
        """Toward an instance of `source`. It is chosen under the lock, and taken outside it."""
        if renewals := [one for one in self._renewals if one[0] is source]:
            self._renewals = [one for one in self._renewals if one is not renewals[0]]
            return renewals[0][1].result
        if self._idle and len(self._held) >= min(self.size, self._room):
            copies = Counter(id(one.source) for one in self._held)
            spare = max(self._idle, key=lambda one: (one.source is source, copies[id(one.source)]))
            self._idle.remove(spare)
            return lambda: self.discard(spare)
        if len(self._held) >= self._room:
            if time.monotonic() < self._next_try:
                self._changed.wait(_POLL_SECONDS)
                return lambda: None
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._next_try = time.monotonic() + self._pause
        for other in self._held:
            other.was_alone = False
        self._held.append(instance := Instance(source, was_alone=not self._held))
        return lambda: self._start(instance)

    def _start(self, instance: Instance) -> Instance | None:
        try:
            instance.env = self._make(instance)
        except NoCapacity as error:
            self.did_not_fit(instance, error)
            return None
        except BaseException:
            self.discard(instance)
            raise
        self._has_answered, self._room = True, max(self._room, len(self._held))
        if self._is_closed:
            self.discard(instance)
            return None
        return instance

    def _make(self, instance: Instance) -> RemoteEnv:
        """On the host with the fewest instances for each core. A daemon that is restarting is waited for."""
        give_up = math.inf
        while True:
            untried, refusals = list(self._cores), []
            while untried:
                with self._changed:
                    held = Counter(one.address for one in self._held if one is not instance)
                    address = instance.address = min(untried, key=lambda one: held[one] / self._cores[one])
                untried.remove(address)
                keywords = {**self._keywords, "address": address} if address else self._keywords
                try:
                    return self._make_env(instance.source, **keywords)
                except (NoCapacity, DaemonUnavailable) as error:
                    refusals.append(error)
            give_up = min(give_up, time.monotonic() + _RESTART_SECONDS)
            full = [error for error in refusals if isinstance(error, NoCapacity)]
            if full or not self._has_answered or self._is_closed or time.monotonic() > give_up:
                raise (full or refusals)[0]
            time.sleep(_POLL_SECONDS)

    def did_not_fit(self, instance: Instance, error: NoCapacity) -> None:
        """Its start or its first reset was refused. That is raised if the pool has nothing to give up for it."""
        self.discard(instance)
        if instance.was_alone:
            raise error
        with self._changed:
            self._room, self._next_try = max(len(self._held), 1), time.monotonic() + self._pause

    def release(self, instance: Instance) -> None:
        with self._changed:
            if not self._is_closed:
                self._idle.append(instance)
                self._changed.notify_all()
                return
        self.discard(instance)

    def discard(self, instance: Instance) -> None:
        try:
            if hasattr(instance, "env"):
                instance.env.close()
        except SimdError as error:  # Its episodes stand.
            warnings.warn(str(error), SimdWarning, stacklevel=1)
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._changed.notify_all()
                self._held.remove(instance)

    def renew(self, instance: Instance) -> None:
        """Puts a new instance in an idle one's place, in the background."""

        def replace() -> None:
            self.discard(instance)
            with self._changed:
                if self._is_closed or len(self._held) >= min(self.size, self._room):
                    return
                self._held.append(new := Instance(instance.source, was_alone=False))
            with contextlib.suppress(SimdError):  # Whoever needs it will try again, and hear why.
                if self._start(new):
                    self.release(new)

        if not self._take_idle(instance):
            return
        with self._changed:
            under_way = [one for one in self._renewals if not one[1].done()]
            self._renewals = [*under_way, (instance.source, in_background(replace))]

    def close(self) -> None:
        """A start or a call that is under way is waited for only briefly, and its instance ends after that."""
        with self._changed:
            self._is_closed, idle, self._idle = True, self._idle, []
            closing = {one: in_background(self.discard, one) for one in self.started()}
        wait([closing[one] for one in idle])
        with self._changed:
            self._changed.wait_for(lambda: not self._held, _ABANDON_SECONDS)


def _room_on_ray(address: str, resources: dict[str, float]) -> int:
    import ray

    from simd_client.placement.ray.reservation import join

    join(address)
    free, each = ray.available_resources(), {"CPU": 1, **resources}
    return max(int(min((free.get(name, 0) / amount for name, amount in each.items() if amount), default=1)), 1)
