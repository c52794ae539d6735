"""The outside of saved data: a header, and one compressed value. Nothing in it is taken on trust, not even its size."""

from __future__ import annotations

import os
import struct
import zlib
from pathlib import Path
from typing import Any

from simd_client.errors import ReplayFailed
from simd_client.text import format_size, parse_size
from simd_client.wire.decoding import Malformed, decode, plan_for
from simd_client.wire.encoding import encode
from simd_client.wire.limits import MAX_LAYOUT_BYTES

_MAGIC = b"simd journal\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHIQI")  # The version, the layout's size, the body's size and its CRC-32.
_LIMIT_VARIABLE, _DEFAULT_LIMIT = "SIMD_MAX_SAVED_SIZE", "1GB"


def pack(version: int, value: Any) -> bytes:
    layout, data = encode(value)
    body = zlib.compress(layout + data, 1)
    return _HEADER.pack(_MAGIC, version, len(layout), len(body), zlib.crc32(body)) + body


def read(path: Path) -> bytes:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        check_size(size)
        return file.read(size or _limit() + 1)  # A pipe does not know its size.


def unpack(raw: bytes, newest_version: int) -> Any:
    if not isinstance(raw, (bytes, bytearray, memoryview)):
        raise TypeError(f"saved data is bytes, not a {type(raw).__name__}; for a file, pass its read_bytes()")
    if not raw or not _MAGIC.startswith(bytes(raw[: len(_MAGIC)])):
        raise ReplayFailed("this is not data from simd_client.save, nor an error's journal")
    if len(raw) < _HEADER.size:
        raise ReplayFailed(f"the saved data is truncated: it has only {len(raw)} bytes")
    check_size(len(raw))
    _, version, layout_size, size, checksum = _HEADER.unpack_from(raw)
    if not 1 <= version <= newest_version:
        raise ReplayFailed(f"the saved data has format {version}, and this simd reads {newest_version}; upgrade it")
    body = memoryview(raw)[_HEADER.size :]
    if len(body) < size:
        raise ReplayFailed(f"the saved data is truncated: it has {len(raw)} of {_HEADER.size + size} bytes")
    try:
        if len(body) > size or zlib.crc32(body) != checksum:
            raise Malformed("its checksum does not match")
        return decode(*_inflate(body, layout_size))
    except (zlib.error, ValueError) as error:
        raise ReplayFailed(f"the saved data is damaged: {error}") from None
    except MemoryError:
        raise ReplayFailed("this program has too little memory left to open the saved data") from None


def _inflate(body: memoryview, layout_size: int) -> tuple[bytes, bytes]:
    """The layout comes first, and says how large the rest is."""
    if not 0 < layout_size <= MAX_LAYOUT_BYTES:
        raise Malformed("its layout is empty, or too large")
    stream = zlib.decompressobj()
    layout = stream.decompress(body, layout_size)
    size = plan_for(layout).size
    check_size(size)
    data = stream.decompress(stream.unconsumed_tail, size + 1)
    if not stream.eof:
        raise Malformed("it does not end where its layout does")
    return layout, data


def _limit() -> int:
    try:
        return parse_size(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except ValueError as error:
        raise ValueError(f"{_LIMIT_VARIABLE}: {error}") from None


def check_size(size: int) -> None:
    if size > _limit():
        raise ReplayFailed(
            f"the saved data takes {format_size(size)}, which is over the limit of {format_size(_limit())}. "
            f"If you trust where it came from, raise {_LIMIT_VARIABLE}."
        )
