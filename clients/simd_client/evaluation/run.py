"""The threads of a run, and which task each works on."""

from __future__ import annotations

import contextlib
import math
import threading
import time
import warnings
from concurrent.futures import wait
from typing import Any, Callable

from simd_client.daemons.host import Host
from simd_client.errors import SimdError, SimdWarning, SpawnFailed
from simd_client.evaluation import replays
from simd_client.evaluation.order import Order
from simd_client.evaluation.player import Job, Player
from simd_client.evaluation.report import ProgressBar, Report
from simd_client.pool import Stopped, in_background
from simd_client.text import printable

_FINISHING_SECONDS = 2.0
_CHEAP_SECONDS = _TELLING_SECONDS = 1.0


class Run:
    def __init__(self, job: Job, orders: list[Order], parallel: int, stays_warm: bool) -> None:
        self._job, self._orders, self._parallel, self._stays_warm = job, orders, parallel, stays_warm
        self._lock = threading.Lock()
        self._players: list[Player] = []
        self._start_errors: list[SpawnFailed] = []

    def check_resume(self) -> None:
        stored = {record["task"] for record in self._job.results.records}
        waiting = iter([order for order in self._orders if order.name in stored])  # The threads share it.

        def check() -> None:
            for order in waiting:
                self._players.append(player := Player(self._job, order))
                try:
                    replays.check_resume(player)
                finally:
                    self._leave(player)

        self._serve(check, min(self._parallel, len(stored)))

    def play(self, bar: ProgressBar) -> None:
        self._serve(self._play_tasks, self._parallel, bar)
        if self._start_errors and not any(record["attempts"] for record in self._job.results.records):
            raise self._start_errors[0]
        if not self._stays_warm:
            return
        in_background(self._tell_daemons)
        for instance in self._job.pool.idle():
            if not any(order.can_play(instance, 0) for order in self._orders):
                self._job.pool.renew(instance)

    def _serve(self, work: Callable[[], None], count: int, bar: ProgressBar | None = None) -> None:
        """Runs the policy on this thread, until the others are done."""
        policy, threads = self._job.policy, []
        next_telling, telling = time.monotonic() + _TELLING_SECONDS, None
        try:
            for _ in range(count):
                threads.append(in_background(work))
                threads[-1].add_done_callback(lambda _: policy.wake())
            while len(threads) > self._needless_threads():
                policy.serve()
                if bar:
                    bar.show()
                if time.monotonic() > next_telling and (telling is None or telling.done()):
                    next_telling, telling = time.monotonic() + _TELLING_SECONDS, in_background(self._tell_daemons)
                for done in [one for one in threads if one.done()]:
                    threads.remove(done)
                    with contextlib.suppress(Stopped):
                        done.result()
        except BaseException as error:
            policy.is_stopped = True
            if isinstance(error, Exception):  # The steps under way may be their episodes' last.
                wait(threads, _FINISHING_SECONDS)
            raise

    def _needless_threads(self) -> int:
        """Once no episode waits, the run ends without those whose instance is still starting."""
        with self._lock:
            return 0 if any(one.waiting for one in self._orders) else sum(one.is_starting for one in self._players)

    def _tell_daemons(self) -> None:
        """How far the run is, for their dashboards."""
        report = Report(self._job.results)
        progress = {"done": len(report.episodes), "planned": report.planned, "rate": report.overall.rate}
        tasks = {player.instance: printable(player.order.name)[:200] for player in list(self._players)}
        by_host: dict[str, tuple[Host, dict[str | None, Any]]] = {}
        for instance in self._job.pool.started():
            if host := instance.host:
                own = by_host.setdefault(str(host.address), (host, {}))[1]
                own[instance.env.instance_id] = {**progress, "task": tasks.get(instance)}
        for host, told in by_host.values():
            with contextlib.suppress(SimdError):
                host.request("PUT", "/v1/evaluations", told)

    def _play_tasks(self) -> None:
        while player := self._join_a_task():
            failure = None
            try:
                self._play_task(player, player.order)
            except SpawnFailed as error:
                failure = error
            except Stopped:
                if self._job.policy.is_stopped:
                    raise
            finally:
                self._leave(player, failure)
            if failure and player.order.waiting:  # Another thread is left to play them.
                return

    def _join_a_task(self) -> Player | None:
        """One that an idle instance can play, or else that with the most episodes waiting for each thread."""
        with self._lock:
            idle, needs = self._job.pool.idle(), {}
            for order in self._orders:
                players = [one for one in self._players if one.order is order]
                is_ready = any(map(order.has_work_for, idle))
                if is_ready or len(order.waiting) > sum(one.is_starting for one in players):
                    needs[order] = is_ready, len(order.waiting) / len(players) if players else math.inf
            if not needs:
                return None
            self._players.append(player := Player(self._job, max(needs, key=needs.__getitem__), is_starting=True))
            return player

    def _play_task(self, player: Player, order: Order) -> None:
        player.take_instance(order.has_work_for, lambda: bool(order.waiting))
        player.is_starting = False
        while player.instance:
            with self._lock:
                index = order.take(player.instance)
            if index is None:
                break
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
            evidence.seed_decides = replays.seed_decides(player)
        finally:
            evidence.is_being_tested = False

    def _leave(self, player: Player, failure: SpawnFailed | None = None) -> None:
        """The last to leave a task whose env does not start gives its episodes up."""
        order = player.order
        if player.instance:
            self._job.pool.release(player.instance)
        with self._lock:
            self._players.remove(player)
            if failure and order.waiting and not any(one.order is order for one in self._players):
                waiting, order.waiting = order.waiting, []
                self._start_errors.append(failure)
                cause = str(failure).partition("\n")[0]  # The table, which also tells, may be hours away.
                warnings.warn(f"the episodes of {order.name} are errors: {cause}", SimdWarning, stacklevel=1)
                for index in waiting:
                    self._job.results.add(order.name, index, {"error": failure})
