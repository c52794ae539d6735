"""A result reduced to a few bytes for each of its values, so that a replay can be checked and its fault named."""

from __future__ import annotations

import importlib.util
import struct
from collections.abc import Iterator
from typing import Callable

from simd_client.wire import decoding, ops
from simd_client.wire.cache import LayoutCache
from simd_client.wire.columns import Block
from simd_client.wire.encoding import Buffer

# The same checksum, four times as fast, where it is installed.
crc32: Callable[[Buffer], int] = importlib.import_module(
    "zlib_ng.zlib_ng" if importlib.util.find_spec("zlib_ng") else "zlib"
).crc32

OWN_DIGEST_BYTES = 256
_STEP = ("observation", "reward", "terminated", "truncated", "info")
_PARTS = {ops.STEPPED: _STEP, ops.ENDED: _STEP, ops.BEGAN: ("observation", "info")}
# Monitor and RecordEpisodeStatistics put the wall clock here, and no run repeats that.
_CLOCK = "info['episode']['t']"

_spans: LayoutCache[bytes, list[slice]] = LayoutCache()


def digest(layout: bytes, data: Buffer) -> bytes:
    """A small result is its own digest."""
    if len(data) <= OWN_DIGEST_BYTES:
        return bytes(data)
    spans = _spans.get(layout) or _spans.keep(layout, [leaf[2] for leaf in _leaves(layout, ())], layout)
    view = memoryview(data)
    return struct.pack(f"<{len(spans)}I", *[crc32(view[span]) for span in spans])


def of_rows(results: Block) -> Block:
    """A block of the rows' digests."""
    data, size = results.data, len(results.data) // len(results.rows)
    if size > OWN_DIGEST_BYTES:
        view = memoryview(data)
        data = b"".join([digest(results.layout, view[at : at + size]) for at in range(0, len(data), size)])
    return (
        results
        if type(data) is bytes and data is results.data
        else Block(results.code, results.rows, results.layout, bytes(data))
    )


def first_difference(status: int, layout: bytes, recorded: bytes, new_layout: bytes, new: Buffer) -> str | None:
    """The path of the first value in the result `new` that is not as in the digest `recorded`."""
    repeated = digest(new_layout, new)
    if (layout, recorded) == (new_layout, repeated):
        return None
    names = _PARTS.get(status, ())
    before, after = list(_leaves(layout, names)), list(_leaves(new_layout, names))
    for index, (old, leaf) in enumerate(zip(before, after)):
        if old[:2] != leaf[:2]:
            return old[0]
        if old[0] != _CLOCK and _mark(layout, recorded, index, old[2]) != _mark(new_layout, repeated, index, leaf[2]):
            return old[0]
    if len(before) != len(after):
        return max(before, after, key=len)[min(len(before), len(after))][0]
    return None if layout == new_layout else "the result's types"


def _mark(layout: bytes, digested: bytes, index: int, span: slice) -> int:
    if decoding.plan_for(layout).size <= OWN_DIGEST_BYTES:
        return crc32(digested[span])
    return int.from_bytes(digested[4 * index : 4 * index + 4], "little")


def _leaves(layout: bytes, names: tuple[str, ...]) -> Iterator[tuple[str, object, slice]]:
    root = decoding.plan_for(layout).root
    if isinstance(root, decoding.Sequence) and len(root.items) == len(names):
        for name, item in zip(names, root.items):
            yield from _walk(item, name)
    else:
        yield from _walk(root, "the result")


def _walk(node: decoding.Node, path: str) -> Iterator[tuple[str, object, slice]]:
    """Each leaf's path, type and bytes."""
    if isinstance(node, decoding.Dict):
        for key, item in node.items.items():
            yield from _walk(item, f"{path}[{key!r}]")
    elif isinstance(node, (decoding.Sequence, decoding.Record)):
        for index, item in enumerate(node.items):
            yield from _walk(item, path if isinstance(node, decoding.Record) else f"{path}[{index}]")
    else:
        yield path, (type(node), str(getattr(node, "dtype", "")), getattr(node, "shape", ())), node.span
