"""The ordered list of calls that brings a new process to where an env was.

It always holds the attribute writes, each behind the reset that came before it, since a reset may build what is
written to. Where the client replays, it also holds the episode: what the env carried into it, its reset, and each
call since, with a digest of the result.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from simd_client.core import digests
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Sequence, plan_for
from simd_client.wire.encoding import Buffer

LIMIT_BYTES = 64 * 10**6
"""Of one env's episode."""
_ENTRY_BYTES = 200
_MOST_SHARED = 1024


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


class SharedSteps:
    """The steps of several envs as they came, so that a journal need not cut out its own until it is read."""

    __slots__ = ("_asked", "_result", "size")
    op, status = ops.STEP, ops.STEPPED

    def __init__(self, asked: list[Block], result: Block) -> None:
        self._asked, self._result, self.size = asked[0], result, 0
        """What each row counts for in its journal; 0 if the rows cannot be shared."""
        row_size = len(result.data) // len(result.rows)
        if len(asked) == 1 and type(result.data) is bytes and row_size <= digests.OWN_DIGEST_BYTES:
            self.size = len(asked[0].data) // len(asked[0].rows) + len(result.layout) + row_size + _ENTRY_BYTES

    def entry(self, row: int) -> Entry:
        asked, result = self._asked, self._result
        action, digest = bytes(asked.data_of(row)), bytes(result.data_of(row))
        return Entry(ops.STEP, asked.layout, action, result.code, result.layout, digest)


class Journal:
    def __init__(self, keeps_episodes: bool = False, entries: Iterable[Entry] = ()) -> None:
        self.keeps_episodes = keeps_episodes
        self._entries: list[Any] = list(entries)
        """Each an Entry, or SharedSteps."""
        self._row = self._shared = 0
        self.is_whole = keeps_episodes
        """It holds every call since the episode began."""
        self._size = sum(
            len(entry.data) + len(entry.result_layout) + len(entry.digest) + _ENTRY_BYTES for entry in self._entries
        )

    @property
    def entries(self) -> list[Entry]:
        self._take_own_rows()
        return self._entries

    def _take_own_rows(self) -> None:
        if self._shared:
            own = (item.entry(self._row) if type(item) is SharedSteps else item for item in self._entries)
            self._entries, self._shared = list(own), 0

    def share(self, steps: SharedSteps, row: int) -> bool:
        """A quicker `record` for a step. False if it must be recorded after all."""
        if not self.is_whole or self._size + steps.size > LIMIT_BYTES:
            return False
        self._entries.append(steps)
        self._row, self._size, self._shared = row, self._size + steps.size, self._shared + 1
        if self._shared > _MOST_SHARED + len(self._entries) // 8:  # Or a long episode would keep its neighbours' too.
            self._take_own_rows()
        return True

    def record(self, op: int, layout: bytes, data: bytes, status: int, result_layout: bytes, result: Buffer) -> bool:
        """Adds a call that has been answered. False if it takes the episode over the limit."""
        if status == ops.BEGAN:
            state = self._pending_state() if self.keeps_episodes else []
            self._entries, self.is_whole, self._size = [*self.lasting(), *state], self.keeps_episodes, 0
            self._shared = 0
        if self.is_whole and op != ops.GET:
            digest = b"" if status == ops.RAISED else digests.digest(result_layout, result)
            self._entries.append(Entry(op, layout, data, status, result_layout, digest))
            self._size += len(data) + len(result_layout) + len(digest) + _ENTRY_BYTES
            if self._size > LIMIT_BYTES:
                self.forget_episode()
                return False
        elif status == ops.BEGAN:
            self._entries.append(Entry(op, layout, data))
        elif status == ops.VALUE and (op == ops.SET or (op == ops.CALL and self.keeps_episodes)):
            self._entries.append(Entry(op, layout, data))
            self.forget_episode()
        return True

    def add_state(self, layout: bytes, data: bytes) -> None:
        """What the env carries into the reset that comes next."""
        self._entries.append(Entry(ops.RESTORE, layout, data))

    def forget_episode(self) -> None:
        latest_reset = [entry for entry in self._entries if _began(entry)][-1:]
        lasting = self.lasting()
        if latest_reset and not any(entry[:3] == latest_reset[0][:3] for entry in lasting if entry.op == ops.RESET):
            lasting.append(Entry(*latest_reset[0][:3]))  # A later write may need it.
        self._entries, self.is_whole = lasting, False

    @property
    def is_between_episodes(self) -> bool:
        return bool(self._pending_state())

    def _pending_state(self) -> list[Entry]:
        first = len(self._entries)
        while first and self._entries[first - 1].op == ops.RESTORE:
            first -= 1
        return self._entries[first:]

    def lasting(self) -> list[Entry]:
        """What outlives an episode: the latest write of each attribute and, for a replay, call of each method."""
        kept: list[Entry] = []
        later: set[tuple[int, str]] = set()
        for entry in reversed(self._entries):
            if entry.op in (ops.SET, ops.CALL) and entry.status != ops.RAISED:
                names = entry.path.split(".")
                superseded = any((entry.op, ".".join(names[: n + 1])) in later for n in range(len(names)))
                # Writing a generator's state again after a crash would repeat episodes.
                if not superseded and "np_random" not in entry.path:
                    kept.append(Entry(*entry[:3]))
                later.add((entry.op, entry.path))
            elif kept and kept[-1].op != ops.RESET and _began(entry):
                kept.append(Entry(*entry[:3]))
        return kept[::-1]

    def describe(self, entry: Entry) -> str:
        """Such as "step 412"."""
        position = next(index for index, other in enumerate(self.entries) if other is entry)
        steps = sum(other.op == ops.STEP for other in self._entries[: position + 1])
        if entry.op == ops.STEP or (entry.op == ops.RESET and not steps):
            return f"step {steps}" if steps else "the reset"
        return f"the {ops.op_name(entry.op)} after step {steps}"

    def to_restore(self, episode: bool) -> list[Entry]:
        """What a new process is to run. Without `episode`, it is then ready for a reset."""
        return list(self.entries) if episode else [*self.lasting(), *self._pending_state()]


def _began(entry: Entry) -> bool:
    return entry.op == ops.RESET and entry.status != ops.RAISED


def as_block(entry: Entry, row: int) -> Block:
    return Block(entry.op, (row,), entry.layout, entry.data)
