"""The calls that bring a new process to where an env was. There are three lists of them.

    changes    the user's writes and calls, each behind the reset that came before it, since that may build its target
    shortcut   those of earlier episodes, the state that the env carried into this one, and every call since
    history    every call that the present process has run

The last two are kept only where the client replays.
"""

from __future__ import annotations

import functools
import itertools
import shutil
import sys
import tempfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple, Tuple

from simd_client.wire import digests, ops
from simd_client.wire.columns import Block, pack_blocks, select, unpack_reply
from simd_client.wire.decoding import Dict, Malformed, Sequence, plan_for
from simd_client.wire.encoding import encode

BRIEF = 64
"""Added to a status: the digest is one checksum, and the result's layout only its size."""
_CHUNK_BYTES, _RECORD_BYTES = 2**18, 512
_MEMORY_BYTES, _MEMORY_BYTES_FOR_AN_ENV, _MOST_MEMORY_BYTES = 4 * 10**6, 10**6, 64 * 10**6
MOST_CALLS, MOST_CALL_BYTES = 4096, 8 * 10**6
"""Of one method. Past either, only a few are kept, and a gap stands for the rest."""
_FEW_CALLS, _FEW_CALL_BYTES = 256, 10**6
_GAP = ".__dropped__"
"""Ends the path of a call that stands for a method's dropped ones, so that copies and saved files know of them too."""
_MOST_RESETS = 4
# Writing a generator's state again after a crash would repeat episodes.
_GENERATORS = frozenset({"np_random", "_np_random", "_np_random_seed"})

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
        is_gap = self.op == ops.CALL and not self.status and self.path.endswith(_GAP)
        return self.path[: -len(_GAP)] if is_gap else ""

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


@functools.lru_cache(maxsize=64)
def _shared(entry: Entry) -> Entry:
    """One object for a call that is made at every step, of every env."""
    return entry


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


class Route(NamedTuple):
    """Some entries, and then the log from a position on."""

    first: list[Entry]
    start: int

    @property
    def gaps(self) -> list[str]:
        """The methods of which it lacks calls, with no later state to hold what they did."""
        since_the_state = itertools.takewhile(lambda entry: entry.op != ops.RESTORE, reversed(self.first))
        return sorted({entry.gap_in for entry in since_the_state if entry.gap_in})


class Journal:
    def __init__(self, entries: Iterable[Entry] = (), log: CallLog | None = None, row: int = 0) -> None:
        """`entries` are another journal's, which this one goes on from."""
        self.log, self.row = log, row
        self._earlier: list[Entry] = []
        self._state: list[Entry] = []
        self._later: list[Entry] = []
        """The changes before the latest state, that state if there is one, and the changes and resets since."""
        self._tidy_at = _FEW_CALLS
        self._untidy = 0
        """How many have joined the earlier changes since those were tidied."""
        self.history = Route([], log.end) if log else None
        self.episode_start = log.end if log else None
        """None if the log lacks a call of the episode."""
        self.why_no_history = ""
        self.states = 0
        """How many the history has passed, or begins with."""
        self.needs_history = False
        """The shortcut has failed where the history did not."""
        for entry in entries:
            self.note(entry)

    @property
    def entries(self) -> list[Entry]:
        """All but those that only the log has."""
        return [*self._tidy_earlier(), *self._state, *self._later]

    def _tidy_earlier(self) -> list[Entry]:
        if self._untidy:
            self._earlier, self._untidy = self._lasting(self._earlier, most_resets=1), 0
        return self._earlier

    def note(self, entry: Entry) -> None:
        """Takes any call that returned."""
        later = self._later
        if entry.op == ops.RESTORE:
            if len(later) > 1 or (later and later[0].op != ops.RESET):
                self._earlier, self._untidy = [*self._earlier, *later], self._untidy + len(later)
                if 16 * self._untidy > len(self._earlier):
                    self._tidy_earlier()
            self._state, self._later = [entry], []
        elif entry.op == ops.RESET and later and later[-1].op == ops.RESET:
            later[-1] = entry
        elif entry.op in (ops.RESET, ops.SET, ops.CALL):
            is_large = len(entry.data) > _FEW_CALL_BYTES // 10
            later.append(entry if is_large else _shared(entry))
            if len(later) > self._tidy_at or is_large:
                self._later = self._lasting(later, keeps_last_reset=True)
                self._tidy_at = 2 * len(self._later) + _FEW_CALLS

    def add_state(self, state: Entry) -> None:
        """What the env carries into the reset that comes next."""
        self.note(state)
        if self.log:
            if not self.states:  # The history needs one, for the generators that nobody seeded.
                self.log.add_entry(self.row, state)
            self.episode_start, self.states = self.log.end, self.states + 1

    def drop_state(self) -> None:
        """For a client that is given one only at a recycle, once that is over."""
        if self._state:
            self._earlier, self._state, self._later = [], [], [*self._tidy_earlier(), *self._later]

    def close_gaps(self) -> None:
        """The env goes on without the calls that were dropped."""
        self._later = [entry for entry in self._lasting(self._later, keeps_last_reset=True) if not entry.gap_in]

    def about_state(self, name: str, default: Any = "") -> Any:
        """What the worker said of the latest state: what is "missing" in it or "unread", or the history's "seconds"."""
        for _, layout, data, *_ in self._state:
            root = plan_for(layout).root
            if isinstance(root, Dict) and name in root.items:
                return root.items[name].read(data)
        return default

    @property
    def shortcut(self) -> Route | None:
        return None if self.episode_start is None else Route([*self._tidy_earlier(), *self._state], self.episode_start)

    def routes(self, drops_leaks: bool = False) -> list[Route]:
        """Those along which the episode may be replayed, in the order in which to try them."""
        shortcut, history = self.shortcut, self.history
        if (history and self.states <= 1) or (self.about_state("missing") and not drops_leaks):
            shortcut = None  # It would be no shorter, or it is known to be wrong.
        is_doubtful = (self.needs_history or self.about_state("unread")) and not drops_leaks
        return [route for route in ((history, shortcut) if is_doubtful else (shortcut, history)) if route]

    @property
    def why_no_route(self) -> str:
        history = f"its history {self.why_no_history}"
        return f"its state lacks {self.about_state('missing')}, and {history}" if self.shortcut else history

    @property
    def is_between_episodes(self) -> bool:
        return bool(self._state) and not self._later

    def read(self, route: Route) -> Iterator[tuple[int, Entry]]:
        """Each with its position, which is -1 before the log."""
        logged = self.log.read(self.row, route.start) if self.log else ()
        return itertools.chain(zip(itertools.repeat(-1), route.first), logged)

    def lasting(self) -> list[Entry]:
        """The changes alone, for a copy."""
        return self._lasting([*self._tidy_earlier(), *self._later])

    def without_the_episode(self) -> Route:
        """Leaves a new process ready for a reset. A state is followed by its own reset, which counts as made."""
        later = self._lasting(self._later, keeps_last_reset=bool(self._state))
        return Route([*self._tidy_earlier(), *self._state, *later], self.log.end if self.log else 0)

    def begin_history(self, route: Route, has_episode: bool) -> None:
        """A new process has run `route`, which is not the history so far."""
        if self.log:
            self.history, self.why_no_history, self.states = route, "", int(has_episode and bool(self._state))
            if not has_episode:
                self.episode_start = None

    def forget_history(self, why: str) -> None:
        self.history, self.why_no_history = None, self.why_no_history or why

    @property
    def needed_from(self) -> int:
        """The first position in the log that it may read."""
        starts = (self.history and self.history.start, self.episode_start)
        return min((start for start in starts if start is not None), default=sys.maxsize)

    def _lasting(
        self, entries: list[Entry], most_resets: int = _MOST_RESETS, keeps_last_reset: bool = False
    ) -> list[Entry]:
        kept: list[Entry] = []
        written: set[str] = set()
        for entry in reversed(_with_gaps(entries)):
            if entry.op == ops.RESET:
                is_kept = kept[-1].op != ops.RESET if kept else keeps_last_reset
            elif not _GENERATORS.isdisjoint(names := (path := entry.path).split(".")):
                is_kept = False
            elif entry.op == ops.SET:
                is_kept = written.isdisjoint(".".join(names[: n + 1]) for n in range(len(names)))
                written.add(path)
            else:
                is_kept = True
                written.clear()  # It may have read what was written before it.
            if is_kept:
                kept.append(entry)
        kept.reverse()
        resets = [place for place, entry in enumerate(kept) if entry.op == ops.RESET]
        if len(resets) > most_resets:  # More would take long, and finish episodes that a wrapper would record.
            dropped = set(resets[1 : len(resets) - most_resets + 1])
            kept[resets[0]] = kept[resets[-most_resets]]
            kept = [entry for place, entry in enumerate(kept) if place not in dropped]
        return kept


def _with_gaps(entries: list[Entry]) -> list[Entry]:
    """Of a method that has had too many calls, the latest stay, and as many again that differ."""
    places: dict[str, list[int]] = {}
    for place, entry in enumerate(entries):
        if entry.op == ops.CALL:
            places.setdefault(entry.path.partition(_GAP)[0], []).append(place)
    found: list[Entry | None] = list(entries)
    for path, own in places.items():
        gap = Entry(ops.CALL, *encode((path + _GAP, [], {})))
        calls = [entries[place] for place in own]
        if len(own) <= MOST_CALLS and sum(len(call.data) for call in calls[1:]) <= MOST_CALL_BYTES and gap not in calls:
            continue
        kept: set[Entry] = set()
        count, size, stand_in = 0, 0, [gap]
        for place, call in zip(reversed(own), reversed(calls)):
            has_room = count < _FEW_CALLS or (count < 2 * _FEW_CALLS and call not in kept)
            if has_room and size < _FEW_CALL_BYTES and call != gap:
                kept.add(call)
                count, size = count + 1, size + len(call.data)
            else:
                found[place] = stand_in.pop() if stand_in else None
    return list(filter(None, found))


class Counter:
    """Names a place in a list of calls, such as "step 412"."""

    def __init__(self) -> None:
        self._resets = self._steps = self._op = 0

    def count(self, entry: Entry) -> None:
        self._op = entry.op
        self._steps += entry.op == ops.STEP
        if entry.op == ops.RESET and entry.status:
            self._resets, self._steps = self._resets + 1, 0

    def __str__(self) -> str:
        place = f"step {self._steps}" if self._steps else "the reset"
        place = place if self._op in (ops.STEP, ops.RESET) else f"the {ops.op_name(self._op)} after {place}"
        return f"{place} of episode {self._resets}" if self._resets > 1 else place
