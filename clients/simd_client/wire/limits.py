"""Bounds on a value. proto/simd.proto states them too."""

from __future__ import annotations

from simd_client.errors import MessageTooLarge
from simd_client.text.units import format_size

MAX_DEPTH = 50
MAX_NODES = 2**20
MAX_LAYOUT_BYTES = 4 * 2**20
MAX_FILLED_BYTES = 256 * 2**20
DEFAULT_MESSAGE_BYTES = 256 * 10**6

# What a gRPC message may hold beyond its values: ids, numbers and framing.
ENVELOPE_BYTES = 2**20


def too_large(size: int, limit: int) -> MessageTooLarge:
    return MessageTooLarge(
        f"a message of {format_size(size)} is over the limit of {format_size(limit)}; "
        "raise server.max_message_size in the daemon's config"
    )
