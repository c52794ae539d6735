"""Runs the application on uvicorn, inside the daemon's event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import ASGIApp

from simd.api.connections import Connection
from simd.config.models import Server
from simd.errors import SetupError


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The daemon handles them, and stops its parts in order.


@contextlib.asynccontextmanager
async def serve_api(app: ASGIApp, listener: socket.socket, settings: Server) -> AsyncIterator[None]:
    certificate, key = settings.tls_certificate, settings.tls_key
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=certificate and str(certificate),
        ssl_keyfile=key and str(key),
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise SetupError(
            f"cannot use server.tls_certificate {certificate} with key {key or certificate}: {error}"
        ) from None
    server = _Uvicorn(config)
    serving = asyncio.create_task(server.serve([listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.005)
    try:
        yield
    finally:
        server.should_exit = True
        await serving
