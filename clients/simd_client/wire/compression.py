"""Lossless compression of large rows, with lz4, which either side may lack."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from simd_client.wire.decoding import Malformed
from simd_client.wire.encoding import Buffer
from simd_client.wire.ops import ALWAYS_COMPRESS, COMPRESS

# Below this ratio, compressing takes longer than a fast network would.
_WORTHWHILE_RATIO = 2.0
_LONGEST_PAUSE = 256


@functools.lru_cache(maxsize=None)
def lz4() -> Any:
    """The codec, or None if it is not installed."""
    return importlib.import_module("lz4.block") if importlib.util.find_spec("lz4") else None


class Compressor:
    """After rows that do not shrink, such as noise, it tries less and less often."""

    def __init__(self) -> None:
        self._pause = self._skips = 0

    def shrink(self, parts: Sequence[Buffer], size: int, flags: int) -> list[Buffer] | None:
        if not flags & (COMPRESS | ALWAYS_COMPRESS) or lz4() is None:
            return None
        if self._skips and not flags & ALWAYS_COMPRESS:
            self._skips -= 1
            return None
        whole = b"".join(parts)
        compressed = lz4().compress(whole, store_size=False)
        pays = len(compressed) * _WORTHWHILE_RATIO < size
        self._pause = self._skips = 0 if pays else min(4 * self._pause + 4, _LONGEST_PAUSE)
        return [compressed] if len(compressed) < size else None


def expand(data: Buffer, size: int) -> memoryview:
    if lz4() is None or size > 255 * len(data):  # lz4 shrinks nothing further.
        raise Malformed("a row is compressed in a way that was not asked for")
    try:
        return memoryview(lz4().decompress(data, uncompressed_size=size))
    except (lz4().LZ4BlockError, OverflowError) as error:
        raise Malformed(f"a compressed row is damaged: {error}") from None
