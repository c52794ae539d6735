"""One life of a worker group: its worker and helpers, from the first start to the last cleanup."""

import asyncio
import contextlib
import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any

from simd.errors import SpawnFailed
from simd.host import network
from simd.host.cgroups import Cgroup
from simd.host.clock import clock
from simd.host.gpu import Gpu, Vram
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.sampler import Sample
from simd.launchers import gl
from simd.launchers.base import WorkerPlan
from simd.launchers.context import LaunchContext, own_environ, shared_environ, split_variables
from simd.launchers.programs.starting import Programs
from simd.supervision.helpers import Helpers
from simd.supervision.policy import bounds
from simd.supervision.services import Services
from simd.supervision.spawn_request import InstanceSpec
from simd.supervision.worker_channel import WorkerChannel
from simd.worker.spec import ProcessSpec
from simd_client.text import printable
from simd_client.text.units import format_size
from simd_client.wire import job_signals
from simd_client.wire.control import Message
from simd_client.wire.ops import CLOSE, STEPPING, op_name
from simd_client.wire.reasons import Reason

logger = logging.getLogger(__name__)

_FORK_SECONDS = 10.0
_TERM_SECONDS = 0.5
_EXIT_SECONDS = 2.5
"""For a worker to exit once its sockets have closed, and to leave a call when an operator ends it."""
# How long to look for a better explanation: a helper that died first, or a hung worker's stack.
_EXIT_CAUSE_SECONDS = 0.1


@dataclass(frozen=True)
class CloseFault:
    summary: str
    detail: str
    """Only the lease's holder is told this."""
    types: tuple[str, ...] = ()
    """Of the exception, if close() raised one."""


@dataclass(frozen=True)
class Exit:
    reason: Reason
    summary: str
    """Completes a sentence whose subject is the instance."""
    signal: str | None = None
    code: int | None = None
    running: str | None = None
    """The instance whose call the process was in."""
    request: int = 0
    """The number of the last request that counts as begun."""
    ram_bytes: int | None = None
    log_tail: str = ""
    exception: dict[str, Any] | None = None
    close_fault: CloseFault | None = None
    kept_files: Sequence[str] = ()
    """A warning for each earlier file that close() overwrote."""
    time: float = 0.0


class Launch:
    def __init__(
        self,
        ids: Sequence[str],
        spec: InstanceSpec,
        gpu: Gpu | None,
        log: Log,
        services: Services,
        on_replay: Callable[[], None],
        admit_first_reset: Callable[["Launch"], Coroutine[Any, Any, None]],
    ) -> None:
        self._ids, self._spec, self._gpu, self._log, self._services = ids, spec, gpu, log, services
        self._on_replay, self._admit_first_reset = on_replay, admit_first_reset
        self._loop = asyncio.get_running_loop()
        self.verdict: asyncio.Future[Exit] = self._loop.create_future()
        """Why this life is over. The first cause stands."""
        self.channel = WorkerChannel(len(ids), self._hear_worker, lambda: self._spawn(self._miss_worker()))
        self.worker: Process | None = None
        self.descriptions: list[str] = []
        self.renderer: str | None = None
        self.expected_growth = 0
        self.first_frame_resets: int | None = None
        """How many resets there had been when the worker first drew."""
        self.sample: Sample | None = None
        self.has_replayed = False
        self.code: dict[str, Any] | None = None
        """The versions and files that the worker runs."""
        self._debugged_until = 0.0
        """By the loop's clock. Deadlines wait while a person is at the debugger's prompt, and then begin anew."""
        self._waits_for_room = self._has_closed = False
        self._close_fault: CloseFault | None = None
        self._kept_files: list[str] = []
        self._cgroup: Cgroup | None = None
        self._helpers = Helpers()
        self._context: LaunchContext | None = None
        self._programs: Programs | None = None
        self._namespaces: list[str] = []
        self._scratch = services.folders.new_scratch()
        self._cleanup = contextlib.ExitStack()
        self._log_start = log.end
        self._built: asyncio.Future[Message] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def keepers(self) -> list[int]:
        return [process.keeper_pid for process in (self.worker, *self._helpers) if process and process.keeper_pid]

    def end(self, reason: Reason, summary: str, **details: Any) -> None:
        if self.verdict.done():
            return
        board, ram = self.channel.board, self.sample.ram if self.sample else None
        running = self._ids[board.place % len(self._ids)] if board.op else None
        self.verdict.set_result(Exit(reason, summary, running=running, ram_bytes=ram, time=time.time(), **details))
        self.channel.sever()

    def activity(self) -> str:
        """Such as "in step 412"."""
        if not self._built.done():
            return "while starting"
        op = self.channel.board.op
        return f"in {self._call_name(op)}" if op else "between calls"

    def _call_name(self, op: int) -> str:
        place = self.channel.board.place % len(self._ids)
        return f"step {self.channel.counts(range(place, place + 1)).steps + 1}" if op in STEPPING else op_name(op)

    def keep_deadline(self, now: int) -> None:
        env = self._spec.env
        is_paused = self._debugged_until == math.inf or self._waits_for_room
        if not is_paused and (late := self.channel.overdue(now, env.step_timeout, env.reset_timeout)):
            if env.batched and late.seconds < env.start_timeout and not self.channel.counts(range(1)).steps:
                if not self.channel.overdue(now, env.start_timeout, env.start_timeout):
                    return  # It may compile in its first reset and its first step.
                late = late._replace(setting="start_timeout", seconds=env.start_timeout)
            call = self._call_name(late.op)
            summary = f"did not finish {call} within its {late.setting} of {late.seconds:g} s, and was killed"
            self.end(Reason.TIMEOUT, summary, request=self.channel.board.asked)

    async def start(self) -> bool:
        """Says whether the worker has built its env. If not, there is a verdict."""
        timeout = self._spec.env.start_timeout
        launch: asyncio.Future[Any] = asyncio.create_task(self._launch())
        left = timeout
        while left > 0 and not (launch.done() or self.verdict.done()):
            await asyncio.wait([launch, self.verdict], timeout=min(left, timeout), return_when=asyncio.FIRST_COMPLETED)
            left = self._debugged_until and self._debugged_until + timeout - self._loop.time()
        if not launch.done():
            awaited = self._context and self._context.awaited
            if awaited and not self.verdict.done():
                self._helpers.blame_the_last()
            cause = f", waiting for {awaited}{self._port_advice()}" if awaited else ""
            self.end(Reason.TIMEOUT, f"was not ready within its start_timeout of {timeout:g} s{cause}")
            launch.cancel()
            await asyncio.wait([launch])
        elif error := launch.exception():
            if not isinstance(error, SpawnFailed | OSError):
                logger.error("the launcher failed", exc_info=error)
            self.end(Reason.START_FAILED, f"could not start: {error}")
        return not self.verdict.done()

    def lost_port(self) -> str | None:
        """After a start that failed: what shows that another, with other ports, may work."""
        has_failed = self.verdict.result().reason in (Reason.START_FAILED, Reason.CRASHED)
        return self._programs.lost_port(self._log.text(self._log_start)) if self._programs and has_failed else None

    def _port_advice(self) -> str:
        return self._programs.advice() if self._programs and not self._built.done() else ""

    async def _launch(self) -> None:
        spec, env = self._spec, self._spec.env
        self._scratch.create(env.private_home)
        self._cgroup = self._services.cgroups.create(f"{self._ids[0]}-{self._scratch.path.name}", env.memory_limit)
        program = spec.request.program
        at_start, later = split_variables(env, program.variables)
        if env.private_network:
            self._namespaces = await network.create(self._defer)
        context = self._context = LaunchContext(
            python=spec.python,
            code_folder=self._services.folders.code_folder,
            environ={
                **shared_environ(env, spec.python, self._gpu, program.variables, program.is_owner),
                **at_start,
            },
            own_environ={**later, **own_environ(env, self._ids[0], self._scratch)},
            cwd=spec.cwd,
            scratch=self._scratch,
            gpu=self._gpu,
            gpu_count=self._services.sampler.gpus.installed,
            known_names=spec.known_names,
            start=lambda command: self._start_helper(command, context),
            defer=self._defer,
            templates=self._services.templates,
            warn=self.channel.warn_trainer,
            keepers=lambda: self.keepers,
        )
        programs = self._programs = Programs(env, context, self._ids[0])
        await programs.start()
        plan = await spec.launcher.prepare(env, context)
        await self._start_worker(plan, context)
        launch: ProcessSpec = {
            "options": plan.options,
            "gl_problem": plan.gl_problem,
            "envs": len(self._ids),
            "programs": programs.pids,
            "held_natively": spec.held_natively or self._services.held_natively.get(spec.kind, []),
            "message_limit": self._services.message_limit,
            "seal_key": self._services.folders.seal_key if spec.restricted else None,
        }
        self.channel.send_spec(dict(spec.worker_spec(launch, programs.fill)))
        if env.private_network:
            self.channel.send_debugger_socket()
        built = await asyncio.shield(self._built)
        spec.note_built(built["names"])
        self.descriptions = [sys.intern(description) for description in built.pop("descriptions")]
        if self.renderer is None and (built["draws"] or not plan.forkable):
            self.renderer, self.expected_growth = plan.renderer, plan.context_bytes

    def _defer(self, cleanup: Callable[[], object]) -> None:
        self._cleanup.callback(cleanup)

    def _process(self, command: Command) -> Process:
        return Process(command, self._log, self._cgroup.path if self._cgroup else None, self._namespaces)

    def _start_helper(self, command: Command, context: LaunchContext) -> Process:
        helper = self._process(
            replace(command, environ={**command.environ, **context.own_environ, **command.own_environ})
        )
        self._helpers.add(helper)
        helper.execute()
        self._watch(helper)
        return helper

    async def _start_worker(self, plan: WorkerPlan, context: LaunchContext) -> None:
        template = None
        if plan.forkable and self._spec.env.template:
            template = await self._services.templates.get(context.boot("simd.worker.bootstrap.template"), plan.environ)
        with self.channel.open(self._services.message_limit) as theirs:
            argv = [*plan.prefix, *context.boot("simd.worker.loop"), str(theirs.fileno())]
            command = Command("", argv, {**plan.environ, **context.own_environ}, context.cwd, plan.read_signal)
            self.worker = self._process(command)
            if template:
                self.worker.fork_from(template.control_socket.send, theirs.fileno())
                await asyncio.wait([self.worker.started], timeout=_FORK_SECONDS)
                if not (self.worker.started.done() and self.worker.started.result()):
                    template.control_socket.close()
                    await self.worker.stop()
                    self.worker, template = self._process(command), None
            if not template:
                self.worker.execute([theirs.fileno()])
        self._watch(self.worker)

    def _watch(self, process: Process) -> None:
        process.exited.add_done_callback(lambda _: self._spawn(self._explain_exit(process)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _explain_exit(self, process: Process) -> None:
        self.channel.read()  # The worker may have said why.
        if self.verdict.done():
            return
        process = await self._helpers.cause_of_exit(process, _EXIT_CAUSE_SECONDS)
        status, name = process.exited.result(), process.command.name
        what = f"lost {name}, which {status}" if name else str(status)
        reason = self._cgroup.oom_reason() if self._cgroup else None
        if reason:
            limit = f"its memory_limit of {format_size(self._spec.env.memory_limit)}"
            what = f"was killed by the kernel for passing {limit if reason == 'memory_limit' else 'what the host has'}"
        summary = f"{what} {self.activity()}{self._port_advice()}"
        self.end(Reason(reason or Reason.CRASHED), summary, signal=status.signal, code=status.code)

    async def _miss_worker(self) -> None:
        """Its control socket has closed. Usually its exit follows at once, and says more."""
        await asyncio.wait([self.verdict], timeout=_EXIT_SECONDS)
        self.end(Reason.CRASHED, f"replaced its own process, or closed simd's descriptors, {self.activity()}")

    def _hear_worker(self, message: Message) -> None:
        op = message["op"]
        if op == "ready":
            self.code = message["code"]
            self._built.set_result(message)
        elif op == "code":
            self.code = message["code"]
        elif op == "closed":
            self._has_closed, self._kept_files = True, message["kept"]
        elif op == "close_raised":
            texts = (f"its close() raised {printable(message[name])}" for name in ("summary", "detail"))
            self._close_fault = CloseFault(next(texts), next(texts), tuple(message["types"]))
        elif op == "failed":
            details = f"\n\nIn the worker:\n{message['traceback']}" if message["traceback"] else ""
            self.end(Reason.START_FAILED, f"could not start: {message['message']}{details}", exception=message, code=1)
        elif op == "renderer":
            self._check_renderer(message)
        elif op == "resetting":
            self._spawn(self._consider_recycling(message["resets"]))
        elif op == "first_reset":
            self._waits_for_room = True
            self._spawn(self._admit_first_reset(self))
        elif op == "ending":
            reason = Reason(message["reason"])
            self.end(reason, printable(message["summary"]) + f" {self.activity()}" * (reason is Reason.CRASHED))
        elif op == "files":
            self._spec.held_natively = self._services.held_natively[self._spec.kind] = message["paths"]
        elif op == "debugging":
            self._debugged_until = math.inf if message["paused"] else self._loop.time()
            if self._namespaces and not message["paused"]:
                self.channel.send_debugger_socket()
        elif op == "replayed":
            self.has_replayed = True
            self._on_replay()

    def allow_first_reset(self) -> asyncio.Task[None]:
        """The task ends once that reset has."""

        async def allow() -> None:
            self.channel.restart_deadline()
            self._waits_for_room = False
            await self.channel.ask({"op": "verdict"})

        return self._spawn(allow())

    def _check_renderer(self, found: Message) -> None:
        self.renderer, self.expected_growth = found["renderer"], 0
        self.first_frame_resets = self.channel.counts(range(len(self._ids))).resets
        elsewhere = self._gpu and (found["uuid"] or found["pci"]) and not self._gpu.is_card(found["uuid"], found["pci"])
        env, in_software = self._spec.env, gl.is_software(found["renderer"])
        if (gl.requires_gpu(env) and (elsewhere or in_software)) or (env.gpu == "none" and not in_software):
            self.end(Reason.WRONG_GPU, f"asked for gpu = {env.gpu!r}, but renders on {self.renderer}")

    async def _consider_recycling(self, resets: int) -> None:
        env, cause = self._spec.env, None
        try:
            # Measured now, because a fast env can leak a great deal between two of the monitor's rounds.
            sample = await self._measure() if env.recycle_above else None
            ram, vram = (sample.ram, sample.vram.bytes) if sample else (None, None)
            cause = bounds.recycle_cause(env, ram, vram, resets)
        finally:
            self.channel.tell({"op": "verdict", "cause": cause and f"was replaced {cause}"})

    async def _measure(self) -> Sample:
        return self.take((await asyncio.to_thread(self._services.sampler.sample, {0: self.keepers}))[0])

    def take(self, sample: Sample) -> Sample:
        """Records the sampler's figures, with the kernel's own for RAM where there is a cgroup."""
        unreadable = self._gpu and self._services.sampler.gpus.unreadable.get(self._gpu.index)
        if unreadable and sample.vram.bytes == 0:
            sample = replace(sample, vram=Vram(None, unreadable))
        charged = self._cgroup.ram() if self._cgroup else None
        self.sample = replace(sample, ram=charged, is_rough=False) if charged else sample
        return self.sample

    async def stop(self) -> Exit:
        """Ends every process. There must be a verdict, which comes back with what the ending added."""
        ending, worker = self.verdict.result(), self.worker
        orderly = ending.reason.consequences.orderly and self._built.done()
        if worker and orderly:
            await self._close_envs(worker, is_forced=ending.reason in (Reason.KILLED, Reason.RESTARTED))
        elif worker and ending.reason is Reason.TIMEOUT:
            worker.send_signal(job_signals.own_signal())
            await worker.wait(_EXIT_CAUSE_SECONDS)
        grace = _TERM_SECONDS if orderly else 0.0
        if worker:
            await worker.stop(0.0 if job_signals.blocked() else grace)
            if (
                not (ending.signal or ending.code is not None or ending.reason is Reason.CRASHED)
                and worker.exited.done()
            ):
                status = worker.exited.result()
                ending = replace(ending, signal=status.signal, code=status.code)
        await self._helpers.stop(grace)
        if self._close_fault:
            summary = f"{ending.summary}, and {self._close_fault.summary}"
            ending = replace(ending, summary=summary, close_fault=self._close_fault)
        tail = self._helpers.with_last_output(self._log.tail(self._log_start))
        return replace(
            ending, request=ending.request or self.channel.board.begun, log_tail=tail, kept_files=self._kept_files
        )

    async def _close_envs(self, worker: Process, is_forced: bool) -> None:
        """As it would end locally: a call that is under way finishes, then close() runs, and then its threads end."""
        env, asked = self._spec.env, time.monotonic_ns()
        self.channel.tell({"op": "close"})
        worker.send_signal(signal.SIGCONT)  # One that was stopped would use up the whole time.
        limit = f"its stop_timeout of {env.stop_timeout:g} s"
        while not await worker.wait(_EXIT_CAUSE_SECONDS) and clock.seconds_since(asked) < env.stop_timeout:
            board = self.channel.board
            if board.op != CLOSE and not self._has_closed:
                setting = "step_timeout" if board.op in STEPPING else "reset_timeout"
                if is_forced and clock.seconds_since(asked) > _EXIT_SECONDS:
                    return
                if board.op and clock.seconds_since(board.started) > getattr(env, setting):
                    limit = f"its {setting} of {getattr(env, setting):g} s"
                    break
        self.channel.read()
        how = worker.exited.result() if worker.exited.done() else f"was killed at {limit}"
        if self.channel.board.op == CLOSE and not self._has_closed:
            where = "in close()"
        elif worker.exited.done():
            return
        else:
            where = "with a thread still running" if self._has_closed else f"{self.activity()}, before its close()"
        summary = f"its process {how} {where}, so what it writes may be incomplete"
        self._close_fault = CloseFault(summary, summary)

    async def clean_up(self) -> None:
        """Also ends what `stop` has not. Each step is taken even if one before it fails."""
        async with contextlib.AsyncExitStack() as last_to_first:
            last_to_first.push_async_callback(asyncio.to_thread, self._services.folders.discard, self._scratch)
            if self._cgroup:
                last_to_first.push_async_callback(asyncio.to_thread, self._cgroup.remove)
            last_to_first.callback(self._run_deferred)
            last_to_first.callback(self.channel.close)
            last_to_first.push_async_callback(self._helpers.stop, 0.0)
            if self.worker:
                last_to_first.push_async_callback(self.worker.stop)

    def _run_deferred(self) -> None:
        try:
            self._cleanup.close()
        except Exception:
            logger.exception("cleaning up after instance %s failed", self._ids[0])
