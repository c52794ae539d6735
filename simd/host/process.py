"""Starts and stops one process and all its descendants, through a keeper (simd/worker/bootstrap/keeper.py)."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from simd.host import children, worker_code
from simd.host.control_socket import socket_pair
from simd.host.logs import Log, OutputPipe
from simd_client.wire import control, job_signals

_KEEPER_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class Command:
    name: str
    """What messages call it, and the label of its log lines. The worker's is empty."""
    argv: Sequence[str]
    environ: Mapping[str, str]
    cwd: Path
    read_signal: Callable[[int, str], int | None] = lambda code, output: None
    """For programs that turn a signal into an exit code: the signal, given that code and their last output."""
    gets_grace: bool = True
    """False for a program whose orderly exit does harm."""
    own_environ: Mapping[str, str] = field(default_factory=dict)
    """What wins even over the instance's own variables."""
    follows_worker: bool = False
    """It may exit because the worker has, as a server does when its one client goes."""
    gets_signals: bool = False
    """Even those that a private daemon blocks. Its children would inherit the block, and outlive a terminate()."""


def signal_as_a_shell_reports(code: int, output: str) -> int | None:
    """For a start script, whose child's death becomes its own exit code."""
    if 256 - code in (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV):  # A script in Python passes it on as -N.
        return 256 - code
    return code - 128 if 128 < code < 128 + signal.SIGRTMIN else None


@dataclass(frozen=True)
class ExitStatus:
    code: int | None = None
    signal: str | None = None
    fault: str | None = None
    """What simd ended it for."""

    def __str__(self) -> str:
        if self.fault:
            return self.fault
        if self.signal:
            return f"was killed by {self.signal}"
        return "vanished with its keeper process" if self.code is None else f"exited with code {self.code}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def open_lines(log: Log, label: str = "") -> tuple[OutputPipe, socket.socket, socket.socket]:
    """A new process's output, and both ends of a socket to it: all of them, or none."""
    ours, theirs = socket_pair()
    try:
        return OutputPipe(log, label), ours, theirs
    except OSError:
        ours.close()
        theirs.close()
        raise


class Process:
    def __init__(self, command: Command, log: Log, cgroup: Path | None = None, namespaces: Sequence[str] = ()) -> None:
        self.command = command
        self.pid: int | None = None
        self.keeper_pid = 0
        self.peak_rss = 0
        """Known once it has exited. Unlike a sample, it misses no growth just before a crash."""
        self.keeper: psutil.Process | None = None
        self.output, self._socket, self._keeper_socket = open_lines(log, command.name)
        self._loop = asyncio.get_running_loop()
        self.started: asyncio.Future[bool] = self._loop.create_future()
        self.exited: asyncio.Future[ExitStatus] = self._loop.create_future()
        self._keeper_ended: asyncio.Future[bool] = self._loop.create_future()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear_keeper)
        self._popen: Any = None
        self._launched = False
        self._fault: str | None = None
        self._settings = {
            "cwd": str(command.cwd),
            "cgroup": cgroup and str(cgroup),
            "open_files": children.OPEN_FILES,
            "namespaces": list(namespaces),
        }

    def execute(self, fds: Sequence[int] = ()) -> None:
        """Starts the command afresh. It inherits `fds` under their present numbers."""
        settings = {**self._settings, "argv": list(self.command.argv), "environ": dict(self.command.environ)}
        self._socket.send(
            json.dumps({**settings, "fds": list(fds), "gets_signals": self.command.gets_signals}).encode()
        )
        to_daemon = self._keeper_socket.fileno()
        self._popen = children.spawn(
            [sys.executable, "-I", "-S", str(worker_code.keeper_script), str(to_daemon)],
            pass_fds=[to_daemon, *fds],
            stdout=self.output.write_fd,
            stderr=self.output.write_fd,
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
        )
        self._hand_over()

    def fork_from(self, send: Callable[[dict[str, Any], list[int]], None], *control_fd: int) -> None:
        """Has a template, which `send` reaches, fork the keeper."""
        fds: list[int] = []
        try:
            fds.extend(map(os.dup, (self._keeper_socket.fileno(), self.output.write_fd, *control_fd)))
        except OSError:
            control.close_all(fds)
            raise
        send({**self._settings, "environ": dict(self.command.environ)}, fds)
        self._hand_over()

    def _hand_over(self) -> None:
        if not self._launched:
            self._launched = True
            self._keeper_socket.close()
            os.close(self.output.write_fd)

    def _hear_keeper(self) -> None:
        try:
            word, *numbers = self._socket.recv(256).decode().split() or ["lost"]
        except (BlockingIOError, ConnectionResetError):  # A reset only says that an order went unread.
            return
        if word == "started":
            self.keeper_pid, self.pid = map(int, numbers)
            children.account_for(self.keeper_pid)
            with contextlib.suppress(psutil.Error, OSError):
                self.keeper = psutil.Process(self.keeper_pid)
            self.started.set_result(True)
        elif word == "exited":
            self.output.drain()
            self.peak_rss = int(numbers[1]) * 1024
            self.exited.set_result(self._status(os.waitstatus_to_exitcode(int(numbers[0]))))
        else:
            self._loop.remove_reader(self._socket)
            self._keeper_ended.set_result(word == "gone")
            if not self.started.done():
                self.started.set_result(False)
            if not self.exited.done():
                self.exited.set_result(ExitStatus())

    def _status(self, code: int) -> ExitStatus:
        if self._fault:
            return ExitStatus(fault=self._fault)
        if code < 0:
            return ExitStatus(signal=_signal_name(-code))
        number = self.command.read_signal(code, self.output.own.tail(lines=100))
        return ExitStatus(code, _signal_name(number) if number else None)

    def send_signal(self, number: int) -> None:
        """SIGKILL ends the whole tree; any other goes to the process itself."""
        with contextlib.suppress(OSError):
            self._socket.send(str(int(number)).encode(), socket.MSG_NOSIGNAL)

    def end(self, fault: str) -> None:
        """Ends a process that runs on though it is broken. `fault` completes a sentence about it."""
        if not self._fault:
            self._fault = fault
            self.send_signal(signal.SIGKILL)

    async def wait(self, seconds: float) -> bool:
        await asyncio.wait([self.exited], timeout=seconds)
        return self.exited.done()

    async def stop(self, grace_seconds: float = 0.0) -> None:
        """Returns once no descendant is left. With a grace, SIGTERM comes first, or SIGINT if that is blocked."""
        if self._socket.fileno() < 0:  # It has been stopped before.
            return
        self._hand_over()
        if grace_seconds and self.command.gets_grace and not self.exited.done():
            is_blocked = signal.SIGTERM in job_signals.blocked() and not self.command.gets_signals
            self.send_signal(signal.SIGINT if is_blocked else signal.SIGTERM)
            await self.wait(grace_seconds)
        self.send_signal(signal.SIGKILL)
        await asyncio.wait([self._keeper_ended], timeout=_KEEPER_PATIENCE_SECONDS)
        tidy = self._keeper_ended.done() and self._keeper_ended.result()
        if not tidy and (stuck := self.keeper or self._popen):
            with contextlib.suppress(psutil.Error, OSError):
                stuck.kill()
            await asyncio.wait([self._keeper_ended], timeout=_KEEPER_PATIENCE_SECONDS)
        if self._popen or self.pid:
            await children.reap(self._popen.pid if self._popen else self.keeper_pid, self._popen)
        if not tidy and self.keeper:
            await asyncio.sleep(0.02)  # Its sockets close just before its children are handed on.
            with contextlib.suppress(OSError):  # No descriptor is left to look with.
                await children.end_strays(born_after=self.keeper.create_time())
        self._loop.remove_reader(self._socket)
        self._socket.close()
        self.output.close()
