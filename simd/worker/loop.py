"""The worker: builds its envs, then serves the daemon and one client, all on the main thread."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Callable, NoReturn, cast

from simd.worker import counters, faults, gl, layers, notices, sandbox
from simd.worker.batched.runner import BatchRunner
from simd.worker.building import graphics
from simd.worker.building.build import build, describe
from simd.worker.carrying.generators import GeneratorsOfEachEnv
from simd.worker.counters import RESETS
from simd.worker.env_runner import EnvRunner, end_forked_child
from simd.worker.inbox import Inbox, IncomingRequest
from simd.worker.provenance import Provenance
from simd.worker.spec import WorkerSpec
from simd.worker.terminal import Terminal
from simd.worker.written_files import WrittenFiles
from simd_client.errors import MessageTooLarge
from simd_client.wire import control, job_signals, link, memory, objects, ops
from simd_client.wire.encoding import to_base64
from simd_client.wire.memory import ANSWERED, ASKED, BEGUN, OP, PARTIAL_REPLY, PLACE, STARTED
from simd_client.wire.ops import SPIN
from simd_client.wire.reasons import Reason
from simd_client.wire.reply_writer import ReplyWriter


def main(fd: str) -> None:
    daemon = socket.socket(fileno=int(fd))
    daemon.set_inheritable(False)
    told, fds = control.receive(daemon)
    spec = cast(WorkerSpec, told)
    try:
        Worker(daemon, spec, *fds).run()
    except _Closed as closed:
        # The loop's objects refer to each other. Collected along with them, an env's open files would not be flushed.
        closed.__traceback__ = None
        gc.collect()
        return
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        if not isinstance(ending.code, (int, type(None))):
            print(ending.code, file=sys.stderr)
    except BaseException as error:
        faults.log(error, spec)
        code = 1
    os._exit(code & 0xFF)  # The interpreter's own exit would wait for the env's threads, and the trainer with it.


class _Closed(BaseException):
    """The envs have been closed as the daemon asked. It holds them until it is dropped."""


def _pause_deadlines(daemon: socket.socket, paused: bool) -> None:
    counters.restart_deadline()
    control.send(daemon, {"op": "debugging", "paused": paused})


class Worker:
    turn_to: Callable[[int], None] | None = None

    def __init__(self, daemon: socket.socket, spec: WorkerSpec, memory_fd: int, supply_fd: int | None = None) -> None:
        self._daemon, self._spec, self._pid, self._code = daemon, spec, os.getpid(), Provenance()
        self._memory, self._region = memory.Memory(memory_fd), 1
        self.cells = counters.board = cells = memory.map_cells(memory_fd)
        os.close(memory_fd)
        # These two last until the exit, so they must not hold the worker, and with it the envs.
        pause_deadlines = functools.partial(_pause_deadlines, daemon)
        self._terminal = Terminal(spec["terminal"], lambda: cells[PLACE], pause_deadlines, supply_fd)
        self.files = WrittenFiles(spec["earlier_files"], lambda: cells[PLACE])
        self.reply = ReplyWriter(
            lambda: self._memory.region(self._region), spec["message_limit"], objects.permission_in(spec)
        )
        self._link: link.Link | None = None
        self._inbox, self._last_reply = Inbox(), b""
        self._mail = select.poll()
        self._mail.register(daemon, select.POLLIN)
        self._deferred: list[tuple[control.Message, list[int]]] = []
        self._renderer_known, self._reports = False, 0

    def run(self) -> NoReturn:
        faulthandler.enable()
        for number in (signal.SIGUSR1, job_signals.own_signal()):  # The daemon asks where it hangs before a kill.
            faulthandler.register(number)
        job_warnings = job_signals.blocked()
        job_signals.disregard(job_warnings)
        job_signals.heed_in_forked_children()
        self._terminal.take_over_streams()
        try:
            built = self._build()
        except Exception as error:
            faults.log(error, self._spec)
            self._end_if_forked()
            self.files.undo()
            control.send(self._daemon, {"op": "failed", **faults.describe_start_failure(error, self._spec)})
            os._exit(1)  # A half-launched simulator may never let the interpreter finish.
        # Set only now, because Webots and CoppeliaSim replace the handlers as they start.
        for number in {signal.SIGTERM, signal.SIGINT} - job_warnings:
            signal.signal(number, signal.SIG_DFL)
        job_signals.disregard(job_warnings)
        # Keeps a woken worker from preempting the trainer while that is still handing out a vector step.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._terminal.hang_up()
        self.report()
        control.send(self._daemon, {"op": "ready", **built, "code": self._code.record})
        del built
        self._serve()

    def _build(self) -> control.Message:
        """Gives what the daemon is told of the envs."""
        spec, envs, contexts = self._spec, [], gl.GlContexts()
        if spec["earlier_files"] == "leave":
            sandbox.deny_writes(os.environ["SIMD_INSTANCE_FOLDER"])
        self.files.watch(spec["held_natively"])
        if spec["envs"] > 1:
            self.turn_to = GeneratorsOfEachEnv(spec["envs"], contexts.switch).turn_to
        for place in range(spec["envs"]):
            self._enter(place)
            envs.append(build(spec, place))
            self._end_if_forked()
        self.files.put_logs_back()
        self.runner = (BatchRunner if spec["batch"] else EnvRunner)(envs, spec, self)
        self._run = self._run_once_admitted if spec["asks_before_first_reset"] else self.runner.run
        self._code.update(envs)
        code, permission = self._code.record, objects.permission_in(spec)
        descriptions = [to_base64({**describe(env, spec), "code": code}, True, permission) for env in envs]
        names = [layers.name_of(env.simulator if spec["batch"] else env) for env in envs if spec["factories"]]
        if spec["recycles"]:
            self.runner.start_carrying()
        return {"descriptions": descriptions, "names": names, "draws": graphics.will_draw(envs[0])}

    def _serve(self) -> NoReturn:
        while True:
            if self._link is None:
                self._obey(*self._hear_daemon())
                continue
            try:
                self._answer_requests(self._link)
            except ConnectionError:
                self._drop_link()
            self.cells[OP], self.cells[ANSWERED] = 0, self.cells[ASKED]  # A client may stamp, and never send.
            while self._deferred or self._mail.poll(0):
                self._obey(*(self._deferred.pop(0) if self._deferred else self._hear_daemon()))

    def _answer_requests(self, client: link.Link) -> None:
        """Until the daemon wants attention."""
        cells, reply, terminal, inbox = self.cells, self.reply, self._terminal, self._inbox
        while True:  # Python 3.11 optimizes no other kind of `while`.
            request = inbox.receive(client)
            if request is None:
                return
            number, flags = request.number, request.flags
            # A client whose connection was cut asks again, and gets the same answer.
            if number != cells[BEGUN]:
                cells[BEGUN] = number
                if flags != reply.flags:
                    self._note_flags(flags)
                self._run(request)
                if terminal.has_news:
                    self._pass_on_output(flags)
                head, bulk_size = reply.finish()
                self._last_reply = link.wrap(self._memory, self._region, head, bulk_size)
                if bulk_size:
                    self._region = 3 - self._region
            cells[OP] = 0
            client.send(self._last_reply)
            cells[ANSWERED] = number
            if self._deferred:
                return
            if flags & SPIN:
                client.spin()

    def _run_once_admitted(self, request: IncomingRequest) -> None:
        """An env may build its scene in its first reset, so the daemon decides when there is room for that."""
        if not any(block.code in (ops.RESET, ops.RESTORE) for block in request.blocks):
            self.runner.run(request)
            return
        self._run = self.runner.run
        self.cells[STARTED], self.cells[OP] = time.monotonic_ns(), ops.RESET
        verdict = self._ask_daemon({"op": "first_reset"})
        self._run(request)
        control.send(self._daemon, {"op": "answer", "number": verdict["number"]})

    def _ask_daemon(self, question: control.Message) -> control.Message:
        control.send(self._daemon, question)
        while (heard := self._hear_daemon())[0]["op"] != "verdict":
            self._deferred.append(heard)
        return heard[0]

    def _pass_on_output(self, flags: int) -> None:
        news = self._terminal.take_news()
        if news and flags & (ops.SHOW_OUTPUT | ops.REPLAYING) == ops.SHOW_OUTPUT:
            with contextlib.suppress(MessageTooLarge):
                self.runner.notify(news[0][0], ("output", json.dumps(news)))

    def _note_flags(self, flags: int) -> None:
        replay = ops.REPLAYING | ops.JOURNALING
        if self.reply.flags & replay == replay and not flags & ops.REPLAYING:
            control.send(self._daemon, {"op": "replayed"})
        self.reply.flags = flags

    def save_partial_reply(self) -> None:
        self.cells[PARTIAL_REPLY] = 0
        link.write_partial_reply(self._memory, self._region, *self.reply.so_far())
        self.cells[PARTIAL_REPLY] = self.cells[BEGUN]

    def recycle_cause(self) -> str | None:
        """The daemon's reason to replace this process now, if it has one."""
        resets = max(hosted.counts[RESETS] for hosted in self.runner.envs)
        if not resets:
            return None
        return self._ask_daemon({"op": "resetting", "resets": resets})["cause"]  # type: ignore[no-any-return]

    def retire(self, cause: str) -> NoReturn:
        """Leaves the rest of the request to the next process."""
        self.save_partial_reply()
        self.cells[OP] = 0
        control.send(self._daemon, {"op": "ending", "reason": Reason.RECYCLED.value, "summary": cause})
        while True:
            control.close_all(self._hear_daemon()[1])

    def end(self, reason: Reason, summary: str) -> NoReturn:
        sys.stderr.flush()
        control.send(self._daemon, {"op": "ending", "reason": reason.value, "summary": summary})
        os._exit(0)

    def report(self) -> None:
        self._reports += 1
        # Ever more seldom, since it takes a while.
        if not self._reports & (self._reports - 1) and (paths := self.files.held_natively()):
            control.send(self._daemon, {"op": "files", "paths": paths[:100]})
        if self._code.update():
            control.send(self._daemon, {"op": "code", "code": self._code.record})
            notices.pending.append(("code", self._code.record))
        if not self._renderer_known:
            with contextlib.suppress(Exception):  # A status field is no reason to fail a call.
                if renderer := gl.current_renderer():
                    self._renderer_known = True
                    control.send(self._daemon, {"op": "renderer", **renderer})

    def _hear_daemon(self) -> tuple[control.Message, list[int]]:
        try:
            message, fds = control.receive(self._daemon)
        except ConnectionError:
            os._exit(1)
        if message["op"] == "close":
            self._close_envs()
        return message, fds

    def _close_envs(self) -> NoReturn:
        self.cells[OP] = ops.CLOSE
        for hosted in self.runner.envs:
            try:
                self._enter(hosted.place)
                hosted.env.close()
            except Exception as error:
                faults.log(error, self._spec)
                summary, detail = faults.for_operators(error, self._spec), faults.summarize(error, self._spec)
                told = {"summary": summary[:500], "detail": detail[:500], "types": faults.type_names(error)}
                control.send(self._daemon, {"op": "close_raised", **told})
        notices.pending.clear()
        self.files.finish()
        control.send(self._daemon, {"op": "closed", "kept": [text for _, text in notices.pending][:10]})
        raise _Closed([hosted.env for hosted in self.runner.envs])

    def _obey(self, message: control.Message, fds: list[int]) -> None:
        op, answer = message["op"], {"op": "answer", "number": message.get("number")}
        if op == "link":
            self._drop_link()
            self._link = link.Link(fds[0], self._memory)
            self.runner.name_rows(message["rows"])
            self._terminal.rows = message["rows"]
            notices.pending.append(("code", self._code.record))
        elif op == "unlink":
            self._drop_link()
            altered = any(hosted.attributes.altered for hosted in self.runner.envs)
            control.send(self._daemon, {**answer, "altered": altered})
        elif op == "warn":
            notices.warn_trainer(message["text"])
        elif op == "frame":
            self._enter(message["place"])
            frames = self.runner.envs[message["place"]].frames
            frames.answer(message, lambda found: control.send(self._daemon, {**answer, **found}))
            self._end_if_forked()
            self.report()

    def _enter(self, place: int) -> None:
        self.cells[PLACE] = place
        if self.turn_to:
            self.turn_to(place)

    def _end_if_forked(self) -> None:
        if os.getpid() != self._pid:
            end_forked_child()

    def _drop_link(self) -> None:
        client, self._link = self._link, None
        if client:
            client.socket.close()
