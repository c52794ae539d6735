"""Runs the application on uvicorn, inside the daemon's event loop."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from simd.serving.identity import Identity
from simd.serving.rest.connections import ClientConnection
from simd.serving.unauthenticated import Slot, accept_bounded

_HANDSHAKE_SECONDS = 10.0
_TLS_HANDSHAKE = b"\x16"


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The daemon handles them, and stops its parts in order.


class _Acceptor:
    """Accepts for uvicorn, which would hear of a connection only after its TLS handshake."""

    def __init__(self, server: uvicorn.Server, identity: Identity) -> None:
        self._server, self._identity = server, identity
        self._greetings: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> None:
        try:
            await accept_bounded(listener, self._welcome)
        finally:
            for greeting in self._greetings:
                greeting.cancel()

    def _welcome(self, sock: socket.socket, slot: Slot) -> None:
        greeting = asyncio.create_task(self._greet(sock, slot))
        self._greetings.add(greeting)
        greeting.add_done_callback(self._greetings.discard)

    async def _greet(self, sock: socket.socket, slot: Slot) -> None:
        server, tls = self._server, self._identity.tls
        try:
            context = tls.context if tls and await _begins_tls(sock) else None
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: ClientConnection(
                    slot, self._identity, config=server.config, server_state=server.server_state, app_state={}
                ),
                sock,
                ssl=context,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if context else None,
            )
        except (OSError, asyncio.TimeoutError):  # The handshake failed, or took too long.
            slot.release()
            sock.close()


async def _begins_tls(sock: socket.socket) -> bool:
    """Plain text is let in, only to be told to use TLS."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await asyncio.wait_for(readable.wait(), _HANDSHAKE_SECONDS)
    finally:
        loop.remove_reader(sock)
    return sock.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE


@contextlib.asynccontextmanager
async def serve_api(app: ASGIApp, listener: socket.socket, identity: Identity) -> AsyncIterator[None]:
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # It warns of every bad request, from anyone.
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
    )
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.005)
    accepting = asyncio.create_task(_Acceptor(server, identity).accept(listener))
    try:
        yield
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        await _hang_up(server)
        server.should_exit = True
        await serving


async def _hang_up(server: uvicorn.Server) -> None:
    """Lets answers go out first. Uvicorn would wait for peers that are stalled, or that owe TLS a goodbye."""
    if server.server_state.tasks:
        await asyncio.wait(server.server_state.tasks, timeout=0.5)
    for connection in list(server.server_state.connections):
        connection.transport.abort()
    await asyncio.sleep(0)
