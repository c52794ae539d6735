"""An env's keyword arguments in a spawn request: as JSON where that keeps them as they are, and else encoded."""

from __future__ import annotations

import math
import os
import pathlib
from typing import Any

from simd_client.wire.encoding import to_base64
from simd_client.wire.objects import PLAIN, Permission


def for_request(kwargs: dict[str, Any], permission: Permission = PLAIN) -> dict[str, Any]:
    plain, packed = {}, {}
    for name, value in kwargs.items():
        if isinstance(value, os.PathLike) and not isinstance(value, pathlib.PurePath):
            value = os.fspath(value)
        if survives_json(value):
            plain[name] = value
            continue
        try:
            packed[name] = to_base64(value, False, permission)
        except (TypeError, ValueError) as error:
            raise type(error)(f"keyword {name!r}: {error}") from None
    return {"kwargs": plain, "packed_kwargs": packed}


def survives_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is list:
        return depth < 8 and all(survives_json(item, depth + 1) for item in value)
    if kind is dict:
        return depth < 8 and all(type(k) is str and survives_json(v, depth + 1) for k, v in value.items())
    if kind is float:
        return math.isfinite(value)
    return value is None or kind is bool or (kind is int and abs(value) < 2**53) or (kind is str and value.isascii())
