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
from bisect import bisect_left
from time import perf_counter_ns
from typing import Any, NoReturn

from simd.worker import counters, faults, graphics, randomness
from simd.worker.attributes import Attributes
from simd.worker.build import build, describe
from simd.worker.counters import EPISODES, FIRST_BUCKET, OP, RESETS, STEP_NANOSECONDS, STEPS
from simd.worker.frames import Frames, NoFrame
from simd_client.errors import MessageTooLarge
from simd_client.wire import mail
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode_parts
from simd_client.wire.link import EPISODE_OVER, ERROR, RESULT, Link
from simd_client.wire.packing import pack, unpack
from simd_client.wire.simd_pb2 import CALL, GET, RENDER, RESET, SET, STEP, STEP_AND_RESET

_OBSERVING = (STEP, STEP_AND_RESET, RESET)
_BOUNDS_NANOSECONDS = [int(bound * 1e9) for bound in counters.LATENCY_BOUNDS]


def main(fd: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The daemon asks where a worker hangs before it kills it.
    daemon = socket.socket(fileno=int(fd))
    daemon.set_inheritable(False)
    spec, (page,) = mail.receive(daemon)
    randomness.reseed()
    try:
        env = build(spec)
        worker = Worker(daemon, env, spec, counters.map_page(page))
        description = pack(describe(env, spec), lenient=True)
    except Exception as error:
        traceback.print_exc()
        mail.send(daemon, {"op": "failed", **faults.describe_start_failure(error, spec)})
        os._exit(1)  # A half-launched simulator may never let the interpreter finish.
    os.close(page)
    # Set only now, because Webots and CoppeliaSim replace the handlers as they start.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    _yield_to_trainer()
    worker.report_renderer()
    mail.send(daemon, {"op": "ready", "description": description, "draws": graphics.will_draw(env)})
    worker.serve()


def _yield_to_trainer() -> None:
    """Keeps a woken worker from preempting the trainer while that is still handing out a vector step."""
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Worker:
    def __init__(self, daemon: socket.socket, env: Any, spec: mail.Message, counts: memoryview) -> None:
        self._daemon, self._env, self._spec, self._counts = daemon, env, spec, counts
        self._attributes = Attributes(env, spec["allowed"])
        self._frames = Frames(env)
        self._link: Link | None = None
        self._poll = select.poll()
        self._poll.register(daemon, select.POLLIN)
        self._deferred: list[tuple[mail.Message, list[int]]] = []
        self._renderer_known = False
        self._reset_note: dict[str, str] | None = None
        if spec["carry"]:
            carry = unpack(spec["carry"])
            self._attributes.restore(carry["attributes"])
            randomness.restore(env, carry["generators"])
            self._reset_note = carry["note"]

    def serve(self) -> NoReturn:
        daemon_fd, poll = self._daemon.fileno(), self._poll.poll
        while True:
            if poll()[0][0] == daemon_fd:
                self._obey(*self._hear_daemon())
                continue
            self._answer()
            while self._deferred:
                self._obey(*self._deferred.pop(0))

    def _answer(self) -> None:
        link, counts = self._link, self._counts
        assert link
        try:
            op, layout, data = link.receive()
        except ConnectionError:
            self._drop_link()
            return
        counts[OP] = op
        try:
            argument = decode(layout, data)
            if op == STEP or op == STEP_AND_RESET:  # noqa: SIM109
                code, result = self._step(argument)
            else:
                code, result = RESULT, self._run(op, argument)
            layout, parts = encode_parts(result, True)
        except Exception as error:
            code, layout, parts = ERROR, b"", [faults.serialize(error, self._spec)]
        counts[OP] = 0
        try:
            try:
                link.send(code, layout, parts, code != ERROR and op in _OBSERVING)
            except MessageTooLarge as error:
                link.send(ERROR, b"", [faults.serialize(error.with_traceback(None), self._spec)])
        except ConnectionError:
            self._drop_link()

    def _step(self, action: Any) -> tuple[int, Any]:
        counts = self._counts
        started = perf_counter_ns()
        observation, reward, terminated, truncated, info = self._env.step(action)
        elapsed = perf_counter_ns() - started
        counts[STEPS] += 1
        counts[STEP_NANOSECONDS] += elapsed
        counts[FIRST_BUCKET + bisect_left(_BOUNDS_NANOSECONDS, elapsed)] += 1
        self._frames.observation = observation
        try:
            over = bool(terminated or truncated)
        except ValueError:  # One flag per agent: pass it on, as a local env would.
            over = False
        if over:
            counts[EPISODES] += 1
        return EPISODE_OVER if over else RESULT, (observation, reward, terminated, truncated, info)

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
            self._frames.forget_preview()
            return self._attributes.call(*argument)
        raise ValueError(f"unknown op {op}")

    def _reset(self, seed: Any = None, options: Any = None) -> Any:
        if self._spec["recycles"] and self._counts[RESETS]:
            self._retire_if_due()
        self._frames.forget_preview()
        observation, info = self._env.reset(seed=seed, options=options)
        self._counts[RESETS] += 1
        self._frames.observation, self._frames.was_reset = observation, True
        self.report_renderer()
        if self._reset_note:
            info, self._reset_note = {**info, "simd": self._reset_note}, None
        return observation, info

    def _retire_if_due(self) -> None:
        """Asks the daemon. If it wants a new process, this reset is left for that one to answer."""
        mail.send(self._daemon, {"op": "resetting"})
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
                mail.send(self._daemon, {"op": "retiring", "carry": pack(carry, lenient=True), **carry["note"]})
            else:
                self._deferred.append((message, fds))

    def _hear_daemon(self) -> tuple[mail.Message, list[int]]:
        try:
            message, fds = mail.receive(self._daemon)
        except ConnectionError:
            os._exit(1)
        if message["op"] == "close":
            try:
                self._env.close()
            except Exception:
                traceback.print_exc()
            sys.exit(0)
        return message, fds

    def _obey(self, message: mail.Message, fds: list[int]) -> None:
        answer: mail.Message = {"op": "answer", "number": message.get("number")}
        if message["op"] == "link":
            self._link = Link(*fds)
            self._poll.register(self._link.socket, select.POLLIN)
            return
        if message["op"] == "unlink":
            self._drop_link()
            answer["altered"] = self._attributes.altered
        elif message["op"] == "frame":
            try:
                answer["frame"] = pack(self._frames.look(message["in_use"]))
            except NoFrame as error:
                answer["problem"] = str(error)
            except Exception as error:
                answer["problem"] = f"rendering failed: {faults.summarize(error, self._spec)}"
            self.report_renderer()
        mail.send(self._daemon, answer)

    def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link:
            self._poll.unregister(link.socket)
            link.close()

    def report_renderer(self) -> None:
        if not self._renderer_known:
            with contextlib.suppress(Exception):  # A status field is no reason to fail a call.
                renderer = graphics.current_renderer()
                if renderer:
                    self._renderer_known = True
                    mail.send(self._daemon, {"op": "renderer", **renderer})
