"""Starts and stops one process and all its descendants, through a keeper (simd/worker/bootstrap/keeper.py)."""

import asyncio
import contextlib
import json
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from simd.host import worker_code
from simd.host.event_loop import socket_pair
from simd.host.logs import Log, OutputPipe
from simd.worker.bootstrap import keeper
from simd_client.wire import control, job_signals

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""The limit that the daemon was started with. Workers get it back, since select() fails above 1,023."""

_accounted: set[int] = set()
_not_ours: set[psutil.Process] = set()


def become_supervisor() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A shell that execs the daemon leaves it children that simd did not start.
    _not_ours.update(psutil.Process().children(recursive=True))
    keeper.prctl(keeper.PR_SET_CHILD_SUBREAPER, 1)


def spawn(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Only from the event loop's thread: a parent-death signal fires when the spawning thread ends."""
    child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, **options)
    _accounted.add(child.pid)
    return child


async def reap(pid: int, child: subprocess.Popen[bytes] | None = None) -> None:
    """Waits out a process that is ending. It is not this one's child if a template that still lives forked it."""
    with contextlib.suppress(ChildProcessError):
        while child.poll() is None if child else os.waitpid(pid, os.WNOHANG)[0] == 0:
            await asyncio.sleep(0.005)
    _accounted.discard(pid)


async def _kill_orphans(born_after: float) -> None:
    """Kills what a dead keeper left. Each is an unreaped child here, so its pid is still its own."""
    for _ in range(300):
        orphans = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.pid not in _accounted and child not in _not_ours and child.create_time() >= born_after:
                    orphans.append(child)
                    child.kill()
        if not orphans:
            return
        await asyncio.sleep(0.01)
        for orphan in orphans:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan.pid, os.WNOHANG)


_KEEPER_EXIT_SECONDS = 2.0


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


def open_output_and_socket(log: Log, label: str = "") -> tuple[OutputPipe, socket.socket, socket.socket]:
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
        self.output, self._socket, self._keeper_socket = open_output_and_socket(log, command.name)
        self._loop = asyncio.get_running_loop()
        self.started: asyncio.Future[bool] = self._loop.create_future()
        self.exited: asyncio.Future[ExitStatus] = self._loop.create_future()
        self._keeper_ended: asyncio.Future[bool] = self._loop.create_future()
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._hear_keeper)
        self._popen: Any = None
        self._fault: str | None = None
        self._settings = {
            "cwd": str(command.cwd),
            "environ": dict(command.environ),
            "cgroup": cgroup and str(cgroup),
            "open_files": OPEN_FILES,
            "namespaces": list(namespaces),
        }

    def execute(self, fds: Sequence[int] = ()) -> None:
        """Starts the command afresh. It inherits `fds` under their present numbers."""
        settings = {"argv": list(self.command.argv), "fds": list(fds), "gets_signals": self.command.gets_signals}
        self._socket.send(json.dumps({**self._settings, **settings}).encode())
        to_daemon = self._keeper_socket.fileno()
        self._popen = spawn(
            [sys.executable, "-I", "-S", worker_code.script("keeper.py"), str(to_daemon)],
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
        send(self._settings, fds)
        self._hand_over()

    def _hand_over(self) -> None:
        if self._keeper_socket.fileno() >= 0:
            self._keeper_socket.close()
            os.close(self.output.write_fd)

    def _hear_keeper(self) -> None:
        try:
            word, *numbers = self._socket.recv(256).decode().split() or ["lost"]
        except (BlockingIOError, ConnectionResetError):  # A reset only says that an order went unread.
            return
        if word == "started":
            self.keeper_pid, self.pid = map(int, numbers)
            _accounted.add(self.keeper_pid)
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
        await asyncio.wait([self._keeper_ended], timeout=_KEEPER_EXIT_SECONDS)
        tidy = self._keeper_ended.done() and self._keeper_ended.result()
        if not tidy and (stuck := self.keeper or self._popen):
            with contextlib.suppress(psutil.Error, OSError):
                stuck.kill()
            await asyncio.wait([self._keeper_ended], timeout=_KEEPER_EXIT_SECONDS)
        if self._popen or self.pid:
            await reap(self._popen.pid if self._popen else self.keeper_pid, self._popen)
        if not tidy and self.keeper:
            await asyncio.sleep(0.02)  # Its sockets close just before its children are handed on.
            with contextlib.suppress(OSError):  # No descriptor is left to look with.
                await _kill_orphans(born_after=self.keeper.create_time())
        self._loop.remove_reader(self._socket)
        self._socket.close()
        self.output.close()
