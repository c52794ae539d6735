"""One instance through all its processes. Its own task is the only writer of its state."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from simd.errors import Conflict, SpawnFailed
from simd.host.gpu import Gpu
from simd.host.logs import Log
from simd.supervision.launch import Exit, Generation
from simd.supervision.policy import bounds, restarts
from simd.supervision.policy.states import ENDED, SERVING, TRANSITIONS, State
from simd.supervision.services import Services
from simd.supervision.spawn_request import Blueprint
from simd.supervision.usage import Usage
from simd_client.units import format_size
from simd_client.wire.control import Message
from simd_client.wire.ops import STEPPING

logger = logging.getLogger(__name__)

_ENDED_LOG_BYTES = 32 * 1024
_FRAME_SECONDS = 30.0


class Client(Protocol):
    owner: str

    def send(self, message: Message, fds: Sequence[int] = ()) -> None: ...


class Instance:
    def __init__(self, blueprint: Blueprint, gpu: Gpu | None, services: Services) -> None:
        self.id = secrets.token_hex(4)
        self.blueprint, self.gpu, self._services = blueprint, gpu, services
        self.kind = blueprint.kind
        self.state = State.QUEUED
        self.created = time.time()
        self.generation = 0
        self.current: Generation | None = None
        self.last_exit: Exit | None = None
        self.description = ""
        self.client: Client | None = None
        self.log, self.usage = Log(), Usage()
        self._earlier_steps = 0
        self._stop: Exit | None = None
        self._changed = asyncio.Event()
        self._last_owner = blueprint.request.owner
        self.task = asyncio.create_task(self._run())

    def __str__(self) -> str:
        return f"{self.blueprint.name} (instance {self.id})"

    @property
    def steps(self) -> int:
        return self._earlier_steps + (self.current.counts.steps if self.current else 0)

    @property
    def is_leaving(self) -> bool:
        return self._stop is not None

    def stop(self, reason: str, summary: str) -> None:
        """Ends the instance for good. `task` finishes when nothing of it is left."""
        if self._stop is None:
            self._stop = Exit(reason, summary, time=time.time())
            if self.current:
                self.current.condemn(reason, summary)
            self._notify()

    async def until_ready(self, after_generation: int = 0) -> None:
        await self._until(lambda: self.state in ENDED or (self.state in SERVING and self.generation > after_generation))
        ending = self.last_exit
        if self.state in ENDED and ending:
            tail = f"\nLast log lines:\n{ending.log_tail}" if ending.log_tail and not ending.exception else ""
            raise SpawnFailed(f"{self.blueprint.name} {ending.summary}{tail}", ending.exception)

    async def restart(self) -> None:
        if self.state in ENDED or self._stop:
            raise Conflict(f"{self} has ended; spawn a new one")
        generation = self.generation
        if self.state in SERVING and self.current:
            self.current.condemn("restarted", "was restarted by an operator")
        elif self.state == State.STARTING:
            generation -= 1
        await self.until_ready(generation)

    async def frame(self) -> str:
        """A packed array."""
        if self.state not in SERVING or not self.current:
            raise Conflict(f"{self} is {self.state.value}, and has no picture")
        in_use = self.client is not None or self.blueprint.request.lease
        leeway = bounds.preview_leeway(self.blueprint.env, self.usage.ram, self.usage.vram.bytes)
        answer = await self.current.ask({"op": "frame", "in_use": in_use, **leeway}, _FRAME_SECONDS)
        if answer is None or "problem" in answer:
            raise Conflict(f"no frame from {self}: {answer['problem'] if answer else 'it is busy, or has ended'}")
        return str(answer["frame"])

    def is_taken_for(self, client: Client) -> bool:
        claim = self.blueprint.request.owner or (self.client.owner if self.client else None)
        return claim is not None and not (claim and secrets.compare_digest(claim.encode(), client.owner.encode()))

    def attach(self, client: Client) -> None:
        """The same owner may come again on a new connection, which takes over."""
        ending = self.last_exit
        if self.state in ENDED:
            self._tell_loss(client)
            return
        if self.client:
            lost = {
                "reason": "busy",
                "message": f"{self} was taken over by a newer connection of the same client.",
            }
            self.client.send({"event": "lost", "instance": self.id, "loss": lost})
        returning = bool(client.owner) and client.owner == self._last_owner
        unreset = self.current is None or (self.current.counts.resets == 0 and not self.current.verdict.done())
        if returning and unreset and ending and ending.reason not in restarts.SEAMLESS:
            self._tell_loss(client, missed=True)
        self.client, self._last_owner = client, client.owner
        self._notify()

    def detach(self, client: Client) -> None:
        if self.client is client:
            self.client = None
            self._notify()

    def missed_deadline(self, generation: int, call: str, seconds: float) -> None:
        if self.current and generation == self.generation:
            setting = "step_timeout" if call == "step" else "reset_timeout"
            what = f"step {self.current.counts.steps + 1}" if call == "step" else call
            summary = f"did not finish {what} within its {setting} of {seconds:g} s, and was killed"
            self.current.condemn("timeout", summary, in_call=True)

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

    async def _unless_stopped(self, work: Any) -> bool:
        """Waits for `work`, and says whether it finished."""
        task, stopped = asyncio.ensure_future(work), asyncio.ensure_future(self._until(lambda: self._stop))
        await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
        return not task.cancelled()

    async def _run(self) -> None:
        streak, carry = 0, None
        while True:
            generation, served_seconds = await self._live(carry)
            self._enter(State.STOPPING)
            ending = await generation.stop() if generation else self._stop
            assert ending
            if generation and ending.reason not in restarts.ORDERLY:
                streak = restarts.failure_streak(streak, served_seconds or 0, generation.counts.episodes)
            final = self._conclude(ending, streak, was_serving=served_seconds is not None)
            if generation:
                await generation.clean_up()
                if self.description:
                    past, name = self._services.past_counts, self.blueprint.name
                    past[name] = past[name].plus(generation.counts)
                self._earlier_steps, self.current, carry = self.steps, None, generation.carry
            self.usage.clear()
            if final:
                self.client = None
                self.log.shrink(_ENDED_LOG_BYTES)
                self._enter(final)
                return
            self._services.restarts[self.blueprint.name, ending.reason] += 1
            self._enter(State.BACKOFF)
            if ending.reason not in restarts.PLANNED:
                await self._unless_stopped(asyncio.sleep(restarts.backoff_seconds(streak)))
            if ending.reason == "host_memory":
                patience = asyncio.wait_for(self._services.host_has_room.wait(), self.blueprint.env.start_timeout)
                await self._unless_stopped(_quietly(patience))
            self._enter(State.QUEUED)

    async def _live(self, carry: str | None) -> tuple[Generation | None, float | None]:
        """Runs one generation up to its verdict. Returns it, and how long it served if it ever did."""
        if not await self._unless_stopped(self._services.start_slots.acquire()):
            return None, None
        try:
            if self._stop:
                return None, None
            self.generation += 1
            self._enter(State.STARTING)
            generation = self.current = Generation(self.id, self.blueprint, self.gpu, self.log, self._services, carry)
            if not await generation.start():
                return generation, None
        finally:
            self._services.start_slots.release()
        self.description, ready_at = generation.description, time.monotonic()
        self._enter(State.READY)
        logger.info("%s is ready, with pid %s", self, generation.worker and generation.worker.pid)
        await self._serve(generation)
        return generation, time.monotonic() - ready_at

    async def _serve(self, generation: Generation) -> None:
        generation.verdict.add_done_callback(lambda _: self._notify())
        while True:
            await self._until(lambda: generation.verdict.done() or self.client)
            client = self.client
            if generation.verdict.done() or client is None or not self._link(generation, client):
                return
            self._enter(State.ATTACHED)
            await self._until(lambda: generation.verdict.done() or self.client is not client)  # noqa: B023
            if not generation.verdict.done():
                await self._unlink(generation, client)
            if generation.verdict.done():
                return
            self._enter(State.READY)

    def _link(self, generation: Generation, client: Client) -> bool:
        env = self.blueprint.env
        try:
            fds = generation.link()
        except OSError as error:
            generation.condemn("crashed", f"could not be linked to its client: {error}")
            return False
        timeouts = {"step_timeout": env.step_timeout, "reset_timeout": env.reset_timeout}
        event = {"event": "attached", "instance": self.id, "generation": self.generation, **timeouts}
        client.send(event, fds)
        return True

    async def _unlink(self, generation: Generation, client: Client) -> None:
        """The client has left, perhaps in the middle of a call, whose deadline is now the daemon's to keep."""
        env, stepping = self.blueprint.env, generation.counts.op in STEPPING
        seconds = env.step_timeout if stepping else env.reset_timeout
        answer = await generation.ask({"op": "unlink"}, seconds)
        returning = self.client and client.owner and self.client.owner == client.owner
        if answer is None:
            summary = f"hung for {seconds:g} s {generation.activity()}, and was killed"
            generation.condemn("timeout", summary, in_call=False)
        elif answer["altered"] and not self.blueprint.request.lease and not returning:
            generation.condemn("refreshed", "was replaced, so that its next client gets none of the last one's changes")

    def _conclude(self, ending: Exit, streak: int, was_serving: bool) -> State | None:
        """Records the ending and tells the client. Returns the final state, if no new process is to come."""
        final, budget = None, self.blueprint.env.max_restarts
        if self._stop:
            final = State.STOPPED
        elif not self.description or ending.reason in restarts.HOPELESS:
            final = State.FAILED
        elif streak > budget and ending.reason not in restarts.PLANNED:
            final = State.FAILED
            spent = f"{ending.summary}. It has spent its {budget} restarts (max_restarts) without finishing an episode"
            ending = replace(ending, summary=spent)
        self.last_exit = ending
        self.log.note(f"generation {self.generation} {ending.summary.splitlines()[0]}")
        level = logging.INFO if ending.reason in restarts.ORDERLY else logging.WARNING
        logger.log(level, "%s %s", self, ending.summary.splitlines()[0])
        if self.client:
            if ending.reason in restarts.SEAMLESS and not final:
                self.client.send({"event": "recycling", "instance": self.id})
            elif was_serving and not self._stop and ending.reason not in restarts.HOPELESS:
                self._tell_loss(self.client, last=bool(final))
            if final:
                self._tell_loss(self.client, final)
        return final

    def _tell_loss(self, client: Client, state: State | None = None, missed: bool = False, last: bool = False) -> None:
        ending, state = self.last_exit, state or self.state
        assert ending
        limit = self.blueprint.env.memory_limit
        message, reason = f"{self} {ending.summary}", ending.reason
        if ending.reason in ("crashed", "timeout") and ending.ram_bytes and not last and state not in ENDED:
            message += f" (RAM {format_size(ending.ram_bytes)}{f' of {format_size(limit)}' if limit else ''})"
        if state == State.FAILED:
            reason = "failed"
        elif state == State.STOPPED:
            reason = "daemon_lost" if self._stop and self._stop.reason == "shutdown" else "killed"
        loss = {
            "reason": reason,
            "message": message + ("." if last or state in ENDED else ". reset() starts a new one."),
            "signal": ending.signal,
            "code": ending.code,
            "ram_bytes": ending.ram_bytes,
            "log_tail": ending.log_tail,
            "in_call": ending.in_call and not missed,
        }
        client.send({"event": "lost", "instance": self.id, "loss": loss})


async def _quietly(work: Any) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await work
