"""The record of a session's calls and their results' digests: in memory, and compressed on disk when it is long."""

from __future__ import annotations

import shutil
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple, Tuple

from simd_client.wire import digests, ops
from simd_client.wire.columns import Block, pack_blocks, select, unpack_reply
from simd_client.wire.decoding import Malformed, Sequence, plan_for

BRIEF = 64
"""Added to a status: the digest is one checksum, and the result's layout only its size."""
_CHUNK_BYTES, _RECORD_BYTES = 2**18, 512
_MEMORY_BYTES, _MEMORY_BYTES_FOR_AN_ENV, _MOST_MEMORY_BYTES = 4 * 10**6, 10**6, 64 * 10**6
GAP = ".__dropped__"
"""Ends the path of a call that stands for a method's dropped ones, so that copies and saved files know of them too."""

Record = Tuple[Block, Block]
"""A call's arguments, and the digests of the rows that had one kind of result."""


class Entry(NamedTuple):
    """One env's part of a call."""

    op: int
    layout: bytes
    data: bytes
    status: int = 0
    """Of the result; 0 if that is not to be checked."""
    result_layout: bytes = b""
    digest: bytes = b""

    @property
    def path(self) -> str:
        """Of the attribute or the method."""
        root = plan_for(self.layout).root
        return str(root.items[0].read(self.data)) if isinstance(root, Sequence) and root.items else ""

    @property
    def gap_in(self) -> str:
        """The method whose dropped calls it stands for, if any."""
        is_gap = self.op == ops.CALL and not self.status and self.path.endswith(GAP)
        return self.path[: -len(GAP)] if is_gap else ""

    @property
    def result_size(self) -> int:
        if self.status & BRIEF:
            return int.from_bytes(self.result_layout, "little")
        return len(self.result_layout) + plan_for(self.result_layout).size

    def as_block(self, row: int) -> Block:
        return Block(self.op, (row,), self.layout, self.data)

    def differences_from(self, result: Block) -> digests.Fingerprint:
        """What a replay's result has wherever it is unlike the recorded one."""
        digest = b"" if result.code == ops.RAISED else digests.digest(result.layout, result.data)
        return self.differences(Entry(*self[:3], result.code, result.layout, digest))

    def differences(self, other: Entry) -> digests.Fingerprint:
        if ops.RAISED in (self.status, other.status):
            return {} if self.status == other.status else {"whether it raised an exception": ()}
        if self[4:] == other[4:]:
            return {}
        if (self.status | other.status) & BRIEF:
            sums = {_brief(Block(one.status, (0,), *one[4:])).data for one in (self, other)}
            return {"its result": ()} if len(sums) > 1 else {}
        old, new = (digests.fingerprint(digests.PARTS.get(self.status, ()), *one[4:]) for one in (self, other))
        return {path: new.get(path, ()) for path in digests.differences(old, new)}


class _Chunk:
    def __init__(self, start: int, end: int = 0) -> None:
        self.start, self.end = start, end
        self.records: list[Record] = []
        """Empty once it is in the file."""
        self.size = self.offset = 0


class CallLog:
    """Every call to a session's envs, in order, with a digest of each result. A call's position is its number here.

    A step costs one append, however many envs made it. The latest calls stay in memory. Older ones are compressed into
    a file that has no name, and keep only a checksum of each result.
    """

    def __init__(self, envs: int = 1) -> None:
        self._memory_limit = min(_MEMORY_BYTES + envs * _MEMORY_BYTES_FOR_AN_ENV, _MOST_MEMORY_BYTES)
        self._stored: deque[_Chunk] = deque()
        self._recent: deque[_Chunk] = deque()
        self._open = _Chunk(0)
        self._file: IO[bytes] | None = None

    @property
    def end(self) -> int:
        return self._open.start + len(self._open.records)

    @property
    def stored_bytes(self) -> int:
        return sum(chunk.size for chunk in self._stored)

    def add(self, asked: Block, result: Block) -> bool:
        """Says whether `tidy` is due."""
        if result.code == ops.RAISED:
            result = Block(ops.RAISED, result.rows)
        elif len(result.data) > digests.OWN_DIGEST_BYTES * len(result.rows) or type(result.data) is not bytes:
            result = digests.of_rows(result)
        return self._append(asked, result)

    def add_entry(self, row: int, entry: Entry) -> bool:
        return self._append(entry.as_block(row), Block(entry.status, (row,), entry.result_layout, entry.digest))

    def _append(self, asked: Block, digested: Block) -> bool:
        chunk = self._open
        chunk.records.append((asked, digested))
        chunk.size += _RECORD_BYTES + len(asked.data) + len(digested.layout) + len(digested.data)
        return chunk.size > _CHUNK_BYTES

    def tidy(self, needed_from: int = 0) -> None:
        """Drops what lies before that position, and stores what is old. Raises OSError if the disk has no room."""
        self._open.end = self.end
        self._recent.append(self._open)
        self._open = _Chunk(self.end)
        for chunks in (self._stored, self._recent):
            while chunks and chunks[0].end <= needed_from:
                chunks.popleft()
        if self._file and (not self._stored or 2 * self._stored[0].offset > self._file.seek(0, 2)):
            self._drop_the_files_start()
        while sum(chunk.size for chunk in self._recent) > self._memory_limit:
            self._store(self._recent[0], self._packed(self._recent[0], is_brief=True))
            self._recent.popleft()

    def _store(self, chunk: _Chunk, packed: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        offset = self._file.seek(0, 2)
        if offset > shutil.disk_usage(tempfile.gettempdir()).free or self._file.write(packed) != len(packed):
            raise OSError(f"it has taken half the room that {tempfile.gettempdir()} had")
        chunk.records, chunk.offset, chunk.size = [], offset, len(packed)
        self._stored.append(chunk)

    def _drop_the_files_start(self) -> None:
        assert self._file
        with self._file as old:
            self._file = tempfile.TemporaryFile(buffering=0) if self._stored else None  # noqa: SIM115
            if self._file:
                shift = old.seek(self._stored[0].offset)
                shutil.copyfileobj(old, self._file)
                for chunk in self._stored:
                    chunk.offset -= shift

    def _packed(self, chunk: _Chunk, is_brief: bool = False) -> bytes:
        if chunk.records:
            return _pack((asked, _brief(result) if is_brief else result) for asked, result in chunk.records)
        assert self._file
        self._file.seek(chunk.offset)
        return self._file.read(chunk.size)

    def _chunks(self, start: int) -> list[_Chunk]:
        self._open.end = self.end
        return [chunk for chunk in (*self._stored, *self._recent, self._open) if chunk.end > max(start, chunk.start)]

    def read(self, row: int, start: int) -> Iterator[tuple[int, Entry]]:
        """That env's calls, each with its position."""
        for chunk in self._chunks(start):
            for position, (asked, result) in enumerate(chunk.records or _unpack(self._packed(chunk)), chunk.start):
                if row in result.rows and position >= start:
                    op = ops.STEP if asked.code in ops.STEPPING else asked.code
                    data, digest = bytes(asked.data_of(row)), bytes(result.data_of(row))
                    yield position, Entry(op, asked.layout, data, result.code, result.layout, digest)

    def to_store(self, start: int, brief_until: int = 0) -> list[tuple[int, int, bytes]]:
        return [
            (chunk.start, chunk.end, self._packed(chunk, chunk.end <= brief_until)) for chunk in self._chunks(start)
        ]

    def load(self, stored: Iterable[tuple[int, int, bytes]], end: int) -> None:
        """Into an empty log."""
        self._open = _Chunk(end)
        for start, stop, packed in stored:
            self._store(_Chunk(start, stop), packed)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


def _brief(result: Block) -> Block:
    if result.code in (0, ops.RAISED) or result.code & BRIEF:
        return result
    size = len(result.layout) + plan_for(result.layout).size
    return Block(result.code | BRIEF, result.rows, size.to_bytes(4, "little"), digests.checksums(result))


def _pack(records: Iterable[Record]) -> bytes:
    """Arguments are written once for all the results that follow them. Those have a status, or else 0."""
    blocks, last = [], None
    for asked, result in records:
        if asked is not last:
            last = asked if 4 * len(result.rows) > len(asked.rows) else select([asked], set(result.rows))[0]
            blocks.append(last)
        blocks.append(result)
    raw = pack_blocks(blocks)
    return len(raw).to_bytes(4, "little") + bytes(digests.zlib.compress(raw, 1))


def inflated_size(packed: bytes) -> int:
    return int.from_bytes(packed[:4], "little")


def _unpack(packed: bytes) -> Iterator[Record]:
    """It may have come from a file."""
    try:
        raw, asked = zlib.decompressobj().decompress(packed[4:], inflated_size(packed) + 1), None
    except zlib.error as error:
        raise Malformed(str(error)) from None
    for block in unpack_reply(raw, b""):
        if 0 < block.code <= ops.RESTORE:
            asked = block
        elif asked and set(block.rows).issubset(asked.rows):
            yield asked, block
        else:
            raise Malformed("a result has no call")


def arguments_in(packed: bytes) -> Iterator[Block]:
    return (asked for asked, _ in _unpack(packed))
