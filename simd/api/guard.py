"""Checks the token, and bounds the body, before anything parses a request."""

import asyncio
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simd_client import tokens
from simd_client.units import format_size

MAX_BODY_BYTES = 64 * 10**6
_BODY_STALL_SECONDS = 30.0


def error_response(status: int, code: str, detail: str, **extra: object) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    printable = detail.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": code, "detail": printable, **extra}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, token: str, public: Collection[str]) -> None:
        self._app, self._token, self._public = app, token, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = Headers(scope=scope)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and tokens.matches(given.strip(), self._token):
            scope["state"]["connection"].trust()
            body = await _read_body(headers, receive)
            app = body if isinstance(body, JSONResponse) else self._app
            await app(scope, _replay(body, receive) if isinstance(body, bytes) else receive, send)
        elif scope["path"] in self._public and scope["method"] in ("GET", "HEAD"):
            await self._app(scope, receive, send)
        else:
            detail = f"the token is {'wrong' if given else 'missing'}; run `simd token` on the daemon's host to get it"
            await error_response(401, "unauthorized", detail)(scope, receive, send)


async def _read_body(headers: Headers, receive: Receive) -> bytes | JSONResponse:
    body, more = bytearray(), True
    declared = int(headers.get("content-length", 0))
    while more and max(declared, len(body)) <= MAX_BODY_BYTES:
        try:
            message = await asyncio.wait_for(receive(), _BODY_STALL_SECONDS)
        except asyncio.TimeoutError:
            response = error_response(408, "bad_request", "the request's body stopped arriving")
            response.headers["Connection"] = "close"
            return response
        body += message.get("body", b"")
        more = message.get("more_body", False)
    if max(declared, len(body)) > MAX_BODY_BYTES:
        size = format_size(max(declared, len(body)))
        return error_response(
            413, "too_large", f"a request of {size} is over the limit of {format_size(MAX_BODY_BYTES)}"
        )
    return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay
