"""The FastAPI application, on uvicorn's HTTP protocol, inside the daemon's event loop."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from simd.host.event_loop import until_readable
from simd.serving.identity import Identity
from simd.serving.rest import pages, routes
from simd.serving.rest.connections import ClientConnection
from simd.serving.rest.guard import Guard
from simd.serving.rest.problems import HANDLERS
from simd.serving.unauthenticated import HANDSHAKE_SECONDS, FreeSlot, accepting
from simd.supervision.manager import Manager
from simd_client import __version__

_TLS_HANDSHAKE = b"\x16"


def _create_app(manager: Manager, identity: Identity) -> ASGIApp:
    app = FastAPI(
        title="simd",
        version=__version__,
        description="Starts, shows and ends simulator instances. Stepping them is the gRPC gateway's job.",
        # FastAPI's own pages run scripts from a CDN, which on this origin could read the dashboard's token.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=HANDLERS,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.manager, app.state.identity = manager, identity
    for router in routes.ROUTERS:
        app.include_router(router)
    app.router.routes += pages.ROUTES
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        spec = generate()
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}]
        # Else a viewer makes one up, with every field set.
        spec["components"]["schemas"]["SpawnRequest"]["example"] = {"env": "CartPole-v1", "count": 1}
        return spec

    app.openapi = openapi  # type: ignore[method-assign]
    return Guard(app, identity, manager.refusals)


async def _hand_over(
    config: uvicorn.Config, state: ServerState, identity: Identity, sock: socket.socket, free_slot: FreeSlot
) -> None:
    """The daemon accepts for uvicorn, which would hear of a connection only after its TLS handshake."""
    try:
        context = None
        if identity.tls:  # Plain text is let in, only to be told to use TLS.
            await asyncio.wait_for(until_readable(sock), HANDSHAKE_SECONDS)
            context = identity.tls.context if sock.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE else None
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: ClientConnection(config, state, identity, free_slot),
            sock,
            ssl=context,
            ssl_handshake_timeout=HANDSHAKE_SECONDS if context else None,
        )
    except (OSError, asyncio.TimeoutError):  # The handshake failed, or took too long.
        free_slot()
        sock.close()


@contextlib.asynccontextmanager
async def serve_api(manager: Manager, identity: Identity, listener: socket.socket) -> AsyncIterator[None]:
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # It warns of every bad request, from anyone.
    app, state = _create_app(manager, identity), ServerState()
    config = uvicorn.Config(
        app, http="h11", ws="none", lifespan="off", log_config=None, access_log=False, proxy_headers=False
    )
    config.load()
    try:
        async with accepting(listener, functools.partial(_hand_over, config, state, identity)):
            yield
    finally:
        if state.tasks:  # Answers go out first, but no peer is waited for that has stalled, or has yet to close TLS.
            await asyncio.wait(state.tasks, timeout=0.5)
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=1)
