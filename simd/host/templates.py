"""The daemon's side of templates (simd/worker/bootstrap/template.py): one per interpreter and environment."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence

from simd.host import children
from simd.host.control_socket import ControlSocket, socket_pair
from simd.host.logs import Log, OutputPipe

logger = logging.getLogger(__name__)

# A template shares pages with its workers even after it has ended, and an old one misses upgraded packages.
IDLE_SECONDS = 60.0
_IMPORT_SECONDS = 60.0


class Template:
    def __init__(self, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._usable: asyncio.Future[bool] = self._loop.create_future()
        self._output = OutputPipe(Log())
        ours, theirs = socket_pair()
        with theirs:
            self._child = children.spawn(
                [*argv, str(theirs.fileno())],
                env=environ,
                cwd="/",
                pass_fds=[theirs.fileno()],
                stdout=self._output.write_fd,
                stderr=self._output.write_fd,
                start_new_session=True,
            )
        os.close(self._output.write_fd)
        self.pid = self._child.pid
        self.control_socket = ControlSocket(ours, lambda _: self._usable.set_result(True), self._on_close)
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

    async def get(self, argv: Sequence[str], environ: Mapping[str, str]) -> Template | None:
        key = (tuple(argv), frozenset(environ.items()))
        if key not in self._templates or self._templates[key].crashed:
            self._templates[key] = Template(argv, environ)
        template = self._templates[key]
        return template if await template.usable() else None

    def retire_idle(self) -> None:
        now = asyncio.get_running_loop().time()
        for key, template in list(self._templates.items()):
            if now - template.last_used > IDLE_SECONDS:
                self._templates.pop(key).control_socket.close()

    async def close(self) -> None:
        while self._templates:
            template = self._templates.popitem()[1]
            template.control_socket.close()
            if template.ended:
                await template.ended
