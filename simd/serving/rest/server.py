"""Runs the application on uvicorn, inside the daemon's event loop."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp

from simd.config.models import Server
from simd.errors import SetupError
from simd.serving.identity import Identity
from simd.serving.rest.connections import ClientConnection
from simd.serving.strangers import Pass, accept_strangers

_HANDSHAKE_SECONDS = 10.0


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The daemon handles them, and stops its parts in order.


class _Door:
    """Accepts for uvicorn, which would hear of a connection only after its TLS handshake."""

    def __init__(self, server: uvicorn.Server, tls: ssl.SSLContext | None, identity: Identity) -> None:
        self._server, self._tls, self._identity = server, tls, identity
        self._greetings: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> None:
        try:
            await accept_strangers(listener, self._welcome)
        finally:
            for greeting in self._greetings:
                greeting.cancel()

    def _welcome(self, sock: socket.socket, visitor: Pass) -> None:
        greeting = asyncio.create_task(self._greet(sock, visitor))
        self._greetings.add(greeting)
        greeting.add_done_callback(self._greetings.discard)

    async def _greet(self, sock: socket.socket, visitor: Pass) -> None:
        server = self._server
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: ClientConnection(
                    visitor, self._identity, config=server.config, server_state=server.server_state, app_state={}
                ),
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if self._tls else None,
            )
        except OSError:  # The handshake failed, or took too long.
            visitor.hand_in()


def _tls_context(settings: Server) -> ssl.SSLContext | None:
    certificate, key = settings.tls_certificate, settings.tls_key
    if certificate is None:
        if key:
            raise SetupError("server.tls_key is set, but server.tls_certificate is not")
        return None

    def no_passphrase() -> NoReturn:
        raise SetupError(f"the TLS key in {key or certificate} has a passphrase; remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        for path in filter(None, (certificate, key)):
            path.read_bytes()  # OpenSSL would not say which file it cannot read.
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError as error:
        cause = "the key is another certificate's" if "MISMATCH" in (error.reason or "") else "both must be in PEM form"
        where = f"server.tls_key {key}" if key else "the key in that file (server.tls_key is not set)"
        raise SetupError(f"cannot use server.tls_certificate {certificate} with {where}: {cause}") from None
    except OSError as error:
        raise SetupError(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    return context


@contextlib.asynccontextmanager
async def serve_api(app: ASGIApp, listener: socket.socket, settings: Server, identity: Identity) -> AsyncIterator[None]:
    tls = _tls_context(settings)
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
    accepting = asyncio.create_task(_Door(server, tls, identity).accept(listener))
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
