"""The FastAPI application, and the one form that its errors take."""

import difflib
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp

from simd.api import host_routes, instance_routes
from simd.api.guard import Guard, error_response
from simd.blueprint import SpawnRequest
from simd.errors import Refusal, SpawnFailed
from simd.identity import Identity
from simd.manager import Manager
from simd_client import __version__

PUBLIC_PATHS = frozenset({"/healthz", "/docs", "/openapi.json"})


def create_app(manager: Manager, identity: Identity) -> ASGIApp:
    app = FastAPI(title="simd", version=__version__, redoc_url=None)
    app.state.manager, app.state.identity = manager, identity
    app.include_router(host_routes.router)
    app.include_router(instance_routes.router)
    app.exception_handler(Refusal)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)
    app.exception_handler(HTTPException)(_http_error)
    _declare_token(app)
    return Guard(app, identity.token, PUBLIC_PATHS)


def _declare_token(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        spec = generate()
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}]
        return spec

    app.openapi = openapi  # type: ignore[method-assign]


async def _refused(request: Request, error: Refusal) -> Response:
    raised = error.exception if isinstance(error, SpawnFailed) else None
    extra = {"exception": {"types": raised["types"], "traceback": raised["traceback"]}} if raised else {}
    return error_response(error.status, error.code, str(error), **extra)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    causes = []
    for detail in error.errors()[:10]:
        where = ".".join(str(part)[:80] for part in detail["loc"][1:8]) or "the body"
        cause = detail["msg"].removeprefix("Value error, ")[:300]
        if detail["type"] == "extra_forbidden":
            near = difflib.get_close_matches(where, SpawnRequest.model_fields, n=1)
            cause = (
                f"unknown field; did you mean {near[0]!r}?" if near else 'unknown field; env arguments go in "kwargs"'
            )
        elif detail["type"] == "json_invalid":
            where, cause = "the body", f"not valid JSON, at character {detail['loc'][-1]}"
        elif where == "the body":
            cause = "send a JSON object, with Content-Type: application/json"
        causes.append(f"{where}: {cause}")
    return error_response(422, "invalid", "; ".join(causes))


async def _http_error(request: Request, error: HTTPException) -> Response:
    response = error_response(
        error.status_code, "not_found" if error.status_code == 404 else "bad_request", error.detail
    )
    response.headers.update(error.headers or {})
    return response
