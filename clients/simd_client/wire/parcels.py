"""Link messages on their way through gRPC. The gateway reads each one's label, and nothing of what it holds."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Tuple

from simd_client.wire.decoding import Malformed
from simd_client.wire.encoding import Buffer

MOST_PARCELS = 16384
_LABEL = struct.Struct("<8sIIII")
_LABEL_BYTES = _LABEL.size

Parcel = Tuple[str, int, bytes, bytes, Buffer]
"""The worker's id, its generation, a note, and the message's head and bulk.

A request's note is the client's indices for the worker's envs, in a stream's first request to it. A reply's note
is its Loss, if it has one.
"""


def pack_parcels(parcels: Iterable[Parcel], eager: bool = False) -> bytes:
    """`eager` asks for each reply as soon as it is ready."""
    parts: list[Buffer] = [b"\1" if eager else b"\0"]
    for worker, generation, note, head, bulk in parcels:
        parts += (_LABEL.pack(worker.encode(), generation, len(note), len(head), len(bulk)), note, head, bulk)
    return b"".join(parts)


def unpack_parcels(message: bytes) -> tuple[list[Parcel], bool]:
    parcels: list[Parcel] = []
    position, end, view = 1, len(message), memoryview(message)
    try:
        while position < end:
            worker, generation, note_size, head_size, bulk_size = _LABEL.unpack_from(message, position)
            note = position + _LABEL_BYTES
            head = note + note_size
            bulk = head + head_size
            position = bulk + bulk_size
            if position > end or len(parcels) >= MOST_PARCELS:
                raise struct.error("one runs past the end, or there are too many")
            parcels.append((worker.decode(), generation, message[note:head], message[head:bulk], view[bulk:position]))
    except (struct.error, UnicodeDecodeError) as error:
        raise Malformed(f"not a list of parcels: {error}") from None
    return parcels, message[:1] == b"\1"


def keep_freed_pages(size: int) -> None:
    """Frees one untouched block, since glibc keeps free memory only up to twice the largest so far, of 32 MiB at most.

    Otherwise each step can give the pages of its messages back, and fault them in again.
    """
    bytes(min(size, 31 * 2**20))
