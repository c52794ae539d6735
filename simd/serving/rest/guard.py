"""Checks the token, and bounds the body, before anything parses a request."""

import asyncio
import codecs
import functools
import math
from collections import Counter
from email.utils import formatdate

import pydantic_core
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simd.errors import Invalid, Refusal, Stalled, TooLarge
from simd.serving.identity import Identity
from simd.serving.rest import pages
from simd.serving.rest.problems import error_response
from simd_client.daemons import tokens
from simd_client.text import format_size
from simd_client.wire.limits import MAX_DEPTH, MAX_NODES

MAX_BODY_BYTES = 64 * 10**6
_MOST_KEYS = 2**17
_MOST_FIELDS = 100
_MOST_ENTRIES = 10_000
_STALL_SECONDS = 30.0
_TOO_DEEP = f"the body: nested more than {MAX_DEPTH} levels deep"
_PUBLIC_PATHS = frozenset({"/healthz", "/openapi.json", *(route.path for route in pages.ROUTES)})
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-store"}


class Guard:
    def __init__(self, app: ASGIApp, identity: Identity, refusals: Counter[str]) -> None:
        self._app, self._identity, self._refusals = app, identity, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # Uvicorn still knows to leave the body out.
        send = functools.partial(_send_with_headers, send, scope["path"])
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if self._identity.tls and scope["scheme"] != "https":
            detail = "this daemon speaks only TLS. Write https://, or upgrade simd-client, which needs no scheme"
            await error_response(426, "tls_required", detail)(scope, receive, send)
        elif scheme.lower() == "bearer" and tokens.matches(given.strip(), self._identity.token):
            scope["state"]["connection"].trust()
            await self._serve(scope, receive, send)
        elif scope["path"] in _PUBLIC_PATHS and scope["method"] == "GET":
            await self._app(scope, receive, send)
        else:
            self._refusals["unauthorized"] += 1
            detail = f"the token is {'wrong' if given else 'missing'}; run `simd token` on the daemon's host to get it"
            await error_response(401, "unauthorized", detail)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_json_body(Headers(scope=scope), receive)
        except ClientDisconnect:
            return
        except Refusal as refusal:
            await error_response(refusal.status, refusal.code, str(refusal))(scope, receive, send)
            return
        # Whatever it was labelled: `curl -d` says that it sends a form.
        MutableHeaders(scope=scope)["Content-Type"] = "application/json"
        await self._app(scope, _replay(body, receive), send)


async def _send_with_headers(send: Send, path: str, message: Message) -> None:
    if message["type"] == "http.response.start":
        own = {"Content-Security-Policy": pages.content_policy(path), "Date": formatdate(usegmt=True)}
        MutableHeaders(scope=message).update(_HEADERS | own)
    await send(message)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


async def read_json_body(headers: Headers, receive: Receive) -> bytes:
    """Empty, or else sound JSON."""
    received, more = bytearray(), True
    _check_size(int(headers.get("content-length", 0)))
    while more:
        try:
            message = await asyncio.wait_for(receive(), _STALL_SECONDS)
        except asyncio.TimeoutError:
            raise Stalled("the request's body stopped arriving") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        received += message.get("body", b"")
        more = message.get("more_body", False)
        _check_size(len(received))
    body = bytes(received).removeprefix(codecs.BOM_UTF8)
    if body:
        _check_json(body)
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLarge(f"a request of {format_size(size)} is over the limit of {format_size(MAX_BODY_BYTES)}")


def _check_json(body: bytes) -> None:
    """Refuses what would cost too much to parse, or could not be shown again as JSON."""
    # Counted before parsing, which takes some thirty times the memory for a body of tiny values.
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_NODES:
        raise TooLarge(f"the body has over {MAX_NODES:,} values; send large arrays in packed_kwargs")
    if body.count(b":") > _MOST_KEYS:
        raise TooLarge(f"the body has over {_MOST_KEYS:,} keys; send large mappings in packed_kwargs")
    try:
        level = [pydantic_core.from_json(body)]
    except ValueError as error:
        if "recursion" in str(error):
            raise Invalid(_TOO_DEEP) from None
        raise Invalid(f"the body: not valid JSON in UTF-8: {error}") from None
    _check_width(level[0])
    if isinstance(level[0], dict):
        each = level[0].get("each")
        for part in (level[0].get("code"), *(each if isinstance(each, list) else ())):
            _check_width(part)
    for _ in range(MAX_DEPTH + 1):
        if any(type(value) is float and not math.isfinite(value) for value in level):
            raise Invalid("the body: JSON has no NaN or infinity; send such values in packed_kwargs")
        containers = (value for value in level if isinstance(value, dict | list))
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
    if level:
        raise Invalid(_TOO_DEEP)


def _check_width(request: object) -> None:
    """Validation builds an error of over a kilobyte for each bad field, and for each bad entry of one."""
    if not isinstance(request, dict):
        return
    if len(request) > _MOST_FIELDS:
        raise TooLarge(f'the body has {len(request):,} fields, and the limit is {_MOST_FIELDS}; use "kwargs"')
    for name, value in request.items():
        if isinstance(value, dict | list) and len(value) > _MOST_ENTRIES:
            raise TooLarge(f"{name[:80]}: {len(value):,} entries are over the limit of {_MOST_ENTRIES:,}")
