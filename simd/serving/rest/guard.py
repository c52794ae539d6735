"""Checks the token, and bounds the body, before anything parses a request."""

import asyncio
import codecs
import math
from collections import Counter
from email.utils import formatdate

import pydantic_core
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simd.errors import Invalid, Refusal, TooLarge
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
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = {"Content-Security-Policy": pages.content_policy(scope["path"]), "Date": formatdate(usegmt=True)}
                MutableHeaders(scope=message).update(_HEADERS | own)
            await send(message)

        if scope["method"] == "HEAD":
            scope = {**scope, "method": "GET"}  # Uvicorn still knows to leave the body out.
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        answer = self._app
        if self._identity.tls and scope["scheme"] != "https":
            detail = "this daemon speaks only TLS. Write https://, or upgrade simd-client, which needs no scheme"
            answer = error_response(426, "tls_required", detail)
        elif scheme.lower() == "bearer" and tokens.matches(given.strip(), self._identity.token):
            scope["state"]["connection"].trust()
            # Whatever it was labelled: `curl -d` says that it sends a form.
            MutableHeaders(scope=scope)["Content-Type"] = "application/json"
            try:
                receive = await _with_checked_body(scope, receive)
            except ClientDisconnect:
                return
            except asyncio.TimeoutError:
                answer = error_response(408, "bad_request", "the request's body stopped arriving")
            except Refusal as refusal:
                answer = error_response(refusal.status, refusal.code, str(refusal))
        elif scope["path"] not in _PUBLIC_PATHS or scope["method"] != "GET":
            self._refusals["unauthorized"] += 1
            detail = f"the token is {'wrong' if given else 'missing'}; run `simd token` on the daemon's host to get it"
            answer = error_response(401, "unauthorized", detail)
        await answer(scope, receive, send_with_headers)


async def _with_checked_body(scope: Scope, receive: Receive) -> Receive:
    """Reads the body, which must be empty or sound JSON. The result gives it again."""
    request, received = Request(scope, lambda: asyncio.wait_for(receive(), _STALL_SECONDS)), bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        received += chunk
        _check_size(len(received))
    if body := bytes(received).removeprefix(codecs.BOM_UTF8):
        _check_json(body)
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return replay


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
