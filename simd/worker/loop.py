"""The worker: builds one env, then serves the daemon and one client, all on the main thread."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import select
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

from simd.worker import counters, faults, randomness
from simd.worker.attributes import Attributes
from simd.worker.building import graphics
from simd.worker.building.build import build, describe
from simd.worker.counters import OP, RESETS
from simd.worker.preview.frames import Frames
from simd.worker.stepping import Stepper
from simd_client.wire import control
from simd_client.wire.decoding import decode, plan_for
from simd_client.wire.encoding import encode_parts
from simd_client.wire.link import (
    DOORBELL,
    ERROR,
    LINGER,
    NO_SIGPIPE,
    PACKET_BYTES,
    RESULT,
    Link,
    packet_head,
)
from simd_client.wire.ops import OBSERVING, STEPPING
from simd_client.wire.packing import pack, unpack
from simd_client.wire.simd_pb2 import CALL, GET, RENDER, RESET, SET


def main(fd: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The daemon asks where a worker hangs before it kills it.
    daemon = socket.socket(fileno=int(fd))
    daemon.set_inheritable(False)
    spec, (page,) = control.receive(daemon)
    randomness.reseed()
    pid = os.getpid()
    try:
        env = build(spec)
        _end_if_forked_from(pid)
        worker = Worker(daemon, env, spec, counters.map_page(page))
        description = pack(describe(env, spec), lenient=True)
    except Exception as error:
        traceback.print_exc()
        _end_if_forked_from(pid)
        control.send(daemon, {"op": "failed", **faults.describe_start_failure(error, spec)})
        os._exit(1)  # A half-launched simulator may never let the interpreter finish.
    os.close(page)
    # Set only now, because Webots and CoppeliaSim replace the handlers as they start.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    _yield_to_trainer()
    worker.report_renderer()
    control.send(daemon, {"op": "ready", "description": description, "draws": graphics.will_draw(env)})
    worker.serve()


def _end_if_forked_from(pid: int) -> None:
    """A child that the env forked, and let return, would answer in the worker's place."""
    if os.getpid() != pid:
        print("simd ended a process that the env forked, because it returned into the worker", file=sys.stderr)
        os._exit(1)


def _yield_to_trainer() -> None:
    """Keeps a woken worker from preempting the trainer while that is still handing out a vector step."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Worker:
    def __init__(self, daemon: socket.socket, env: Any, spec: control.Message, counts: memoryview) -> None:
        self._daemon, self._env, self._spec, self._counts = daemon, env, spec, counts
        self._attributes = Attributes(env, spec["allowed"])
        self._frames = Frames(env, spec)
        self._link: Link | None = None
        self._pid = os.getpid()
        watch = select.poll()
        watch.register(daemon, select.POLLIN)
        self._daemon_has_mail = watch.poll
        self._stepper = Stepper(env, counts, self._frames)
        self._deferred: list[tuple[control.Message, list[int]]] = []
        self._renderer_known = False
        self._reset_note: dict[str, str] | None = None
        if spec["carry"]:
            carry = unpack(spec["carry"])
            self._attributes.restore(carry["attributes"])
            randomness.restore(env, carry["generators"])
            self._reset_note = carry["note"]

    def serve(self) -> NoReturn:
        while True:
            if self._link is None:
                self._obey(*self._hear_daemon())
                continue
            try:
                self._answer(self._link)
            except ConnectionError:
                self._drop_link()
            while self._deferred or self._daemon_has_mail(0):
                self._obey(*(self._deferred.pop(0) if self._deferred else self._hear_daemon()))

    def _answer(self, link: Link) -> None:
        """Answers the client until the daemon wants attention."""
        counts, receive, send, step = self._counts, link.socket.recv, link.socket.send, self._stepper.step
        # A request that begins as the last step did needs no parsing.
        head, op, linger = b"\xff", 0, 0
        read_action: Any = None
        reply: bytes | tuple[int, Any]
        while not self._deferred:
            packet = receive(PACKET_BYTES)
            repeated = packet.startswith(head)
            if not repeated:
                request, layout, data = link.parse(packet)
                if request == DOORBELL:
                    return
                head, op, linger = b"\xff", request & ~LINGER, request & LINGER
            counts[OP] = op
            try:
                if repeated:
                    reply = step(read_action(packet[len(head) :]))
                elif op in STEPPING:
                    action = decode(layout, data)
                    head, read_action = packet_head(request, layout, len(data)) or head, plan_for(layout).root.read
                    reply = step(action)
                else:
                    reply = RESULT, self._run(op, decode(layout, data))
            except Exception as error:
                reply = ERROR, error
            _end_if_forked_from(self._pid)
            counts[OP] = 0
            if isinstance(reply, bytes):
                send(reply, NO_SIGPIPE)
            else:
                self._send(link, op, *reply)
            if linger:
                link.linger()

    def _send(self, link: Link, op: int, code: int, result: Any) -> None:
        if code != ERROR:
            try:
                link.send_parts(code, *encode_parts(result, True), observation=op in OBSERVING)
                return
            except ConnectionError:
                raise
            except Exception as error:  # It is over a limit.
                result = error.with_traceback(None)
        link.send(ERROR, b"", faults.serialize(result, self._spec))

    def _run(self, op: int, argument: Any) -> Any:
        if op == RESET:
            return self._reset(**(argument or {}))
        if op == RENDER:
            frame = self._frames.render()
            self.report_renderer()
            return frame
        if op == GET:
            return self._attributes.get(argument)
        if op == SET:
            return self._attributes.set(*argument)
        if op == CALL:
            return self._attributes.call(*argument)
        raise ValueError(f"unknown op {op}")

    def _reset(self, seed: Any = None, options: Any = None) -> Any:
        if self._spec["recycles"] and self._counts[RESETS]:
            self._retire_if_due()
        observation, info = self._env.reset(seed=seed, options=options)
        self._counts[RESETS] += 1
        self._frames.observation, self._frames.was_reset = observation, True
        self.report_renderer()
        if self._reset_note:
            info, self._reset_note = {**info, "simd": self._reset_note}, None
        return observation, info

    def _retire_if_due(self) -> None:
        """Asks the daemon. If it wants a new process, this reset is left for that one to answer."""
        control.send(self._daemon, {"op": "resetting"})
        while True:
            message, fds = self._hear_daemon()
            if message["op"] == "proceed":
                return
            if message["op"] == "recycle":
                carry = {
                    "attributes": self._attributes.written,
                    "generators": randomness.save(self._env),
                    "note": {"reason": "recycled", "message": message["message"]},
                }
                control.send(self._daemon, {"op": "retiring", "carry": pack(carry, lenient=True), **carry["note"]})
            else:
                self._deferred.append((message, fds))

    def _hear_daemon(self) -> tuple[control.Message, list[int]]:
        try:
            message, fds = control.receive(self._daemon)
        except ConnectionError:
            os._exit(1)
        if message["op"] == "close":
            try:
                self._env.close()
            except Exception:
                traceback.print_exc()
            sys.exit(0)
        return message, fds

    def _obey(self, message: control.Message, fds: list[int]) -> None:
        answer: control.Message = {"op": "answer", "number": message.get("number")}
        if message["op"] == "link":
            self._link = Link(*fds)
            return
        if message["op"] == "unlink":
            self._drop_link()
            answer["altered"] = self._attributes.altered
        elif message["op"] == "frame":
            self._frames.answer(message, lambda found: control.send(self._daemon, {**answer, **found}))
            _end_if_forked_from(self._pid)
            self.report_renderer()
            return
        control.send(self._daemon, answer)

    def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def report_renderer(self) -> None:
        if not self._renderer_known:
            with contextlib.suppress(Exception):  # A status field is no reason to fail a call.
                renderer = graphics.current_renderer()
                if renderer:
                    self._renderer_known = True
                    control.send(self._daemon, {"op": "renderer", **renderer})
