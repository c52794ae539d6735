"""The instances of one worker process, through all its generations. Its own task is the only writer of its state."""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from simd.errors import Conflict, SpawnFailed
from simd.host.gpu import Gpu
from simd.host.logs import Log, excerpt
from simd.host.sampler import Peak, Usage
from simd.supervision import policy
from simd.supervision.events import Evaluation
from simd.supervision.exits import Client, Exit, Losses, loss_event
from simd.supervision.launch import Launch, Services
from simd.supervision.policy import ENDED, SERVING, TRANSITIONS, State
from simd.supervision.spawn_request import InstanceSpec
from simd.worker.counters import Counts
from simd_client.wire.reasons import Reason, Restart

logger = logging.getLogger(__name__)

_PORT_TRIES = 5
_ENDED_LOG_BYTES = 32 * 1024
KEPT_EXITS = 10

_Admit = Callable[["WorkerGroup", Launch], Coroutine[Any, Any, None]]


class WorkerGroup:
    def __init__(self, spec: InstanceSpec, gpu: Gpu | None, services: Services, admit_first_reset: _Admit) -> None:
        self.spec, self.ids, self.gpu = spec, spec.ids, gpu
        self._services, self._admit_first_reset = services, admit_first_reset
        self.state = State.QUEUED
        self.created = time.time()
        self.generation = 0
        self.current: Launch | None = None
        self._exits: deque[Exit] = deque(maxlen=KEPT_EXITS)
        self.last_fault: Exit | None = None
        self.descriptions: list[str] = []
        """One for each instance, once a process has been ready."""
        self.client: Client | None = None
        self.evaluation: Evaluation | None = None
        """As its client last told it."""
        self.log, self.usage = Log(), Usage()
        self._losses = Losses(spec)
        self._earlier_steps = [0] * len(spec.ids)
        self._stop: Exit | None = None
        self._kills_all = False
        """It was stopped with all of its trainer's."""
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def __str__(self) -> str:
        return self.spec.subject()

    @property
    def counts(self) -> Counts:
        """Of the present process."""
        return self.current.channel.counts() if self.current else Counts()

    @property
    def last_exit(self) -> Exit | None:
        return self._exits[-1] if self._exits else None

    @property
    def exits(self) -> list[Exit]:
        """Newest first. The last fault is among them, however much has happened since."""
        fault = self.last_fault
        return [*reversed(self._exits), *([fault] if fault and fault not in self._exits else [])]

    @property
    def steps(self) -> int:
        return sum(self._earlier_steps) + self.counts.steps

    def steps_of(self, place: int) -> int:
        return self._earlier_steps[place] + (self.current.channel.counts(place).steps if self.current else 0)

    @property
    def is_leaving(self) -> bool:
        return self._stop is not None

    def stop(self, reason: Reason, summary: str, kills_all: bool = False) -> None:
        """Ends the instances for good. `task` finishes when nothing of them is left."""
        if self._stop is None:
            self._stop, self._kills_all = Exit(reason, summary), kills_all
            if self.current:
                self.current.end(reason, summary)
            self._notify()

    async def until_ready(self, after_generation: int = 0) -> None:
        await self._until(lambda: self.state in ENDED or (self.state in SERVING and self.generation > after_generation))
        ending = self.last_exit
        if self.state in ENDED and ending:
            tail = f"\nLast log lines:\n{ending.log_tail}" if ending.log_tail and not ending.exception else ""
            retries = 0 if self._stop or ending.reason.consequences.is_final else self.spec.env.max_restarts
            raise SpawnFailed(f"{self.spec.name} {ending.summary}{tail}", exception=ending.exception, retries=retries)

    async def restart(self) -> None:
        if self.state in ENDED or self._stop:
            raise Conflict(f"{self} has ended; spawn a new one")
        generation = self.generation
        if self.state in SERVING and self.current:
            self.current.end(Reason.RESTARTED, "was restarted by an operator")
        elif self.state == State.STARTING:
            generation -= 1
        await self.until_ready(generation)

    def is_taken_for(self, client: Client) -> bool:
        holder = self.client if self.state not in ENDED else None
        claim = self.spec.request.owner or (holder.owner if holder else None)
        return claim is not None and not (claim and secrets.compare_digest(claim.encode(), client.owner.encode()))

    def attach(self, client: Client, generation: int) -> None:
        """`generation` is the one that the client knows, or 0. The same owner may come again, and takes over."""
        if self.state not in ENDED:
            if self.client:
                message = f"{self} was taken over by a newer connection of the same client."
                self.client.send(loss_event(self.ids[0], Reason.BUSY, message))
            self.client = client
            self._notify()
        self._losses.tell(client, since=generation)

    def detach(self, client: Client) -> None:
        if self.client is client:
            self.client = None
            self._notify()

    def _on_replay(self) -> None:
        """A client has brought a new process to where the last one was."""
        self._services.replays[self.spec.name] += 1
        self._record("replayed", "was brought back to where its last process was")

    def _record(self, kind: str, summary: str, place: int = 0, **details: Any) -> None:
        """An event of the instance at `place`, in the host's history."""
        name, ids = self.spec.name_of(place), sorted(self.ids, key=lambda id_: id_ != self.ids[place])
        details.update(instances=ids, generation=self.generation, trainer=self.spec.trainer)
        self._services.history.record(kind=kind, env=name, message=f"{name} {summary}", **details)

    def _record_exit(self, ending: Exit, peak: Peak) -> None:
        self._exits.append(ending)
        if ending.fault:
            self.last_fault = ending
        self._record(
            ending.reason.value,
            ending.summary,
            ending.running or 0,
            fault=ending.fault,
            failed_spawn=ending.fault and not self.descriptions,
            signal=ending.signal,
            code=ending.code,
            peak_ram_bytes=peak.including(ending.ram_bytes, None).ram,
            peak_vram_bytes=peak.vram,
            log_tail=ending.log_tail if ending.fault else "",
        )

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        logger.debug("%s: %s -> %s", self, self.state.value, state.value)
        self.state = state
        self._notify()

    async def _unless_stopped(self, work: Any, timeout: float | None = None) -> bool:
        """Waits for `work`, and says whether it finished."""
        task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self._until(lambda: self._stop))
        await asyncio.wait([task, stopped], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
        return not task.cancelled()

    async def _run(self) -> None:
        try:
            await self._run_generations()
        except Exception as error:
            logger.exception("%s is ended by a fault in the daemon", self)
            await self._abandon(f"was ended by a fault in the daemon ({type(error).__name__}); its log says more")

    async def _abandon(self, summary: str) -> None:
        """After a bug, in any state. Each step is taken even if one before it fails."""
        ending = Exit(Reason.FAILED, summary)
        async with contextlib.AsyncExitStack() as last_to_first:
            last_to_first.callback(self._notify)
            last_to_first.callback(setattr, self, "state", State.FAILED)
            last_to_first.callback(self.spec.forget_arguments)
            last_to_first.callback(self.usage.clear)
            last_to_first.callback(setattr, self, "current", None)
            last_to_first.callback(self._record_exit, ending, self.usage.process_peak)
            if self.current:
                last_to_first.push_async_callback(self.current.clean_up)
                last_to_first.callback(self.current.end, ending.reason, summary)
            self._losses.add_final(ending, Reason.FAILED, self._kills_all)
            if self.client:
                self._losses.tell(self.client, since=self.generation)

    async def _run_generations(self) -> None:
        streak = 0
        while True:
            launch, served_seconds = await self._run_generation()
            self._enter(State.STOPPING)
            ending = await launch.stop() if launch else self._stop
            assert ending
            consequences, counts = ending.reason.consequences, self.counts
            if launch and not consequences.orderly:
                progressed = counts.episodes > 0 or (launch.has_replayed and counts.steps > 0)
                streak = policy.failure_streak(streak, served_seconds or 0, progressed)
            final = self._conclude(ending, streak, was_serving=served_seconds is not None)
            if launch:
                if self.descriptions:
                    past, name = self._services.past_counts, self.spec.name
                    past[name] = past[name].plus(counts)
                self._earlier_steps, self.current = list(map(self.steps_of, range(len(self.ids)))), None
                await launch.clean_up()
            self.usage.clear()
            if final:
                self.log.shrink(_ENDED_LOG_BYTES)
                self.spec.forget_arguments()
                self._enter(final)
                return
            self._services.restarts[self.spec.name, ending.reason.value] += 1
            self._enter(State.BACKOFF)
            if consequences.restart is not Restart.AT_ONCE:
                await self._unless_stopped(asyncio.sleep(policy.backoff_seconds(streak)))
            if consequences.restart is Restart.ONCE_THERE_IS_ROOM:
                await self._unless_stopped(self._services.host_has_room.wait(), self.spec.env.start_timeout)
            self._enter(State.QUEUED)

    async def _run_generation(self) -> tuple[Launch | None, float | None]:
        """Runs one process up to its verdict. Returns it, and how long it served if it ever did."""
        if not await self._unless_stopped(self._services.start_slots.acquire()):
            return None, None
        try:
            if self._stop:
                return None, None
            self.generation += 1
            self._enter(State.STARTING)
            launch = await self._start()
            if launch.verdict.done():
                return launch, None
        finally:
            self._services.start_slots.release()
        self.descriptions, ready_at = launch.descriptions, time.monotonic()
        self._enter(State.READY)
        logger.info("%s is ready, with pid %s", self, launch.pid)
        self._record("started", f"is ready, with pid {launch.pid}")
        await self._serve(launch)
        return launch, time.monotonic() - ready_at

    async def _start(self, tries: int = _PORT_TRIES) -> Launch:
        admit = functools.partial(self._admit_first_reset, self)
        launch = self.current = Launch(self.spec, self.gpu, self.log, self._services, self._on_replay, admit)
        if self._stop:  # It came while the last try was being cleaned up.
            launch.end(self._stop.reason, self._stop.summary)
        if await launch.start() or tries == 1 or not (lost := launch.lost_port()):
            return launch
        await launch.stop()
        await launch.clean_up()
        self.log.note(f"starting again with other ports, since {lost}")
        return await self._start(tries - 1)

    async def _serve(self, launch: Launch) -> None:
        launch.verdict.add_done_callback(lambda _: self._notify())
        while True:
            await self._until(lambda: launch.verdict.done() or self.client)
            client = self.client
            if launch.verdict.done() or client is None or not self._link(launch, client):
                return
            self._enter(State.ATTACHED)
            await self._until(lambda: launch.verdict.done() or self.client is not client)  # noqa: B023
            await self._unlink(launch, client)
            if launch.verdict.done():
                return
            self._enter(State.READY)

    def _link(self, launch: Launch, client: Client) -> bool:
        try:
            fds = launch.channel.link(client.rows[self.ids[0]])
        except OSError as error:
            launch.end(Reason.CRASHED, f"could not be linked to its client: {error}")
            return False
        client.send({"event": "attached", "instance": self.ids[0], "generation": self.generation}, fds)
        return True

    async def _unlink(self, launch: Launch, client: Client) -> None:
        answer = None if launch.verdict.done() else await launch.channel.unlink()
        returning = self.client and client.owner and self.client.owner == client.owner
        if answer and answer["altered"] and not self.spec.request.lease and not returning:
            launch.end(Reason.REFRESHED, "was replaced, so that its next client gets none of the last one's changes")

    def _conclude(self, ending: Exit, streak: int, was_serving: bool) -> State | None:
        """Records an ending and tells the client. Returns the final state, if no new process is to come."""
        final, budget, consequences = None, self.spec.env.max_restarts, ending.reason.consequences
        ending = replace(ending, summary=excerpt(ending.summary))  # It may quote the env.
        if self._stop:
            final = State.STOPPED
        elif not self.descriptions or consequences.restart is Restart.NEVER:
            final = State.FAILED
        elif streak > budget and consequences.restart is not Restart.AT_ONCE:
            final = State.FAILED
            spent = f"{ending.summary}. It has spent its {budget} restarts (max_restarts) without finishing an episode"
            ending = replace(ending, summary=spent)
        if ending.reason in (Reason.CRASHED, Reason.TIMEOUT) and self.current and self.current.context.worker:
            self.usage.note_peak(self.current.context.worker.peak_rss or None)  # It covers the time between samples.
        self._record_exit(ending, self.usage.process_peak)
        self.log.note(f"generation {self.generation} {ending.summary.splitlines()[0]}")
        level = logging.INFO if consequences.orderly and not ending.close_fault else logging.WARNING
        logger.log(level, "%s %s", self.spec.subject(ending.running or 0), ending.summary.splitlines()[0])
        if was_serving and self.current and not (self._stop or consequences.is_final):
            partial_reply = self.current.channel.partial_reply(ending.request)
            peak = self.usage.process_peak.ram or 0
            self._losses.add_process(ending, peak, self.generation, partial_reply, is_last=bool(final))
        if final:
            reason = self._stop.reason if self._stop else ending.reason if consequences.is_final else Reason.FAILED
            self._losses.add_final(ending, reason, self._kills_all)
        if self.client:
            self._losses.tell(self.client, since=self.generation)
        return final
