"""Counts a protobuf message's fields without building them."""

import contextlib

_VARINT, _BYTES, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_SIZES = {1: 8, 5: 4, _GROUP_START: 0, _GROUP_END: 0}


def has_too_many_fields(message: bytes, most: int, within: tuple[int, ...]) -> bool:
    """Also counts inside the field `within[0]`, inside that one's `within[1]`, and so on. Garbage is for the parser."""
    return _count(memoryview(message), most, within) > most


def _count(message: memoryview, most: int, within: tuple[int, ...]) -> int:
    count = position = 0
    # Garbage ends only this level's count: within an unknown group, the parser would skip it and go on.
    with contextlib.suppress(IndexError, KeyError):
        while position < len(message) and count <= most:
            tag, position = _varint(message, position)
            count += 1
            if tag & 7 == _VARINT:
                position = _varint(message, position)[1]
            elif tag & 7 == _BYTES:
                size, position = _varint(message, position)
                if within and tag >> 3 == within[0]:
                    count += _count(message[position : position + size], most - count, within[1:])
                position += size
            else:
                position += _FIXED_SIZES[tag & 7]
    return count


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        byte = message[position + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise IndexError("a varint has at most ten bytes")
