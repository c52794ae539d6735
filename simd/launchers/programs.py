"""Starts an env's `processes` in order, and fills in its placeholders."""

import dataclasses
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import regex

from simd.config import placeholders
from simd.config.programs import ProgramConfig
from simd.errors import SpawnFailed
from simd.host.process import Command, Process, signal_as_a_shell_reports
from simd.launchers import display, ports
from simd.launchers.base import Health, LaunchContext
from simd.launchers.display import DisplayConfig
from simd_client.text import printable

_TAKEN = re.compile(r"address (already )?in use|EADDRINUSE", re.IGNORECASE)
_REMEMBERED_BYTES = 8192
_SEARCH_SECONDS = 0.1


def check(env: DisplayConfig) -> Health:
    """It is quick, and starts nothing."""
    for program in env.processes:
        if not any(placeholders.names_in(program.command[0])) and not _find(program.command[0], program, env):
            where = "is no program that this user can run" if "/" in program.command[0] else "is not on PATH"
            return Health("unhealthy", f"{program.command[0]} {where}", "Install it, or give its full path.")
    return display.check(env) if any(program.display for program in env.processes) else Health("healthy")


def _find(word: str, program: ProgramConfig, env: DisplayConfig) -> str | None:
    """Also beside the env's interpreter, since a virtualenv need not be activated."""
    path = {**os.environ, **env.environment, **program.environment}.get("PATH", os.defpath)
    return shutil.which(word, path=os.pathsep.join((path, os.path.dirname(env.python or sys.executable))))


class Programs:
    """For one start of one instance."""

    def __init__(self, env: Any, context: LaunchContext, instance_id: str) -> None:
        self._env, self._context, self._instance_id = env, context, instance_id
        self._ports: dict[str, int] = {}
        self._lost: str | None = None

    def fill(self, value: Any) -> Any:
        return placeholders.fill(value, self._value) if self._env.has_placeholders else value

    def fill_text(self, text: str) -> str:
        return placeholders.fill_text(text, self._value)

    def _value(self, name: str) -> object:
        context = self._context
        if name.startswith("port.") and name not in self._ports:
            self._ports[name] = ports.choose(context)
        own = (self._instance_id, str(context.scratch.tmp), context.gpu and context.gpu.index)
        return {**self._ports, **dict(zip(placeholders.OF_THE_INSTANCE, own, strict=True))}[name]

    @property
    def pids(self) -> list[int]:
        return [helper.pid for helper in self._context.helpers if helper.pid and helper.command.follows_worker]

    async def start(self) -> None:
        for name, value in self._env.environment.items() if self._env.has_placeholders else ():
            if (filled := self.fill_text(value)) != value:  # It is this instance's own, so no template may have it.
                self._context.own_environ[name] = filled
        for program in self._env.processes:
            await self._start(program)

    async def _start(self, program: ProgramConfig) -> None:
        context, ready, name = self._context, program.ready, program.label
        if program.display:
            context.own_environ.update(await display.provide(self._env, context))
        argv = list(map(self.fill_text, program.command))
        argv[0] = _find(argv[0], program, self._env) or argv[0]
        cwd = Path(context.cwd, self.fill_text(program.cwd or ""))
        if program.cwd and not cwd.is_dir():
            raise SpawnFailed(f"the cwd of {name}, {cwd}, is no folder")
        own = {key: self.fill_text(value) for key, value in program.environment.items()}
        # C holds back what it prints to a pipe, which would be the very line that is awaited.
        prefix = [*(self._env.prefix if program.display else ()), *(("stdbuf", "-oL") if ready.output else ())]
        command = Command(name, [*prefix, *argv], context.environ, cwd, signal_as_a_shell_reports)
        process = context.start(dataclasses.replace(command, follows_worker=True, gets_signals=True), own)
        awaited: dict[str, Any] = {}
        if ready.output:
            pattern = placeholders.fill_text(ready.output, self._value, re.escape)
            awaited[f"print {pattern!r}"] = _printed(process, pattern)
        if ready.file:
            file = cwd / os.path.expanduser(self.fill_text(ready.file))
            awaited[f"make {file}"] = file.exists
        if ready.port:
            port = int(self.fill_text(ready.port))
            awaited[f"listen on port {port}"] = lambda: self._listeners({port}).get(port)
        await context.until(f"{name} to start", lambda: process.pid)  # Before that, its sockets look foreign.
        for what, shows in awaited.items():
            await context.until(f"{name} to {what}", lambda: self._check_ports() and shows())  # noqa: B023

    def _listeners(self, wanted: set[int]) -> dict[int, bool]:
        if not wanted or (self._env.private_network and not self.pids):
            return {}
        inside = self.pids[-1] if self._env.private_network else "self"
        return ports.listeners(wanted, self._context.keepers, inside)

    def _check_ports(self) -> bool:
        self._lost = self.lost_port()
        if self._lost:
            raise SpawnFailed(self._lost)
        return True

    def lost_port(self, output: str = "") -> str | None:
        """What shows that another got one of the chosen ports. Its `output` may tell of one that has gone again."""
        if self._lost or self._env.private_network or not self._ports:
            return self._lost
        held = self._listeners(set(self._ports.values()))
        if taken := [f"{{{name}}}, {port}" for name, port in self._ports.items() if held.get(port) is False]:
            return f"another program took {taken[0]}"
        return "a port was in use" if _TAKEN.search(output) else None

    def advice(self) -> str:
        """For a start that failed, if another has a port that the table fixes."""
        fixed = {int(one.ready.port) for one in self._env.processes if (one.ready.port or "").isdigit()}
        taken = [port for port, is_own in self._listeners(fixed).items() if not is_own]
        remedy = 'Write "{port.NAME}" for it, or set private_network = true'
        return f". Another program listens on port {taken[0]}. {remedy}" if taken else ""


def _printed(process: Process, pattern: str) -> Callable[[], bool]:
    """Reads the output as it comes, so that no flood of it can push the line past. Call it as the process starts."""
    recent, seen = b"", False

    def read(chunk: bytes) -> None:
        nonlocal recent, seen
        if not seen:
            text, recent = printable((recent + chunk).decode(errors="replace")), (recent + chunk)[-_REMEMBERED_BYTES:]
            try:  # `re` has no timeout, and the whole daemon would wait for it.
                seen = bool(regex.search(pattern, text, regex.MULTILINE, timeout=_SEARCH_SECONDS))
            except TimeoutError:
                process.output.readers.remove(read)
                process.end(f"printed text that takes too long to search for {pattern!r}; simplify ready.output")

    process.output.readers.append(read)
    return lambda: seen
