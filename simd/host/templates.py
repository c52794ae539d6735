"""The daemon's side of templates (simd/worker/bootstrap/template.py): one per interpreter and environment."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from simd.host import children, stamps
from simd.host.control_socket import ControlSocket
from simd.host.logs import Log
from simd.host.process import open_lines
from simd_client.wire.control import Message

logger = logging.getLogger(__name__)

# A template shares pages with its workers even after it has ended.
IDLE_SECONDS = 60.0
_IMPORT_SECONDS = 60.0


class Template:
    def __init__(self, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._usable: asyncio.Future[bool] = self._loop.create_future()
        self._began_ns = time.time_ns()
        self.loaded: stamps.Stamps = {}
        self._output, ours, theirs = open_lines(Log())
        with theirs, open(self._output.write_fd, "wb"), contextlib.ExitStack() as unless_started:
            unless_started.callback(self._output.close)
            unless_started.enter_context(ours)
            self._child = children.spawn(
                [*argv, str(theirs.fileno())],
                env=environ,
                cwd="/",
                pass_fds=[theirs.fileno()],
                stdout=self._output.write_fd,
                stderr=self._output.write_fd,
                start_new_session=True,
            )
            unless_started.pop_all()
        self.pid = self._child.pid
        self.control_socket = ControlSocket(ours, self._on_ready, self._on_close)
        self.ended: asyncio.Task[None] | None = None
        self.last_used = self._loop.time()

    async def usable(self) -> bool:
        self.last_used = self._loop.time()
        await asyncio.wait([self._usable], timeout=_IMPORT_SECONDS)
        if not self._usable.done():
            self.control_socket.close()
        return not self.control_socket.closed

    @property
    def crashed(self) -> bool:
        """It worked once, so another is worth a try."""
        return self.control_socket.closed and self._usable.result()

    def _on_ready(self, message: Message) -> None:
        self.loaded = stamps.take(message["files"], self._began_ns)
        self._usable.set_result(True)

    def _on_close(self) -> None:
        self._output.close()
        if not self._usable.done():
            self._usable.set_result(False)
            logger.info("workers start without a template: %s", self._output.own.tail(lines=1) or "it ended")
        self._child.kill()
        self.ended = self._loop.create_task(children.reap(self.pid, self._child))


class Templates:
    def __init__(self) -> None:
        self._templates: dict[object, Template] = {}
        self._ending: set[asyncio.Task[None]] = set()

    async def get(self, argv: Sequence[str], environ: Mapping[str, str]) -> Template | None:
        """One that holds what is installed now. None means that the worker must start afresh."""
        key = (tuple(argv), frozenset(environ.items()))
        for _ in range(2):  # If the second is out of date too, an install is under way.
            if key not in self._templates or self._templates[key].crashed:
                self._templates[key] = Template(argv, environ)
            template = self._templates[key]
            if not await template.usable():
                return None
            if stamps.hold(template.loaded):
                return template
            if self._templates.get(key) is template:
                self._retire(key)
        return None

    def retire_idle(self) -> None:
        now = asyncio.get_running_loop().time()
        for key, template in list(self._templates.items()):
            if now - template.last_used > IDLE_SECONDS:
                self._retire(key)

    def _retire(self, key: object) -> None:
        template = self._templates.pop(key)
        template.control_socket.close()
        if template.ended:
            self._ending.add(template.ended)
            template.ended.add_done_callback(self._ending.discard)

    async def close(self) -> None:
        for key in list(self._templates):
            self._retire(key)
        await asyncio.gather(*self._ending)
