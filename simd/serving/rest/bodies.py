"""Reads a request's body, and refuses what would cost too much to parse or could not be shown again as JSON."""

import asyncio
import codecs
import math

import pydantic_core
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from simd.errors import Invalid, Refusal
from simd.serving.rest.problems import TooLarge
from simd_client.text.units import format_size
from simd_client.wire.limits import MAX_DEPTH, MAX_NODES

MAX_BODY_BYTES = 64 * 10**6
_MOST_KEYS = 2**17
_MOST_FIELDS = 100
_MOST_ENTRIES = 10_000
_STALL_SECONDS = 30.0


class Stalled(Refusal):
    status = 408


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
    # Counted before parsing, which takes some thirty times the memory for a body of tiny values.
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_NODES:
        raise TooLarge(f"the body has over {MAX_NODES:,} values; send large arrays in packed_kwargs")
    if body.count(b":") > _MOST_KEYS:
        raise TooLarge(f"the body has over {_MOST_KEYS:,} keys; send large mappings in packed_kwargs")
    try:
        level = [pydantic_core.from_json(body)]
    except ValueError as error:
        if "recursion" in str(error):
            raise _too_deep() from None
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
        raise _too_deep()


def _check_width(request: object) -> None:
    """Validation builds an error of over a kilobyte for each bad field, and for each bad entry of one."""
    if not isinstance(request, dict):
        return
    if len(request) > _MOST_FIELDS:
        raise TooLarge(f'the body has {len(request):,} fields, and the limit is {_MOST_FIELDS}; use "kwargs"')
    for name, value in request.items():
        if isinstance(value, dict | list) and len(value) > _MOST_ENTRIES:
            raise TooLarge(f"{name[:80]}: {len(value):,} entries are over the limit of {_MOST_ENTRIES:,}")


def _too_deep() -> Invalid:
    return Invalid(f"the body: nested more than {MAX_DEPTH} levels deep")
