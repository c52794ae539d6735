"""Bounds on a value, which proto/simd.proto states too, and on what is cached of its layout."""

from __future__ import annotations

from typing import Dict, TypeVar

from simd_client.errors import MessageTooLarge
from simd_client.text import format_size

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


_K = TypeVar("_K")
_V = TypeVar("_V")
_BUDGET_BYTES, _LEAST_BYTES = 4 * 2**20, 1024


class LayoutCache(Dict[_K, _V]):
    """Bounded by the size of its layouts, not by their number, so that an info of 10,000 keys is kept too."""

    _held = 0

    def keep(self, key: _K, value: _V, layout: bytes) -> _V:
        self._held += max(len(layout), _LEAST_BYTES)
        if self._held > _BUDGET_BYTES:
            self.clear()
            self._held = len(layout)
        self[key] = value
        return value
