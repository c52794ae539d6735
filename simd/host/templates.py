"""The daemon's side of templates (simd/worker/bootstrap/template.py): one per interpreter and environment."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterable, Mapping

from simd.host import process, worker_code
from simd.host.event_loop import ControlSocket, Tasks
from simd.host.logs import Log
from simd_client.wire.control import Message

logger = logging.getLogger(__name__)

# A template shares pages with its workers even after it has ended.
IDLE_SECONDS = 60.0
_IMPORT_SECONDS = 60.0

Stamps = dict[str, list[int] | None]
"""To tell whether files are still those that a process read.

A missing file has an empty stamp, and one that may have been read in another state has None.
"""


def take_stamps(paths: Iterable[str], read_since_ns: int) -> Stamps:
    found = {path: _stamp(path) for path in paths}
    # A time in the future is a file server's clock, and no sign of a change.
    meanwhile = range(read_since_ns, time.time_ns())
    return {path: None if stamp and stamp[0] in meanwhile else stamp for path, stamp in found.items()}


def are_unchanged(stamps: Stamps) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> list[int]:
    try:
        found = os.stat(path)
    except OSError:
        return []
    # Installers can set the time of modification, but not this one.
    return [found.st_ctime_ns, found.st_ino, found.st_size]


class Template:
    def __init__(self, python: str, environ: Mapping[str, str], reaping: Tasks) -> None:
        self._loop, self._reaping = asyncio.get_running_loop(), reaping
        self._usable: asyncio.Future[bool] = self._loop.create_future()
        self._began_ns = time.time_ns()
        self.loaded: Stamps = {}
        self._output, ours, theirs = process.open_output_and_socket(Log())
        with theirs, open(self._output.write_fd, "wb"), contextlib.ExitStack() as unless_started:
            unless_started.callback(self._output.close)
            unless_started.enter_context(ours)
            self._child = process.spawn(
                [*worker_code.boot_command(python, "simd.worker.bootstrap.template"), str(theirs.fileno())],
                env=environ,
                cwd="/",
                pass_fds=[theirs.fileno()],
                stdout=self._output.write_fd,
                stderr=self._output.write_fd,
                start_new_session=True,
            )
            unless_started.pop_all()
        self.control_socket = ControlSocket(ours, self._on_ready, self._on_close)
        self.last_used = self._loop.time()

    async def usable(self) -> bool:
        self.last_used = self._loop.time()
        await asyncio.wait([self._usable], timeout=_IMPORT_SECONDS)
        if not self._usable.done():
            self.control_socket.close()
        return not self.control_socket.closed

    @property
    def is_spent(self) -> bool:
        """It has ended, but it worked once, so another is worth a try."""
        return self.control_socket.closed and self._usable.result()

    def _on_ready(self, message: Message) -> None:
        self.loaded = take_stamps(message["files"], self._began_ns)
        self._usable.set_result(True)

    def _on_close(self) -> None:
        self._output.close()
        if not self._usable.done():
            self._usable.set_result(False)
            logger.info("workers start without a template: %s", self._output.own.tail(lines=1) or "it ended")
        self._child.kill()
        self._reaping.start(process.reap(self._child.pid, self._child))


class Templates:
    def __init__(self) -> None:
        self._templates: dict[object, Template] = {}
        self._reaping = Tasks()

    async def get(self, python: str, environ: Mapping[str, str]) -> Template | None:
        """One that holds what is installed now. None means that the worker must start afresh."""
        key = (python, frozenset(environ.items()))
        for _ in range(2):  # If the second is out of date too, an install is under way.
            if key not in self._templates or self._templates[key].is_spent:
                self._templates[key] = Template(python, environ, self._reaping)
            template = self._templates[key]
            if not await template.usable():
                return None
            if are_unchanged(template.loaded):
                return template
            template.control_socket.close()
        return None

    def retire_idle(self) -> None:
        now = asyncio.get_running_loop().time()
        for key, template in list(self._templates.items()):
            if now - template.last_used > IDLE_SECONDS:
                self._templates.pop(key).control_socket.close()

    async def close(self) -> None:
        for template in self._templates.values():
            template.control_socket.close()
        await asyncio.gather(*self._reaping)
