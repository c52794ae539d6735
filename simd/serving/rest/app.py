"""The FastAPI application."""

from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from simd.serving.identity import Identity
from simd.serving.rest import event_routes, host_routes, instance_routes, pages
from simd.serving.rest.guard import Guard
from simd.serving.rest.problems import handle_errors
from simd.supervision.manager import Manager
from simd_client import __version__

PUBLIC_PATHS = frozenset({"/healthz", "/openapi.json", *pages.PATHS})


def create_app(manager: Manager, identity: Identity) -> ASGIApp:
    app = FastAPI(
        title="simd",
        version=__version__,
        description="Starts, shows and ends simulator instances. Stepping them is the gRPC gateway's job.",
        # FastAPI's own pages run scripts from a CDN, which on this origin could read the dashboard's token.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.manager, app.state.identity = manager, identity
    for router in (host_routes.router, instance_routes.router, event_routes.router, pages.router()):
        app.include_router(router)
    handle_errors(app)
    _declare_token(app)
    return Guard(app, identity, PUBLIC_PATHS, manager.refusals)


def _declare_token(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        spec = generate()
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}]
        # Else a viewer makes one up, with every field set.
        spec["components"]["schemas"]["SpawnRequest"]["example"] = {"env": "CartPole-v1", "count": 1}
        return spec

    app.openapi = openapi  # type: ignore[method-assign]
