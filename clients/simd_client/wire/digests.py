"""A result reduced to a few bytes for each of its values, so that a replay can be checked and its fault named."""

from __future__ import annotations

import functools
import importlib.util
import struct
from collections.abc import Iterator
from typing import Any, Dict, Tuple

from simd_client.wire import decoding, ops
from simd_client.wire.columns import Block
from simd_client.wire.encoding import Buffer

# The same results, several times as fast, where it is installed.
zlib: Any = importlib.import_module("zlib_ng.zlib_ng" if importlib.util.find_spec("zlib_ng") else "zlib")

Fingerprint = Dict[str, Tuple[object, ...]]
"""The type and checksum of each value of a result, by a path such as "observation['joints']"."""

OWN_DIGEST_BYTES = 256
STEP_PARTS = ("observation", "reward", "terminated", "truncated", "info")
RESET_PARTS = ("observation", "info")
PARTS: dict[int, tuple[str, ...]] = {ops.STEPPED: STEP_PARTS, ops.ENDED: STEP_PARTS, ops.BEGAN: RESET_PARTS}
_LAYOUTS = 256


def digest(layout: bytes, data: Buffer) -> bytes:
    """A small result is its own digest, and a large one has a CRC-32 for each value."""
    if len(data) <= OWN_DIGEST_BYTES:
        return bytes(data)
    view, spans = memoryview(data), _spans(layout)
    return struct.pack(f"<{len(spans)}I", *[zlib.crc32(view[span]) for span in spans])


def of_rows(results: Block) -> Block:
    """A block of the rows' digests."""
    view, size = memoryview(results.data), len(results.data) // len(results.rows)
    if size <= OWN_DIGEST_BYTES:
        return Block(results.code, results.rows, results.layout, bytes(view))
    data = b"".join([digest(results.layout, view[at : at + size]) for at in range(0, len(view), size)])
    return Block(results.code, results.rows, results.layout, data)


def checksums(digests: Block) -> bytes:
    """One CRC-32 for each row, of all but its info."""
    data, count, crc32 = digests.data, len(digests.rows), zlib.crc32
    length, size = _bytes_before_info(digests.code, digests.layout), len(data) // count
    return struct.pack(f"<{count}I", *[crc32(data[at * size : at * size + length]) for at in range(count)])


def fingerprint(parts: tuple[str, ...], layout: bytes, digested: bytes) -> Fingerprint:
    """`parts` names the members of a result that is a tuple."""
    found: Fingerprint = {}
    is_own = decoding.plan_for(layout).size <= OWN_DIGEST_BYTES
    for index, (path, node) in enumerate(leaves(parts, layout)):
        mark = zlib.crc32(digested[node.span]) if is_own else int.from_bytes(digested[4 * index :][:4], "little")
        kind = f"{type(node).__name__} {getattr(node, 'dtype', '')} {getattr(node, 'shape', '')}"
        kind += repr(node.value) if isinstance(node, decoding.Constant) else ""
        found[path] = (*found.get(path, ()), kind, mark)
    return found


def differences(first: Fingerprint, second: Fingerprint) -> list[str]:
    """Their paths, in the result's order."""
    return [path for path in {**first, **second} if first.get(path) != second.get(path)]


def is_in_info(path: str) -> bool:
    return path.startswith("info")


@functools.lru_cache(maxsize=_LAYOUTS)
def _bytes_before_info(status: int, layout: bytes) -> int:
    spans = [node.span for path, node in leaves(PARTS.get(status, ()), layout) if not is_in_info(path)]
    is_own = decoding.plan_for(layout).size <= OWN_DIGEST_BYTES
    return max((span.stop for span in spans), default=0) if is_own else 4 * len(spans)


@functools.lru_cache(maxsize=_LAYOUTS)
def _spans(layout: bytes) -> list[slice]:
    return [node.span for _, node in leaves((), layout)]


def leaves(parts: tuple[str, ...], layout: bytes) -> list[tuple[str, decoding.Node]]:
    root = decoding.plan_for(layout).root
    if isinstance(root, decoding.Sequence) and len(root.items) == len(parts):
        return [leaf for name, item in zip(parts, root.items) for leaf in _walk(item, name)]
    return list(_walk(root, "the result"))


def _walk(node: decoding.Node, path: str) -> Iterator[tuple[str, decoding.Node]]:
    if isinstance(node, decoding.Dict):
        for key, item in node.items.items():
            yield from _walk(item, f"{path}[{key!r}]")
    elif isinstance(node, (decoding.Sequence, decoding.Record)):
        for index, item in enumerate(node.items):
            yield from _walk(item, path if isinstance(node, decoding.Record) else f"{path}[{index}]")
    else:
        yield path, node
