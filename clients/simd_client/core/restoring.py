"""Runs the journals in a new process, and holds the results against them.

After a replay that fails, the process is replaced, and the next route is tried, or the episode given up.
"""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Callable

from simd_client.core.call_log import Entry
from simd_client.core.calls import Call, Request, Worker, remote_error
from simd_client.core.env_state import Condition, Envs, EnvState
from simd_client.core.journal import Counter, Route
from simd_client.core.recovery import give_up_episode
from simd_client.errors import ReplayFailed
from simd_client.making.recipe import Recipe
from simd_client.wire import digests, ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Sequence, plan_for
from simd_client.wire.encoding import encode
from simd_client.wire.reasons import Reason

_MOST_BYTES = 4 * 10**6
_REQUEST_SECONDS, _QUIET_SECONDS = 0.5, 3.0
# Two replays of a coin's throw agree half the time. So one that differs only in infos is made again, while it is quick.
_MOST_TRIES, _TRIES_SECONDS = 5, 30.0
_HOOKS = "simd_get_state() and simd_set_state() can carry them"


class _Run:
    """One env's way along one route, in one process."""

    def __init__(self, env: EnvState, is_batched: bool) -> None:
        self._is_batched = is_batched
        self.env, self.plan = env, env.problem.plan if env.condition is Condition.REPLAYING else None
        self.route: Route = self.plan.routes[0] if self.plan else env.journal.without_the_episode()
        self.is_history = self.route is env.journal.history
        self.gaps = [] if self.is_history else self.route.gaps
        self.place, self.failure = Counter(), ""
        self.left_out: list[str] = []
        self.remarks: dict[str, None] = {}
        self.observed: Block | None = None
        self.infos: dict[str, int] = {}
        self.places: dict[str, str] = {}
        """For each key of an info that differed: a hash of what it held instead, and the first such place."""

    def calls(self) -> Iterator[tuple[int, Entry, _Run]]:
        for position, entry in self.env.journal.read(self.route):
            if not entry.gap_in:
                yield position, entry, self
            elif entry.gap_in in self.gaps and not self._is_batched:  # A vector env's get_attr() is a call too.
                yield position, Entry(ops.GET, *encode(entry.gap_in)), self

    def check(self, position: int, entry: Entry, result: Block) -> None:
        if entry.op == ops.GET:
            root, path = plan_for(result.layout).root, plan_for(entry.layout).root.read(entry.data)
            if (
                result.code == ops.VALUE
                and isinstance(root, Sequence)
                and root.items[0].read(result.data) != "callable"
            ):
                self.gaps = [method for method in self.gaps if method != path]
            return
        self.place.count(entry)
        if not entry.status:
            self._check_unrecorded(entry, result)
            return
        start = self.env.journal.episode_start
        is_recent = start is not None and position >= start
        for path, found in entry.differences_from(result).items():
            if entry.op == ops.CALL and result.code != ops.RAISED:  # Such as its pid. The steps show if that matters.
                self.remarks.update({f"{entry.path} gave another result in the replay": None} if is_recent else {})
            elif not digests.is_in_info(path):
                self.failure = self.failure or f"{self.place} differed in {path}"
            elif is_recent:
                self.infos[path] = hash((self.infos.get(path), position, found))
                self.places.setdefault(path, str(self.place))
        if entry.op in ops.OBSERVING and result.code != ops.RAISED:
            self.observed = result

    def _check_unrecorded(self, entry: Entry, result: Block) -> None:
        gaps = {}
        if result.code == ops.RAISED:
            what = f"{ops.op_name(entry.op)} {entry.path if entry.op in (ops.SET, ops.CALL) else ''}".strip()
            self.remarks[f"new process failed to {what}: {remote_error(result.values()[0], self.env)}"] = None
            gaps = {"missing": "its whole state"} if entry.op == ops.RESTORE else {}
        elif entry.op == ops.RESTORE:
            gaps = result.values()[0]
        if self.is_history:  # The lost process began no better.
            gaps = {"unlike": gaps.get("unlike", "")}
        self.left_out += filter(None, gaps.values())
        if self.plan and not self.plan.drops_leaks:
            lacking = gaps.get("missing") or (len(self.plan.routes) > 1 and gaps.get("unread"))
            self.failure = self.failure or (f"its state lacks {lacking}" if lacking else "")


class ReplayCall(Call):
    flags = ops.REPLAYING

    def __init__(self) -> None:
        super().__init__(ops.RESTORE)
        self.calls: list[tuple[int, Entry, _Run]] = []


class Restoration:
    """All that one process has to run, in requests that are small enough for a reply and quick enough to show."""

    def __init__(self, recipe: Recipe, envs: Envs, worker: Worker, hear: Callable[[str, Any], None]) -> None:
        self._recipe, self._envs, self._worker, self._hear = recipe, envs, worker, hear
        self._runs = [_Run(env, bool(recipe.batch)) for env in worker.envs]
        # In the order in which they were made, since envs in one process share their classes and modules.
        self._calls = heapq.merge(*(run.calls() for run in self._runs), key=itemgetter(0))
        self._next = next(self._calls, None)
        self._most_bytes, self._most_calls = min(_MOST_BYTES, worker.limit // 2), 64
        self._began = self._sent = math.inf
        """When the first reply came, since until then the process may be starting."""
        self._bar: Any = None

    def next_request(self) -> Request | None:
        """None if there is nothing to run."""
        if not self._next:
            self._finish()
            return None
        call, size = ReplayCall(), 0
        while self._next and len(call.calls) < self._most_calls:
            entry = self._next[1]
            # The size of a result that is not checked is not known, so such a call goes by itself.
            size += len(entry.layout) + len(entry.data) + 32 + (entry.result_size if entry.status else self._most_bytes)
            if call.calls and size > self._most_bytes:
                break
            call.calls.append(self._next)
            self._next = next(self._calls, None)
        self._sent = time.monotonic()
        return Request(call, [entry.as_block(run.env.index) for _, entry, run in call.calls])

    def check(self, call: ReplayCall, results: list[Block]) -> None:
        self._began = min(self._began, time.monotonic())
        for (position, entry, run), result in zip(call.calls, results):
            run.check(position, entry, result)
        if len(call.calls) == self._most_calls and time.monotonic() - self._sent < _REQUEST_SECONDS:
            self._most_calls *= 2
        self._show_progress()
        if not self._next or any(run.failure for run in self._runs):
            self._finish()

    def _show_progress(self) -> None:
        start, log = min(run.route.start for run in self._runs), self._runs[0].env.journal.log
        if log and self._next and self._next[0] >= 0 and time.monotonic() - self._began > _QUIET_SECONDS:
            from tqdm import tqdm

            if self._bar is None:
                form = {"desc": f"simd is replaying {self._recipe.env}", "bar_format": "{l_bar}{bar}| {remaining} left"}
                self._bar = tqdm(total=log.end - start, initial=self._next[0] - start, leave=False, **form)
            self._bar.update(self._next[0] - start - self._bar.n)

    def _finish(self) -> None:
        if self._bar is not None:
            self._bar.close()
        most_tries = 2 if time.monotonic() - self._began > _TRIES_SECONDS else _MOST_TRIES
        for run in self._runs:
            if not (self._next or run.failure) and self._needs_another_try(run, most_tries):
                self._worker.must_be_replaced = True
            if run.failure:
                self._worker.must_be_replaced = True
                self._fail(run)
        if not self._worker.must_be_replaced:
            self._succeed()
        self._worker.restoration = None

    def _needs_another_try(self, run: _Run, most_tries: int) -> bool:
        """A key of an info that also differs between two replays is noise, such as a clock."""
        plan, noise = run.plan, self._envs.noise
        if plan is None:
            return False
        if plan.tries:
            noise.update(path for path in {**plan.infos, **run.infos} if plan.infos.get(path) != run.infos.get(path))
        plan.infos, plan.tries = run.infos, plan.tries + 1
        path = next((path for path in run.infos if path not in noise), None)
        if path and plan.tries >= most_tries:
            run.failure = f"{run.places[path]} differed in {path}"
        return bool(path)

    def _fail(self, run: _Run) -> None:
        env, plan, loss = run.env, run.plan, run.env.problem.loss
        assert plan and loss
        where = run.failure + (f" (not carried: {', '.join(run.left_out)})" if run.left_out else "")
        plan.failures.append(run.failure if run.failure.startswith("its state") else where)
        plan.routes, plan.tries = plan.routes[1:], 0
        if plan.routes:
            return
        why = f"The env did not repeat its episode: {plan.failures[0]}."
        why += f" Run {'from its start' if run.is_history else 'from its state'}, {where}." * (len(plan.failures) > 1)
        why += f" Its history {env.journal.why_no_history}." if env.journal.why_no_history else ""
        if loss.reason != Reason.REFRESHED:
            self._hear("cannot_move", why if loss.reason == Reason.RECYCLED else "")
        give_up_episode(self._recipe, env, loss, why, difference=plan.failures[-1], route=run.route)

    def _succeed(self) -> None:
        runs, replayed = self._runs, [run for run in self._runs if run.plan]
        loss, names = replayed[0].env.problem.loss if replayed else None, [n for run in runs for n in run.left_out]
        for run in runs:
            self._resume(run)
        self._worker.is_new, self._worker.restoration = False, None
        for run in runs:
            for remark in run.remarks:
                self._hear("remark", f"env {run.env.index}'s {remark}")
        if loss and Reason(loss.reason) not in (Reason.RECYCLED, Reason.REFRESHED):
            rows = [run.env.index for run in replayed]
            noise = ", ".join(sorted({path for run in replayed for path in run.infos}))
            how = ", from its first call" if any(run.is_history and run.env.journal.states > 1 for run in runs) else ""
            exactly = f" exactly{how}{f', but for {noise}, which no run repeats' * bool(noise)}."
            verdict = f", with the same results so far. But {not_carried(names)}" if names else exactly
            envs = f"env {rows[0]}" if len(rows) == 1 else f"envs {rows}"
            self._hear("replayed", f"{loss.cause or loss.message} A new process has replayed {envs}{verdict}")
        elif names:
            self._hear("warning", f"{self._recipe.env} goes on in a new process, but {not_carried(names)}")

    def _resume(self, run: _Run) -> None:
        env, journal = run.env, run.env.journal
        if run.gaps:
            journal.close_gaps()
            env.untold = ReplayFailed(
                f"env {env.index} is in a new process, which has repeated only the latest calls of "
                f"{'(), '.join(run.gaps)}(): there were too many to keep. It lacks whatever the earlier ones changed. "
                "This call was not made; the next goes on with the env as it is. If a method only asks, or its effect "
                'ends with the episode, list it in the env\'s metadata["simd_episode_methods"].'
            )
        env.left_out = run.left_out
        if not run.is_history:
            journal.begin_history(run.route, has_episode=bool(run.plan) or journal.is_between_episodes)
        if run.plan:
            journal.needs_history |= run.is_history and bool(run.plan.failures)
            if not env.observed and run.observed:  # It was loaded.
                was_over, self._envs.latest[env.index] = env.over, run.observed
                if was_over:
                    env.end_episode()
            env.become(Condition.READY)


def not_carried(names: list[str]) -> str:
    listed = ", ".join(dict.fromkeys(", ".join(names).split(", ")))
    return f"these may have changed and could not be carried, so later results may differ: {listed}. {_HOOKS}."
