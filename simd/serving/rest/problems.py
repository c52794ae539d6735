"""The one form that errors take."""

import difflib
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from simd.errors import Refusal
from simd.host.logs import excerpt
from simd.supervision.spawn_request import SpawnRequest

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 426: {"Connection": "close"}}
_MEANINGS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The daemon is restricted, and its config does not allow this.",
    404: "Nothing has that id.",
    409: "Not possible in the present state, or the id prefix fits several instances.",
    413: "The body is too large.",
    422: "A field is invalid, or an env that was to start could not.",
    429: "The host has no room.",
    503: "The daemon is stopping.",
}


class Problem(BaseModel):
    error: str = Field(description="A code for programs, such as `no_capacity`.")
    detail: str
    exception: dict[str, Any] | None = Field(None, description="`types` and `traceback`, if the env raised.")
    retries: int | None = Field(None, description="How often a failed start would be tried again after a crash.")
    batch_size: int | None = Field(None, description="The env is `batched`, and a process may hold so many envs.")


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI spec."""
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def error_response(status: int, code: str, detail: str, **extra: object) -> JSONResponse:
    return JSONResponse({"error": code, "detail": excerpt(detail), **extra}, status, _HEADERS.get(status))


async def _refused(request: Request, error: Refusal) -> Response:
    details = {name: value for name, value in error.details.items() if value}
    if raised := details.get("exception"):
        details["exception"] = {
            "types": [excerpt(name, 200) for name in raised["types"]],
            "traceback": excerpt(raised["traceback"]),
            **({"pickled": raised["pickled"]} if "pickled" in raised else {}),
        }
    return error_response(error.status, error.code, str(error), **details)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    causes = []
    for detail in error.errors()[:10]:
        where = ".".join(str(part)[:80] for part in detail["loc"][1:8]) or "the body"
        cause = str(detail["ctx"]["error"] if detail["type"] == "value_error" else detail["msg"])
        if detail["type"] == "extra_forbidden":
            near = difflib.get_close_matches(where, SpawnRequest.model_fields, n=1)
            cause = f"did you mean {near[0]!r}?" if near else 'env arguments go in "kwargs"'
            cause = f"unknown field; {cause}"
        elif where == "the body" and detail["type"] != "value_error":
            cause = 'send a JSON object, such as {"env": "HalfCheetah-v5"}'
        elif where == "env" and detail["type"] == "string_pattern_mismatch":
            cause = "a name has 1 to 200 characters, and no control characters"
        causes.append(f"{where}: {excerpt(cause, 300)}")
    return error_response(422, "invalid", "; ".join(causes))


async def _http_error(request: Request, error: HTTPException) -> Response:
    code, detail = "bad_request", error.detail
    if error.status_code in (404, 405):
        code = "not_found" if error.status_code == 404 else code
        detail = f"there is no route {request.method} {request.scope['path'][:200]}; /docs lists the routes"
    response = error_response(error.status_code, code, detail)
    response.headers.update(error.headers or {})
    return response


async def _bug(request: Request, error: Exception) -> Response:
    return error_response(500, "internal", "the daemon met a fault of its own; its log has the traceback")


HANDLERS: Any = {Refusal: _refused, RequestValidationError: _invalid, HTTPException: _http_error, Exception: _bug}
