"""Values as text, for JSON messages that must keep their exact types."""

from __future__ import annotations

import base64
import binascii
from typing import Any, Callable

from google.protobuf.message import DecodeError

from simd_client.wire.decoding import Malformed, decode, plan_for
from simd_client.wire.encoding import encode
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.simd_pb2 import Value


def to_base64(value: Any, lenient: bool = False, permission: Permission = PLAIN) -> str:
    layout, data = encode(value, lenient, permission)
    return base64.b64encode(Value(layout=layout, data=data).SerializeToString()).decode()


def from_base64(text: str, permission: Permission = PLAIN, need: Callable[[str], object] = str) -> Any:
    """`need` is first told the module of each class that the value names."""
    try:
        value = Value.FromString(base64.b64decode(text, validate=True))
    except (binascii.Error, DecodeError) as error:
        raise Malformed(f"not a base64 Value: {error}") from None
    for module in plan_for(value.layout, permission).modules:
        need(module)
    return decode(value.layout, value.data, permission)
