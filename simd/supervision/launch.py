"""One generation of a worker group: its worker and helpers, from the first start to the last cleanup."""

import asyncio
import contextlib
import logging
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from simd.errors import SpawnFailed
from simd.host import network
from simd.host.cgroups import Cgroup
from simd.host.event_loop import Tasks
from simd.host.folders import Folders
from simd.host.gpu import Gpu, Vram
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.sampler import Sample, Sampler
from simd.host.templates import Templates
from simd.host.worker_code import boot_command
from simd.launchers import gl
from simd.launchers.base import LaunchContext, WorkerPlan
from simd.launchers.environ import own_environ, shared_environ, split_variables
from simd.launchers.programs import Programs
from simd.supervision import policy
from simd.supervision.events import History
from simd.supervision.exits import Exit
from simd.supervision.spawn_request import InstanceSpec, remember
from simd.supervision.worker_channel import WorkerChannel
from simd.worker.counters import Counts
from simd.worker.spec import ProcessSpec
from simd_client.text import format_size, printable
from simd_client.wire import job_signals
from simd_client.wire.control import Message
from simd_client.wire.ops import STEPPING, op_name
from simd_client.wire.reasons import Reason

logger = logging.getLogger(__name__)

_FORK_SECONDS = 10.0
_TERM_SECONDS = 0.5
_EXIT_SECONDS = 2.5
"""For a worker to exit once its sockets have closed."""
# How long to look for a better explanation: a helper that died first, or a hung worker's stack.
_EXIT_CAUSE_SECONDS = 0.1


@dataclass
class Services:
    """What all instances on a daemon share."""

    folders: Folders
    message_limit: int
    start_slots: asyncio.Semaphore
    cgroup_root: Path | None
    """Without it, polling alone measures and bounds the instances."""
    sampler: Sampler = field(default_factory=Sampler)
    templates: Templates = field(default_factory=Templates)
    history: History = field(default_factory=History)
    host_has_room: asyncio.Event = field(default_factory=asyncio.Event)
    """Clear while the host is short of memory, so that an evicted instance does not come straight back."""
    restarts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By env and reason."""
    held_natively: dict[str, list[str]] = field(default_factory=dict)
    """By an env's kind: the files that native code last had open for writing, for a load or a trial of one."""
    replays: Counter[str] = field(default_factory=Counter)
    """By env."""
    past_counts: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    """By env: the sum over processes that have ended."""


class Launch:
    def __init__(
        self,
        spec: InstanceSpec,
        gpu: Gpu | None,
        log: Log,
        services: Services,
        on_replay: Callable[[], None],
        admit_first_reset: Callable[["Launch"], Coroutine[Any, Any, None]],
    ) -> None:
        self._spec, self._services = spec, services
        self._on_replay, self._admit_first_reset = on_replay, admit_first_reset
        self._loop = asyncio.get_running_loop()
        self.verdict: asyncio.Future[Exit] = self._loop.create_future()
        """Why this generation is over. The first cause stands."""
        self.channel = WorkerChannel(len(spec.ids), self._hear_worker, lambda: self._tasks.start(self._miss_worker()))
        self.context = LaunchContext(
            gpu=gpu,
            gpu_count=services.sampler.gpus.installed,
            environ={},
            templates=services.templates,
            python=spec.python,
            cwd=spec.cwd,
            known_names=spec.known_names,
            scratch=services.folders.new_scratch(),
            log=log,
            warn=self.channel.warn_trainer,
            watch=self._watch,
        )
        self._programs = Programs(spec.env, self.context, spec.ids[0])
        self.descriptions: list[str] = []
        self.renderer: str | None = None
        self.expected_growth = 0
        self.first_frame_resets: int | None = None
        """How many resets there had been when the worker first drew."""
        self.sample: Sample | None = None
        self.has_replayed = False
        self._debugged_until = 0.0
        """By the loop's clock. Deadlines wait while a person is at the debugger's prompt, and then begin anew."""
        self._waits_for_room = False
        self._blamed: Process | None = None
        """The helper that failed."""
        self._log_start = log.end
        self._built: asyncio.Future[Message] = self._loop.create_future()
        self._tasks = Tasks()

    @property
    def pid(self) -> int | None:
        return self.context.worker.pid if self.context.worker else None

    def end(self, reason: Reason, summary: str, **details: Any) -> None:
        if self.verdict.done():
            return
        ram = self.sample.ram if self.sample else None
        running = self.channel.place if self.channel.board.op else None
        self.verdict.set_result(Exit(reason, summary, running=running, ram_bytes=ram, **details))
        self.channel.sever()

    def activity(self) -> str:
        """Such as "in step 412"."""
        if not self._built.done():
            return "while starting"
        op = self.channel.board.op
        return f"in {self._call_name(op)}" if op else "between calls"

    def _call_name(self, op: int) -> str:
        return f"step {self.channel.counts(self.channel.place).steps + 1}" if op in STEPPING else op_name(op)

    def keep_deadline(self, now: int) -> None:
        env = self._spec.env
        is_paused = self._debugged_until == math.inf or self._waits_for_room
        if not is_paused and (late := self.channel.overdue(now, env.step_timeout, env.reset_timeout)):
            if env.batched and late.seconds < env.start_timeout and not self.channel.counts().steps:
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
            awaited = self.context.awaited
            if awaited and not self.verdict.done():
                self._blamed = next(reversed(self.context.helpers), None)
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
        return self._programs.lost_port(self.context.log.text(self._log_start)) if has_failed else None

    def _port_advice(self) -> str:
        return self._programs.advice() if not self._built.done() else ""

    async def _launch(self) -> None:
        spec, env, context, programs = self._spec, self._spec.env, self.context, self._programs
        context.scratch.create(env.private_home)
        if root := self._services.cgroup_root:
            context.cgroup = Cgroup(root / f"{spec.ids[0]}-{context.scratch.path.name}", env.memory_limit)
        if env.private_network:
            context.namespaces = await network.create(context.cleanup)
        trainer = spec.request.program
        at_start, later = split_variables(env, trainer.variables)
        context.environ = shared_environ(env, spec.python, context.gpu, trainer.variables, trainer.is_owner) | at_start
        context.own_environ = later | own_environ(env, spec.ids[0], context.scratch)
        await programs.start()
        plan = await spec.launcher.prepare(env, context)
        await self._start_worker(plan)
        launch: ProcessSpec = {
            "options": plan.options,
            "gl_problem": plan.gl_problem,
            "envs": len(spec.ids),
            "programs": programs.pids,
            "held_natively": spec.held_natively or self._services.held_natively.get(spec.kind, []),
            "message_limit": self._services.message_limit,
            "seal_key": self._services.folders.seal_key if spec.restricted else None,
        }
        self.channel.send_spec(dict(spec.worker_spec(launch, programs.fill)), env.private_network)
        built = await asyncio.shield(self._built)
        spec.note_built(built["names"])
        self.descriptions = [sys.intern(description) for description in built.pop("descriptions")]
        if self.renderer is None and (built["draws"] or not plan.forkable):
            self.renderer, self.expected_growth = plan.renderer, plan.context_bytes

    async def _start_worker(self, plan: WorkerPlan) -> None:
        context, template = self.context, None
        if plan.forkable and self._spec.env.template:
            template = await self._services.templates.get(context.python, plan.environ)
        with self.channel.open(self._services.message_limit) as theirs:
            argv = [*plan.prefix, *boot_command(context.python, "simd.worker.loop"), str(theirs.fileno())]
            command = Command("", argv, plan.environ, context.cwd, plan.read_signal)
            worker = context.worker = context.new_process(command)
            if template:
                worker.fork_from(template.control_socket.send, theirs.fileno())
                await asyncio.wait([worker.started], timeout=_FORK_SECONDS)
                if not (worker.started.done() and worker.started.result()):
                    template.control_socket.close()
                    await worker.stop()
                    context.worker, template = context.new_process(command), None
            if not template:
                context.worker.execute([theirs.fileno()])
        self._watch(context.worker)

    def _watch(self, process: Process) -> None:
        process.exited.add_done_callback(lambda _: self._tasks.start(self._explain_exit(process)))

    async def _explain_exit(self, process: Process) -> None:
        self.channel.read()  # The worker may have said why.
        if self.verdict.done():
            return
        if self.context.helpers:
            # Each process depends on those started before it, and may notice their death before the daemon does.
            await asyncio.sleep(_EXIT_CAUSE_SECONDS)
            ended = (helper for helper in self.context.helpers if helper.exited.done())
            causes = (h for h in ended if h is process or h.exited.result().signal or not h.command.follows_worker)
            self._blamed = next(causes, None)
            process = self._blamed or process
        status, name = process.exited.result(), process.command.name
        what = f"lost {name}, which {status}" if name else str(status)
        reason = self.context.cgroup.oom_reason() if self.context.cgroup else None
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
            self._spec.code = message["code"]
            self._built.set_result(message)
        elif op == "code":
            self._spec.code = message["code"]
        elif op == "failed":
            details = f"\n\nIn the worker:\n{message['traceback']}" if message["traceback"] else ""
            self.end(Reason.START_FAILED, f"could not start: {message['message']}{details}", exception=message, code=1)
        elif op == "renderer":
            self._check_renderer(message)
        elif op == "resetting":
            self._tasks.start(self._consider_recycling(message["resets"]))
        elif op == "first_reset":
            self._waits_for_room = True
            self._tasks.start(self._admit_first_reset(self))
        elif op == "ending":
            reason = Reason(message["reason"])
            self.end(reason, printable(message["summary"]) + f" {self.activity()}" * (reason is Reason.CRASHED))
        elif op == "files":
            self._spec.held_natively = message["paths"]
            remember(self._services.held_natively, self._spec.kind, message["paths"])
        elif op == "debugging":
            self._debugged_until = math.inf if message["paused"] else self._loop.time()
        elif op == "replayed":
            self.has_replayed = True
            self._on_replay()

    def allow_first_reset(self) -> asyncio.Task[Any]:
        """The task ends once that reset has."""
        self.channel.restart_deadline()
        self._waits_for_room = False
        return self._tasks.start(self.channel.ask({"op": "verdict"}))

    def _check_renderer(self, found: Message) -> None:
        self.renderer, self.expected_growth = found["renderer"], 0
        self.first_frame_resets = self.channel.counts().resets
        env, gpu, in_software = self._spec.env, self.context.gpu, gl.is_software(found["renderer"])
        elsewhere = gpu and (found["uuid"] or found["pci"]) and not gpu.is_card(found["uuid"], found["pci"])
        if (gl.requires_gpu(env) and (elsewhere or in_software)) or (env.gpu == "none" and not in_software):
            self.end(Reason.WRONG_GPU, f"asked for gpu = {env.gpu!r}, but renders on {self.renderer}")

    async def _consider_recycling(self, resets: int) -> None:
        env, cause, ram, vram = self._spec.env, None, None, None
        try:
            if env.recycle_above:  # A fast env can leak a great deal between two of the monitor's rounds.
                samples = await asyncio.to_thread(self._services.sampler.sample, {0: self.context.keepers})
                sample = self.take(samples[0])
                ram, vram = sample.ram, sample.vram.bytes
            cause = policy.recycle_cause(env, ram, vram, resets)
        finally:
            self.channel.tell({"op": "verdict", "cause": cause and f"was replaced {cause}"})

    def take(self, sample: Sample) -> Sample:
        """Records the sampler's figures, with the kernel's own for RAM where there is a cgroup."""
        unreadable = self.context.gpu and self._services.sampler.gpus.unreadable.get(self.context.gpu.index)
        if unreadable and sample.vram.bytes == 0:
            sample = replace(sample, vram=Vram(None, unreadable))
        charged = self.context.cgroup.ram() if self.context.cgroup else None
        self.sample = replace(sample, ram=charged, is_rough=False) if charged else sample
        return self.sample

    async def stop(self) -> Exit:
        """Ends every process. There must be a verdict, which comes back with what the ending added."""
        ending, worker = self.verdict.result(), self.context.worker
        orderly = ending.reason.consequences.orderly and self._built.done()
        if worker and orderly:
            is_forced = ending.reason in (Reason.KILLED, Reason.RESTARTED)
            await self.channel.close_envs(worker, self._spec.env, is_forced, self.activity)
        elif worker and ending.reason is Reason.TIMEOUT:
            worker.send_signal(job_signals.own_signal())
            await worker.wait(_EXIT_CAUSE_SECONDS)
        grace = _TERM_SECONDS if orderly else 0.0
        if worker:
            await worker.stop(0.0 if job_signals.blocked() else grace)
            has_status = ending.signal or ending.code is not None or ending.reason is Reason.CRASHED
            if worker.exited.done() and not has_status:
                status = worker.exited.result()
                ending = replace(ending, signal=status.signal, code=status.code)
        await self.context.stop_helpers(grace)
        if fault := self.channel.close_fault:
            ending = replace(ending, summary=f"{ending.summary}, and {fault.summary}", close_fault=fault)
        request = ending.request or self.channel.board.begun
        return replace(ending, request=request, kept_files=self.channel.kept_files, log_tail=self._log_tail())

    def _log_tail(self) -> str:
        """After the last lines of the helper to blame, if others have crowded them out."""
        tail, blamed = self.context.log.tail(self._log_start), self._blamed
        own = blamed.output.own.tail(lines=10).splitlines() if blamed else []
        if not (blamed and own) or own[-1] in tail:
            return tail
        return "\n".join([*(f"[{blamed.command.name}] {line}" for line in own), "...", tail])

    async def clean_up(self) -> None:
        """Also ends what `stop` has not. Each step is taken even if one before it fails."""
        context = self.context
        async with contextlib.AsyncExitStack() as last_to_first:
            last_to_first.push_async_callback(asyncio.to_thread, self._services.folders.discard, context.scratch)
            if context.cgroup:
                last_to_first.push_async_callback(asyncio.to_thread, context.cgroup.remove)
            last_to_first.callback(self._run_deferred)
            last_to_first.callback(self.channel.close)
            last_to_first.push_async_callback(context.stop_helpers)
            if context.worker:
                last_to_first.push_async_callback(context.worker.stop)

    def _run_deferred(self) -> None:
        try:
            self.context.cleanup.close()
        except Exception:
            logger.exception("cleaning up after %s failed", self._spec.subject())
