"""The threads of a run, and which task each works on."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import warnings
from concurrent.futures import Future, wait
from typing import Any, Callable

from simd_client.daemons.host import Host
from simd_client.errors import SimdError, SimdWarning, SpawnFailed
from simd_client.evaluation.order import Order
from simd_client.evaluation.player import Job, Player
from simd_client.pool import Stopped, in_background
from simd_client.text import printable

_FINISHING_SECONDS = 2.0
_CHEAP_SECONDS = _TELLING_SECONDS = 1.0


class Run:
    def __init__(self, job: Job, orders: list[Order], parallel: int, stays_warm: bool) -> None:
        self._job, self._orders, self._parallel, self._stays_warm = job, orders, parallel, stays_warm
        self._lock = threading.Lock()
        self._working: set[Player] = set()
        """Those that hold an instance, or an episode. The run does not wait for one that is still starting."""
        self._start_errors: dict[str, SpawnFailed] = {}

    def check(self, check: Callable[[Player], None], orders: list[Order]) -> None:
        """Calls `check` for each of those tasks."""
        waiting = list(orders)

        def work(player: Player) -> None:
            while True:
                with self._lock:
                    if not waiting:
                        return
                    player.order = waiting.pop(0)
                check(player)
                self._let_go(player)

        self._serve(work, min(self._parallel, len(waiting)), lambda: False)

    def play(self) -> None:
        def is_over() -> bool:
            with self._lock:
                return not (self._working or any(order.waiting for order in self._orders))

        self._serve(self._play_tasks, self._parallel, is_over)
        if self._start_errors and not self._job.results.has_started:
            raise next(iter(self._start_errors.values()))
        if not self._stays_warm:
            return
        in_background(self._tell_daemons)
        for instance in self._job.pool.idle():
            if not any(order.can_play(instance, 0) for order in self._orders):
                self._job.pool.renew(instance)

    def _serve(self, work: Callable[[Player], None], count: int, is_over: Callable[[], bool]) -> None:
        """Runs the policy on this thread, until the others are done."""
        job, threads = self._job, []
        next_telling, telling = time.monotonic() + _TELLING_SECONDS, None

        def thread(player: Player) -> None:
            try:
                with contextlib.suppress(Stopped):
                    work(player)
            finally:
                self._let_go(player)

        def ended(_: Future[None]) -> None:
            job.policy.wake()

        try:
            for _ in range(count):
                threads.append(in_background(thread, Player(job)))
                threads[-1].add_done_callback(ended)
            while threads and not is_over():
                job.policy.serve()
                job.results.show_progress()
                if time.monotonic() > next_telling and (telling is None or telling.done()):
                    next_telling, telling = time.monotonic() + _TELLING_SECONDS, in_background(self._tell_daemons)
                for done in [one for one in threads if one.done()]:
                    threads.remove(done)
                    done.result()
        except BaseException as error:
            job.policy.is_stopped = True
            if isinstance(error, Exception):  # The steps under way may be their episodes' last.
                wait(threads, _FINISHING_SECONDS)
            raise

    def _tell_daemons(self) -> None:
        """How far the run is, for their dashboards."""
        report = self._job.results.report()
        progress = {"done": len(report.episodes), "planned": report.planned, "rate": report.overall.rate}
        tasks = {player.instance: printable(player.order.name)[:200] for player in list(self._working)}
        by_host: dict[str, tuple[Host, dict[str | None, Any]]] = {}
        for instance in self._job.pool.started():
            if host := instance.host:
                own = by_host.setdefault(str(host.address), (host, {}))[1]
                own[instance.env.instance_id] = {**progress, "task": tasks.get(instance)}
        for host, told in by_host.values():
            with contextlib.suppress(SimdError):
                host.request("PUT", "/v1/evaluations", told)

    def _play_tasks(self, player: Player) -> None:
        while order := self._join_a_task(player):
            failure = None
            try:
                self._take_instance(player, order)
                self._play_task(player, order)
            except SpawnFailed as error:
                failure = error
            except Stopped:
                if self._job.policy.is_stopped:
                    raise
            finally:
                with self._lock:
                    order.threads -= 1
                    if failure and order.waiting and not order.threads:
                        self._give_up(order, failure)
            if failure and order.waiting:  # Another thread is left to play them.
                return
            self._let_go(player)

    def _join_a_task(self, player: Player) -> Order | None:
        """One that an idle instance can play, or else that with the most episodes waiting for each thread."""

        def need(order: Order) -> tuple[bool, float]:
            is_ready = any(map(order.has_work_for, idle))
            return is_ready, len(order.waiting) / order.threads if order.threads else math.inf

        with self._lock:
            idle = self._job.pool.idle()
            wanted = (one for one in self._orders if len(one.waiting) > (0 if need(one)[0] else one.starting))
            order = max(wanted, key=need, default=None)
            if order:
                player.order, order.threads, order.starting = order, order.threads + 1, order.starting + 1
            return order

    def _take_instance(self, player: Player, order: Order) -> None:
        try:
            player.take_instance(order.has_work_for, lambda: bool(order.waiting))
        finally:
            with self._lock:
                order.starting -= 1

    def _play_task(self, player: Player, order: Order) -> None:
        while player.instance:
            with self._lock:
                index = order.take(player.instance)
                if index is None:
                    break
                self._working.add(player)
            try:
                player.play(index)
            except SpawnFailed:
                with self._lock:
                    order.waiting[:] = sorted([*order.waiting, index])
                raise
            finally:
                order.playing.discard(index)
            if order.waiting and order.passing_seconds > max(order.episode_seconds, _CHEAP_SECONDS):
                self._test_the_seed(player)
        if self._stays_warm or any(other.waiting for other in self._orders if other.evidence is order.evidence):
            self._test_the_seed(player)

    def _test_the_seed(self, player: Player) -> None:
        """It costs an episode's steps, and the instance if the answer is no. So it waits until that is worth it."""
        evidence = player.order.evidence
        with self._lock:
            if evidence.seed_decides is not None or evidence.is_being_tested:
                return
            if not (player.instance and player.order.sample):
                return
            evidence.is_being_tested = True
        try:
            evidence.seed_decides = player.seed_decides()
        finally:
            evidence.is_being_tested = False

    def _give_up(self, order: Order, error: SpawnFailed) -> None:
        """On a task whose env does not start."""
        waiting, order.waiting = order.waiting, []
        self._start_errors[order.name] = error
        cause = str(error).partition("\n")[0]  # The table, which also tells, may be hours away.
        warnings.warn(f"the episodes of {order.name} are errors: {cause}", SimdWarning, stacklevel=1)
        for index in waiting:
            self._job.results.add(order, index, {"error": error})

    def _let_go(self, player: Player) -> None:
        instance, player.instance = player.instance, None
        if instance:
            self._job.pool.release(instance)
        with self._lock:
            self._working.discard(player)
        self._job.policy.wake()
