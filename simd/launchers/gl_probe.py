"""Runs the GL probe (simd/worker/bootstrap/probe.py), and remembers each answer until a file behind it changes."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simd.host import stamps
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.templates import Templates
from simd.launchers.context import boot_command
from simd_client.version import __version__

Answer = dict[str, Any]

_FORMAT_VERSION = 1
_PROBE_SECONDS = 60.0
_CARD_NODES = ("/dev/dri", "/dev/nvidiactl", "/dev/dxg")
# A driver that was not there to be loaded shows up in these.
_DRIVER_INDEXES = ("/etc/ld.so.cache", "/etc/glvnd/egl_vendor.d", "/usr/share/glvnd/egl_vendor.d")
# What Python, the dynamic linker, MuJoCo and the GL drivers read.
_BEARS_ON_GL = re.compile(r"GL|MESA|GALLIUM|DRI|DISPLAY|MUJOCO|^(PYTHON|LD_|LP_|DRAW_|VK_|CUDA|_*NV|HOME$)")


@dataclass(frozen=True)
class _Record:
    answer: Answer
    files: stamps.Stamps
    time: float


_records: dict[object, asyncio.Task[_Record]] = {}


@dataclass(frozen=True)
class Prober:
    python: str
    code_folder: Path
    templates: Templates | None = None
    afresh: bool = False
    """Takes no earlier daemon's word."""
    failure_seconds: float = 600.0
    """How long a failure stands though no file changes. The card may have been full."""

    async def draw(self, environ: Mapping[str, str]) -> Answer:
        return await self._ask("draw", environ)

    async def list_devices(self, environ: Mapping[str, str]) -> Answer:
        return await self._ask("devices", environ)

    async def _ask(self, question: str, environ: Mapping[str, str]) -> Answer:
        key = (self.python, question, frozenset(environ.items()))
        task = _records.get(key)
        if task is None or (task.done() and not self._stands(task)):
            task = _records[key] = asyncio.create_task(self._find_out(question, environ))
        return (await asyncio.shield(task)).answer

    def _stands(self, task: asyncio.Task[_Record]) -> bool:
        if task.cancelled() or task.exception():
            return False
        record = task.result()
        expired = "problem" in record.answer and time.monotonic() - record.time > self.failure_seconds
        return not expired and stamps.hold(record.files)

    async def _find_out(self, question: str, environ: Mapping[str, str]) -> _Record:
        # No file tells whether a card works today, so only a host without one keeps answers on disk.
        note = None if self.afresh or any(map(os.path.exists, _CARD_NODES)) else self._note(environ)
        if note and question == "draw":
            with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
                record = _Record(**json.loads(note.read_text()), time=time.monotonic())
                if stamps.hold(record.files):
                    return record
        record = await self._run(question, environ)
        if note and "renderer" in record.answer:
            _keep(note, record)
        return record

    def _note(self, environ: Mapping[str, str]) -> Path:
        # A seccomp filter can forbid the software renderer its compiler.
        confinement = re.findall(r"^(?:Uid|Seccomp\w*):.*", Path("/proc/self/status").read_text(), re.MULTILINE)
        variables = sorted(item for item in environ.items() if _BEARS_ON_GL.search(item[0]))
        key = json.dumps([__version__, tuple(os.uname()), self.python, confinement, variables])
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        return Path(environ["XDG_CACHE_HOME"], f"simd/gl-{_FORMAT_VERSION}", name)

    async def _run(self, question: str, environ: Mapping[str, str]) -> _Record:
        template, began_ns = None, time.time_ns()
        if self.templates and question == "draw":  # If this backend works, the workers come from the same one.
            argv = boot_command(self.python, self.code_folder, "simd.worker.bootstrap.template")
            template = await self.templates.get(argv, environ)
        argv, log = [*boot_command(self.python, self.code_folder, "simd.worker.bootstrap.probe"), question], Log(2**20)
        process = Process(Command("", argv, environ, Path("/")), log)
        try:
            if template:
                process.fork_from(template.control_socket.send)
            else:
                process.execute()
            finished = await process.wait(_PROBE_SECONDS)
        finally:
            await process.stop()
        if template and not process.pid:  # The template ended first, which says nothing about GL.
            return await Prober(self.python, self.code_folder)._run(question, environ)
        match = re.search(r"^simd-probe (.*)$", log.text(), re.MULTILINE)
        ending = process.exited.result() if finished else f"hung for {_PROBE_SECONDS:g} s"
        answer: Answer = json.loads(match[1]) if match else {"problem": f"the test render {ending}: {log.tail(0, 1)}"}
        files = stamps.take([*answer.pop("files", ()), *_CARD_NODES, *_DRIVER_INDEXES], began_ns)
        return _Record(answer, {**files, **(template.loaded if template else {})}, time.monotonic())


def _keep(note: Path, record: _Record) -> None:
    with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
        note.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=note.parent, delete=False) as draft:
            json.dump({"answer": record.answer, "files": record.files}, draft)
        os.replace(draft.name, note)
