"""The ordered list of calls that brings a new process to where an env was.

It always holds the attribute writes, each behind the reset that came before it, since a reset may build what is
written to. Where the client replays, it also holds the episode: what the env carried into it, its reset, and each
call since, with a digest of the result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from simd_client.core import digests
from simd_client.core.journal_room import Room
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Sequence, plan_for
from simd_client.wire.ops import STEP

LIMIT_BYTES = 64 * 10**6
"""Of one env's episode."""
_ENTRY_BYTES = 200
MOST_ENTRIES = LIMIT_BYTES // _ENTRY_BYTES + 10_000
"""An episode's, and to spare for the writes that last."""
_MOST_SHARED = 1024
# Of one method's calls in earlier episodes. What older ones did to plain data is in the carried state.
_MOST_CALLS, _MOST_CALL_BYTES = 256, 10**6


class Entry(NamedTuple):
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

    def difference_from(self, result: Block) -> str | None:
        """What is first unlike the recorded result in that of a replay."""
        if ops.RAISED in (result.code, self.status):
            return None if result.code == self.status else "whether it raised an exception"
        return digests.first_difference(self.status, self.result_layout, self.digest, result.layout, result.data)


class Answered:
    """The same call to several envs, and its results. A journal cuts out its own row only when it is read."""

    __slots__ = ("_asked", "_digests", "op", "size", "status")

    def __init__(self, op: int, asked: Block, result: Block, is_checked: bool = True) -> None:
        self.op, self.status, self._asked = op, result.code, asked
        is_checked = is_checked and op != ops.GET and result.code != ops.RAISED
        self._digests = digests.of_rows(result) if is_checked else Block(result.code, result.rows, result.layout)
        own = len(asked.data) // len(asked.rows) + len(self._digests.data) // len(result.rows)
        self.size = own + len(result.layout) + _ENTRY_BYTES
        """What each row counts for in its journal."""

    def unchecked_entry(self, row: int) -> Entry:
        asked = self._asked
        return Entry(self.op, asked.layout, bytes(asked.data_of(row)) if asked.data else b"")

    def entry(self, row: int) -> Entry:
        asked, found = self._asked, self._digests
        return Entry(
            self.op, asked.layout, bytes(asked.data_of(row)), self.status, found.layout, bytes(found.data_of(row))
        )


class Journal:
    def __init__(self, keeps_episodes: bool = False, entries: Iterable[Entry] = ()) -> None:
        self.keeps_episodes = keeps_episodes
        self._entries: list[Any] = list(entries)
        """Each an Entry, or for a step an Answered."""
        self._row: int | None = None
        """Its own, while it holds an Answered."""
        self.is_whole = keeps_episodes
        """It holds every call since the episode began."""
        self.episodes = int(any(entry.status for entry in self._entries))
        """How many it has seen begin."""
        self._lasting: list[Entry] | None = None
        """Worked out again only after a write or a call."""
        self._room = Room(LIMIT_BYTES)
        self._size = sum(
            len(entry.data) + len(entry.result_layout) + len(entry.digest) + _ENTRY_BYTES for entry in self._entries
        )

    @property
    def entries(self) -> list[Entry]:
        self._take_own_rows()
        return self._entries

    def _take_own_rows(self) -> None:
        if self._row is not None:
            own = (item.entry(self._row) if type(item) is Answered else item for item in self._entries)
            self._entries, self._row = list(own), None

    def record(self, call: Answered, row: int) -> bool:
        """Adds that env's part of the call. False if it takes the episode over a limit."""
        if call.op == STEP and self.is_whole:
            self._row = row
            self._entries.append(call)
        elif not self._record_other(call, row):
            return True
        self._size += call.size
        return self._size <= self._room.allowed or self._grow()

    def _record_other(self, call: Answered, row: int) -> bool:
        """Says whether it belongs to an episode that is kept."""
        if call.status == ops.BEGAN:
            self._begin_episode()
        elif call.op != STEP:
            self._lasting = None
        if not self.is_whole:
            self._record_outside_an_episode(call, row)
        elif call.op != ops.GET:
            self._entries.append(call.entry(row))
        return self.is_whole and call.op != ops.GET

    def _grow(self) -> bool:
        if not self._room.grow_to(self._size):
            self.forget_episode()
        elif len(self._entries) > _MOST_SHARED:  # Or a long episode keeps its neighbours' too.
            self._take_own_rows()
        return self.is_whole

    def _begin_episode(self) -> None:
        state = self._pending_state()[-1:] if self.keeps_episodes else []
        self._entries, self.is_whole = self._before(state), self.keeps_episodes
        self._row, self._size = None, len(state[0].data) if state else 0
        self._room, self.episodes = Room(LIMIT_BYTES + self._size), self.episodes + 1

    def _before(self, state: list[Entry]) -> list[Entry]:
        """What lasts, and then the state. That holds what resets did, so one serves for all the writes.

        More would finish episodes in the new process, and a wrapper would record them.
        """
        lasting = self.lasting()
        resets = [place for place, entry in enumerate(lasting) if entry.op == ops.RESET] if state else ()
        if len(resets) > 1:
            later = (entry for entry in lasting[resets[0] :] if entry.op != ops.RESET)
            lasting = self._lasting = [*lasting[: resets[0]], lasting[resets[-1]], *later]
        return lasting + state

    def _record_outside_an_episode(self, call: Answered, row: int) -> None:
        lasts = call.status == ops.VALUE and (call.op == ops.SET or (call.op == ops.CALL and self.keeps_episodes))
        if lasts or call.status == ops.BEGAN:
            self._entries.append(call.unchecked_entry(row))
        if lasts:
            self.forget_episode()

    def add_state(self, layout: bytes, data: bytes) -> None:
        """What the env carries into the reset that comes next."""
        self._entries.append(Entry(ops.RESTORE, layout, data))

    def forget_episode(self) -> None:
        latest_reset = [entry for entry in self._entries if _began(entry)][-1:]
        lasting = list(self.lasting())
        if latest_reset and not any(entry[:3] == latest_reset[0][:3] for entry in lasting if entry.op == ops.RESET):
            lasting.append(Entry(*latest_reset[0][:3]))  # A later write may need it.
        self._entries, self.is_whole, self._row = lasting, False, None
        self._room = Room(LIMIT_BYTES)

    @property
    def is_between_episodes(self) -> bool:
        return bool(self._pending_state())

    def _pending_state(self) -> list[Entry]:
        first = len(self._entries)
        while first and self._entries[first - 1].op == ops.RESTORE:
            first -= 1
        return self._entries[first:]

    def lasting(self) -> list[Entry]:
        """What outlives an episode: the latest write of each attribute and, for a replay, each different call."""
        if self._lasting is None:
            self._lasting = _lasting(self._entries)
        return self._lasting

    def describe(self, entry: Entry) -> str:
        """Such as "step 412"."""
        position = next(index for index, other in enumerate(self.entries) if other is entry)
        steps = sum(other.op == STEP for other in self._entries[: position + 1])
        if entry.op == STEP or (entry.op == ops.RESET and not steps):
            return f"step {steps}" if steps else "the reset"
        return f"the {ops.op_name(entry.op)} after step {steps}"

    def to_restore(self, episode: bool) -> list[Entry]:
        """What a new process is to run. Without `episode`, it is then ready for a reset."""
        return list(self.entries) if episode else self._before(self._pending_state()[-1:])


def _lasting(entries: list[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    written: set[str] = set()
    called: dict[str, set[tuple[bytes, bytes]]] = {}
    sizes: dict[str, int] = {}
    for entry in reversed(entries):
        if entry.op not in (ops.SET, ops.CALL) or entry.status == ops.RAISED:
            is_kept = bool(kept) and kept[-1].op != ops.RESET and _began(entry)
        elif "np_random" in (path := entry.path):
            is_kept = False  # Writing a generator's state again after a crash would repeat episodes.
        elif entry.op == ops.SET:
            names = path.split(".")
            is_kept = written.isdisjoint(".".join(names[: n + 1]) for n in range(len(names)))
            written.add(path)
        else:
            later = called.setdefault(path, set())
            is_kept = entry[1:3] not in later and len(later) < _MOST_CALLS and sizes.get(path, 0) < _MOST_CALL_BYTES
            if is_kept:
                later.add(entry[1:3])
                sizes[path] = sizes.get(path, 0) + len(entry.data)
        if is_kept:
            kept.append(Entry(*entry[:3]))
    return kept[::-1]


def _began(entry: Entry) -> bool:
    return entry.op == ops.RESET and entry.status != ops.RAISED


def as_block(entry: Entry, row: int) -> Block:
    return Block(entry.op, (row,), entry.layout, entry.data)
