"""The daemon's connections to one worker: its control socket, its memory, and its client's link."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import struct
import time
from collections.abc import Callable, Sequence

from simd.config.models import EnvConfig
from simd.host.event_loop import ControlSocket, clock, socket_pair
from simd.host.process import Process
from simd.supervision.exits import CloseFault
from simd.supervision.policy import Overdue, Stopwatch
from simd.worker.counters import Counts, read_counts
from simd_client.text import printable
from simd_client.wire import link, memory, ops
from simd_client.wire.control import Message

_POLL_SECONDS = 0.1
_FORCED_SECONDS = 2.5
"""For a worker to leave a call when an operator ends it."""


class WorkerChannel:
    def __init__(self, envs: int, hear: Callable[[Message], None], on_close: Callable[[], object]) -> None:
        self._envs, self._hear, self._on_close = envs, hear, on_close
        self._control: ControlSocket | None = None
        self._memory: int | None = None
        self._clients_end: socket.socket | None = None
        self._socket_supply: ControlSocket | None = None
        self._answers: dict[int, asyncio.Future[Message | None]] = {}
        self._numbers = itertools.count()
        self._early: list[Message] | None = []
        """What must wait until the worker has its spec."""
        self._stopwatch = Stopwatch(clock.stopped_since)
        self._unlinking = self._severed = self._has_closed = False
        self.close_fault: CloseFault | None = None
        self.kept_files: list[str] = []

    def open(self, message_limit: int) -> socket.socket:
        """Returns the worker's end of the control socket."""
        self._memory = memory.create_memory(message_limit, self._envs)
        ours, theirs = socket_pair()
        self._control = ControlSocket(ours, self._on_message, self._on_close)
        return theirs

    def send_spec(self, spec: Message, has_private_network: bool) -> None:
        assert self._control and self._memory is not None
        if has_private_network:
            ours, theirs = socket_pair()
            self._socket_supply = ControlSocket(ours, self._supply_a_socket)
            with theirs:
                self._control.send(spec, [os.dup(self._memory), theirs.detach()])
        else:
            self._control.send(spec, [os.dup(self._memory)])
        for message in self._early or ():
            self._control.send(message)
        self._early = None

    def read(self) -> None:
        """Hears what the worker has said so far."""
        if self._control:
            self._control.read()

    def _on_message(self, message: Message) -> None:
        if message["op"] == "closed":
            self._has_closed, self.kept_files = True, message["kept"]
        elif message["op"] == "close_raised":
            summary, detail = (f"its close() raised {printable(message[name])}" for name in ("summary", "detail"))
            self.close_fault = CloseFault(summary, detail, tuple(message["types"]))
        elif message["op"] != "answer":
            self._hear(message)
        elif answer := self._answers.pop(message["number"], None):
            answer.set_result(message)

    @property
    def board(self) -> memory.Board:
        return memory.BLANK_BOARD if self._memory is None else memory.read_board(self._memory)

    @property
    def place(self) -> int:
        """Of the env that the worker has called last."""
        return self.board.place % self._envs

    def counts(self, place: int | None = None) -> Counts:
        """Of one env, or of all."""
        places = range(self._envs) if place is None else range(place, place + 1)
        return Counts() if self._memory is None else read_counts(self._memory, places)

    def tell(self, message: Message, fds: Sequence[int] = ()) -> None:
        assert self._control
        self._control.send(message, fds)
        if self._clients_end:
            link.wake_worker(self._clients_end)

    def _supply_a_socket(self, _: Message) -> None:
        """A socket stays in the network in which it was made, so with this one a debugger reaches the trainer."""
        assert self._socket_supply
        try:
            self._socket_supply.send({}, [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).detach()])
        except OSError:
            self._socket_supply.close()

    def warn_trainer(self, text: str) -> None:
        (self.tell if self._early is None else self._early.append)({"op": "warn", "text": text})

    async def ask(self, message: Message, timeout: float | None = None) -> Message | None:
        """The worker's answer, which comes between calls; None if it is too late, or the worker is done for."""
        if self._severed:
            return None
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.tell({**message, "number": number})
        await asyncio.wait([answer], timeout=timeout)
        self._answers.pop(number, None)
        return answer.result() if answer.done() else None

    def link(self, rows: Sequence[int]) -> list[int]:
        """Gives the worker a new link, and returns the client's descriptors for it."""
        assert self._memory is not None
        workers_end, clients_end = socket_pair()
        with workers_end, clients_end, contextlib.ExitStack() as unused:
            own_copy = unused.enter_context(clients_end.dup())
            shared = os.dup(self._memory)
            unused.pop_all()
            self.tell({"op": "link", "rows": rows}, [workers_end.detach()])
            # A linked worker waits on the link alone, which saves every step a system call.
            self._close_clients_end()
            self._clients_end = own_copy
            return [clients_end.detach(), shared]

    async def unlink(self) -> Message | None:
        """Waits out any call that the client left behind, which has its deadline like any other."""
        self._unlinking = True
        answer = await self.ask({"op": "unlink"})
        self._unlinking = False
        self._close_clients_end()
        return answer

    def overdue(self, now: int, step_timeout: float, reset_timeout: float) -> Overdue | None:
        """`now` is by `time.monotonic_ns`."""
        if self._clients_end is None:
            return None
        board = self.board
        if self._unlinking and not board.op and board.asked == board.answered:
            board = board._replace(asked=-1, asked_op=ops.RESET, timeout=0.0)
        if self._stopwatch.is_slow_to_wake(board):
            link.wake_worker(self._clients_end)  # If the client only meant to send, the worker says so.
        return self._stopwatch.overdue(board, now, step_timeout, reset_timeout)

    def restart_deadline(self) -> None:
        """Of the call that the worker is in."""
        if self._memory is not None:
            os.pwrite(self._memory, struct.pack("q", time.monotonic_ns()), 8 * memory.STARTED)

    def partial_reply(self, request: int) -> list[int]:
        """The memory, if the worker left part of its reply to that request there."""
        with contextlib.suppress(OSError):
            if self._memory is not None and request and self.board.partial_reply == request:
                return [os.dup(self._memory)]
        return []

    def sever(self) -> None:
        """From here on no result gets through: it might be one that the worker's ending has cut short."""
        self._severed = True
        if self._clients_end:
            with contextlib.suppress(OSError):
                self._clients_end.shutdown(socket.SHUT_RDWR)
        while self._answers:
            self._answers.popitem()[1].set_result(None)

    async def close_envs(self, worker: Process, env: EnvConfig, is_forced: bool, activity: Callable[[], str]) -> None:
        """As they would end locally: a call that is under way finishes, then close(), and then their threads."""
        limit, asked = "stop_timeout", time.monotonic_ns()
        self.tell({"op": "close"})
        worker.send_signal(signal.SIGCONT)  # One that was stopped would use up the whole time.
        while not await worker.wait(_POLL_SECONDS) and clock.seconds_since(asked) < env.stop_timeout:
            board = self.board
            if board.op != ops.CLOSE and not self._has_closed:
                if is_forced and clock.seconds_since(asked) > _FORCED_SECONDS:
                    return
                setting = "step_timeout" if board.op in ops.STEPPING else "reset_timeout"
                if board.op and clock.seconds_since(board.started) > getattr(env, setting):
                    limit = setting
                    break
        self.read()
        killed = f"was killed at its {limit} of {getattr(env, limit):g} s"
        how = worker.exited.result() if worker.exited.done() else killed
        if self.board.op == ops.CLOSE and not self._has_closed:
            where = "in close()"
        elif worker.exited.done():
            return
        else:
            where = "with a thread still running" if self._has_closed else f"{activity()}, before its close()"
        summary = f"its process {how} {where}, so what it writes may be incomplete"
        self.close_fault = CloseFault(summary, summary)

    def _close_clients_end(self) -> None:
        if self._clients_end:
            self._clients_end.close()
            self._clients_end = None

    def close(self) -> None:
        self._close_clients_end()
        for one in filter(None, (self._control, self._socket_supply)):
            one.close()
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None
