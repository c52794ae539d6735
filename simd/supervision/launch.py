"""One life of an instance: its worker and helpers, from the first start to the last cleanup."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from simd.errors import SpawnFailed
from simd.host.cgroups import Cgroup
from simd.host.control_socket import ControlSocket, socket_pair
from simd.host.gpu import Gpu
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.sampler import Sample
from simd.launchers import gl
from simd.launchers.base import WorkerPlan
from simd.launchers.site import Site, own_environ, shared_environ
from simd.supervision.policy import bounds, restarts
from simd.supervision.services import Services
from simd.supervision.spawn_request import Blueprint
from simd.worker import counters
from simd_client.units import format_size
from simd_client.wire.control import Message
from simd_client.wire.link import create_link, ring_doorbell
from simd_client.wire.ops import STEPPING
from simd_client.wire.simd_pb2 import Op

logger = logging.getLogger(__name__)

_FORK_SECONDS = 10.0
_TERM_SECONDS = 0.5
# How long to look for a better explanation: a helper that died first, or a hung worker's stack.
_INQUEST_SECONDS = 0.1


@dataclass(frozen=True)
class Exit:
    reason: str
    summary: str
    """Completes a sentence whose subject is the instance."""
    signal: str | None = None
    code: int | None = None
    in_call: bool = False
    ram_bytes: int | None = None
    log_tail: str = ""
    exception: dict[str, Any] | None = None
    time: float = 0.0


class Generation:
    def __init__(
        self,
        instance_id: str,
        blueprint: Blueprint,
        gpu: Gpu | None,
        log: Log,
        services: Services,
        carry: str | None,
    ) -> None:
        self._id, self._blueprint, self._gpu, self._log, self._services = (
            instance_id,
            blueprint,
            gpu,
            log,
            services,
        )
        self._loop = asyncio.get_running_loop()
        self.verdict: asyncio.Future[Exit] = self._loop.create_future()
        """Why this generation is over. The first cause stands."""
        self.carry = carry
        """What a recycled worker hands to its successor."""
        self.worker: Process | None = None
        self.description = ""
        self.renderer: str | None = None
        self.expected_growth = 0
        self.sample: Sample | None = None
        self._cgroup: Cgroup | None = None
        self._helpers: list[Process] = []
        self._scratch = services.folders.new_scratch()
        self._cleanup = contextlib.ExitStack()
        self._log_start = log.end
        self._control: ControlSocket | None = None
        self._doorbell: socket.socket | None = None
        self._built: asyncio.Future[Message] = self._loop.create_future()
        self._answers: dict[int, asyncio.Future[Message]] = {}
        self._numbers = itertools.count()
        self._page: int | None = None
        self._last_counts = counters.Counts()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> counters.Counts:
        return self._last_counts if self._page is None else counters.read_page(self._page)

    @property
    def keepers(self) -> list[int]:
        return [process.keeper_pid for process in (self.worker, *self._helpers) if process and process.keeper_pid]

    def condemn(self, reason: str, summary: str, **details: Any) -> None:
        if not self.verdict.done():
            details.setdefault("in_call", self.counts.op != 0)
            ram = self.sample.ram if self.sample else None
            self.verdict.set_result(Exit(reason, summary, ram_bytes=ram, time=time.time(), **details))

    def activity(self) -> str:
        """Such as "in step 412"."""
        counts = self.counts
        if not self._built.done():
            return "while starting"
        if counts.op in STEPPING:
            return f"in step {counts.steps + 1}"
        return f"in {Op.Name(counts.op).lower()}" if counts.op in Op.values() and counts.op else "between calls"

    async def start(self) -> bool:
        """Says whether the worker has built its env. If not, there is a verdict."""
        timeout = self._blueprint.env.start_timeout
        launch: asyncio.Future[Any] = asyncio.create_task(self._launch())
        await asyncio.wait([launch, self.verdict], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not launch.done():
            self.condemn("timeout", f"was not ready within its start_timeout of {timeout:g} s")
            launch.cancel()
            await asyncio.wait([launch])
        elif error := launch.exception():
            if not isinstance(error, SpawnFailed | OSError):
                logger.error("the launcher failed", exc_info=error)
            self.condemn("start_failed", f"could not start: {error}")
        return not self.verdict.done()

    async def _launch(self) -> None:
        blueprint, env = self._blueprint, self._blueprint.env
        self._scratch.create(env.private_home)
        self._cgroup = self._services.cgroups.create(f"{self._id}-{self._scratch.path.name}", env.memory_limit)
        site = Site(
            python=blueprint.python,
            lent=self._services.folders.lent,
            environ=shared_environ(env, blueprint.python, self._gpu),
            own_environ=own_environ(env, self._id, self._scratch),
            cwd=blueprint.cwd,
            scratch=self._scratch,
            gpu=self._gpu,
            gpu_count=len(self._services.sampler.gpus.gpus),
            known_names=blueprint.known_names,
            start=lambda command: self._start_helper(command, site),
            defer=self._defer,
        )
        plan = await blueprint.launcher.prepare(env, site)
        self._control = await self._start_worker(plan, site)
        self._page = counters.create_page()
        launch = {
            "adapter": plan.adapter,
            "options": plan.options,
            "gl_problem": plan.gl_problem,
            "carry": self.carry,
        }
        self._control.send({**blueprint.worker_spec(), **launch}, [os.dup(self._page)])
        built = await asyncio.shield(self._built)
        self.carry, self.description = None, built["description"]
        if self.renderer is None and (built["draws"] or not plan.forkable):
            self.renderer, self.expected_growth = plan.renderer, plan.context_bytes

    def _defer(self, cleanup: Callable[[], object]) -> None:
        self._cleanup.callback(cleanup)

    def _process(self, command: Command) -> Process:
        return Process(command, self._log, self._cgroup.path if self._cgroup else None)

    def _start_helper(self, command: Command, site: Site) -> Process:
        helper = self._process(replace(command, environ={**command.environ, **site.own_environ}))
        self._helpers.append(helper)
        helper.execute()
        self._watch(helper)
        return helper

    async def _start_worker(self, plan: WorkerPlan, site: Site) -> ControlSocket:
        template = None
        if plan.forkable and self._blueprint.env.template:
            template = await self._services.templates.get(site.boot("simd.worker.bootstrap.template"), plan.environ)
        ours, theirs = socket_pair()
        control_socket = ControlSocket(ours, self._hear_worker)
        self._defer(control_socket.close)
        with theirs:
            argv = [*plan.prefix, *site.boot("simd.worker.loop"), str(theirs.fileno())]
            command = Command("", argv, {**plan.environ, **site.own_environ}, site.cwd, plan.read_signal)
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
        return control_socket

    def _watch(self, process: Process) -> None:
        process.exited.add_done_callback(lambda _: self._spawn(self._inquest(process)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _inquest(self, process: Process) -> None:
        if self._control:
            self._control.read()  # The worker may have said why.
        if self.verdict.done():
            return
        if self._helpers:
            # Each process depends on those started before it, and may notice their death before the daemon does.
            await asyncio.sleep(_INQUEST_SECONDS)
            process = next((helper for helper in self._helpers if helper.exited.done()), process)
        status, name = process.exited.result(), process.command.name
        what = f"lost {name}, which {status}" if name else str(status)
        reason = self._cgroup.oom_reason() if self._cgroup else None
        if reason:
            limit = f"its memory_limit of {format_size(self._blueprint.env.memory_limit)}"
            what = f"was killed by the kernel for passing {limit if reason == 'memory_limit' else 'what the host has'}"
        self.condemn(reason or "crashed", f"{what} {self.activity()}", signal=status.signal, code=status.code)

    def _hear_worker(self, message: Message) -> None:
        op = message["op"]
        if op == "ready":
            self._built.set_result(message)
        elif op == "failed":
            details = f"\n\nIn the worker:\n{message['traceback']}" if message["traceback"] else ""
            self.condemn("start_failed", f"could not start: {message['message']}{details}", exception=message, code=1)
        elif op == "answer" and message["number"] in self._answers:
            self._answers.pop(message["number"]).set_result(message)
        elif op == "renderer":
            self._check_renderer(message)
        elif op == "resetting":
            self._spawn(self._consider_recycling())
        elif op == "retiring":
            self.carry = message["carry"]
            self.condemn("recycled", message["message"])

    def _check_renderer(self, found: Message) -> None:
        self.renderer, self.expected_growth = found["renderer"], 0
        elsewhere = self._gpu and (found["uuid"] or found["pci"]) and not self._gpu.is_card(found["uuid"], found["pci"])
        if gl.requires_gpu(self._blueprint.env) and (elsewhere or gl.is_software(found["renderer"])):
            self.condemn("wrong_gpu", f"asked for gpu = {self._blueprint.env.gpu!r}, but renders on {self.renderer}")

    async def _consider_recycling(self) -> None:
        env, cause = self._blueprint.env, None
        try:
            # Measured now, because a fast env can leak a great deal between two of the monitor's rounds.
            sample = await self._measure() if env.recycle_above else None
            ram, vram = (sample.ram, sample.vram.bytes) if sample else (None, None)
            cause = bounds.recycle_cause(env, ram, vram, self.counts.resets)
        finally:
            self.tell({"op": "recycle", "message": f"was replaced {cause}"} if cause else {"op": "proceed"})

    async def _measure(self) -> Sample:
        return self.take((await asyncio.to_thread(self._services.sampler.sample, {0: self.keepers}))[0])

    def take(self, sample: Sample) -> Sample:
        """Records the sampler's figures, with the kernel's own for RAM where there is a cgroup."""
        charged = self._cgroup.ram() if self._cgroup else None
        self.sample = replace(sample, ram=charged, is_rough=False) if charged else sample
        return self.sample

    def tell(self, message: Message, fds: tuple[int, ...] = ()) -> None:
        assert self._control
        self._control.send(message, fds)
        if self._doorbell:
            ring_doorbell(self._doorbell)

    def link(self) -> tuple[int, int]:
        """Gives the worker a new link, and returns the client's descriptors for it."""
        workers_end, clients_end, memory = create_link(self._services.message_limit)
        self.tell({"op": "link"}, (workers_end, os.dup(memory)))
        # A linked worker waits on the link alone, which saves every step a system call.
        self._silence_doorbell()
        self._doorbell = socket.socket(fileno=os.dup(clients_end))
        return clients_end, memory

    def _silence_doorbell(self) -> None:
        if self._doorbell:
            self._doorbell.close()
            self._doorbell = None

    async def ask(self, message: Message, timeout: float) -> Message | None:
        """The worker's answer, which comes between calls; None if it is too late, or the worker is done for."""
        number = next(self._numbers)
        answer = self._answers[number] = self._loop.create_future()
        self.tell({**message, "number": number})
        await asyncio.wait([answer, self.verdict], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        self._answers.pop(number, None)
        return answer.result() if answer.done() else None

    async def stop(self) -> Exit:
        """Ends every process. There must be a verdict, which comes back with what the ending added."""
        ending, worker = self.verdict.result(), self.worker
        orderly = ending.reason in restarts.ORDERLY and self._built.done()
        if worker and self._control and orderly and not (ending.in_call and ending.reason != "recycled"):
            self.tell({"op": "close"})
            await worker.wait(self._blueprint.env.stop_timeout)
        elif worker and ending.reason == "timeout":
            worker.send_signal(signal.SIGUSR1)
            await worker.wait(_INQUEST_SECONDS)
        grace = _TERM_SECONDS if orderly else 0.0
        if worker:
            await worker.stop(grace)
            if not (ending.signal or ending.code is not None or ending.reason == "crashed") and worker.exited.done():
                status = worker.exited.result()
                ending = replace(ending, signal=status.signal, code=status.code)
        for helper in reversed(self._helpers):
            await helper.stop(grace)
        return replace(ending, log_tail=self._log.tail(self._log_start))

    async def clean_up(self) -> None:
        self._silence_doorbell()
        if self._page is not None:
            self._last_counts, page, self._page = self.counts, self._page, None
            os.close(page)
        try:
            self._cleanup.close()
        except Exception:
            logger.exception("cleaning up after instance %s failed", self._id)
        if self._cgroup:
            await asyncio.to_thread(self._cgroup.remove)
        await asyncio.to_thread(self._scratch.remove)
