"""Calls whose results are taken later: row by row as they finish, or all together."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable
from typing import Callable

from simd_client.core.calls import Call
from simd_client.core.session import INTERRUPTED, Session
from simd_client.errors import SimdError
from simd_client.wire.columns import Block, select


class FirstReady:
    def __init__(self, session: Session, most: int | None = None) -> None:
        """With `most`, only so many envs run at a time, and the others' turns come while the caller waits."""
        self._session, self._most = session, most if most and most < len(session.rows) else None
        self.awaited: dict[int, Call] = {}
        """The rows that were sent, and not taken yet."""
        self._ready: dict[int, None] = {}
        self._held_back: deque[Block] = deque()
        self._interrupts = session.interrupts

    def send(self, blocks: list[Block], one_by_one: bool = True) -> None:
        """Without `one_by_one`, the results can only be taken together, which costs fewer wake-ups."""
        if self._most:
            self._held_back += (block.only(row) for block in blocks for row in block.rows)
            self._send_held_back()
        else:
            self._send(blocks, one_by_one)

    def _send(self, blocks: list[Block], one_by_one: bool) -> None:
        call = self._session.send(blocks, one_by_one)
        if self._interrupts != call.interrupts:
            self._give_up()
        for block in blocks:
            self.awaited.update(dict.fromkeys(block.rows, call))

    def _send_held_back(self) -> None:
        while self._held_back and sum(bool(call.unanswered) for call in self.awaited.values()) < (self._most or 0):
            self._send([self._held_back.popleft()], True)

    def _give_up(self) -> None:
        """After Ctrl-C, an awaited row may be anywhere between its request and its caller, or in neither."""
        lost = Call(0)
        lost.errors = {row: SimdError(INTERRUPTED) for row in self.awaited}
        self.awaited, self._ready = dict.fromkeys(self.awaited, lost), dict.fromkeys(self.awaited)
        self._interrupts = self._session.interrupts

    def discard(self, rows: Iterable[int]) -> None:
        if self.awaited:
            self._session.uses += 1
            for row in rows:
                self.awaited.pop(row, None)
                self._ready.pop(row, None)

    def take(self, count: int, deadline: float = math.inf) -> tuple[list[int], Call]:
        """The first `count` rows, or fewer at the deadline, or one that has failed; and their part of their calls."""
        self._wait(lambda: bool(self._failed_rows()) or len(self._ready) >= count, deadline)
        rows, taken = self._failed_rows()[:1] or list(self._ready)[:count], Call(0)
        for call in dict.fromkeys(self.awaited[row] for row in rows):
            own = {row for row in rows if self.awaited[row] is call}
            taken.results += select(call.results, own)
            taken.errors.update((row, call.errors[row]) for row in own if row in call.errors)
            call.results = select(call.results, {row for block in call.results for row in block.rows} - own)
        self.discard(rows)
        return rows, taken

    def take_all(self, deadline: float = math.inf) -> Call | None:
        if not self._wait(lambda: not any(call.unanswered for call in set(self.awaited.values())), deadline):
            return None
        taken = Call(0)
        for call in set(self.awaited.values()):
            taken.results += call.results
            taken.errors.update(call.errors)
        self.awaited, self._ready = {}, {}
        return taken

    def _failed_rows(self) -> list[int]:
        """Of those that are ready."""
        for call in dict.fromkeys(self.awaited.values()):
            while call.arrivals:
                if self.awaited.get(row := call.arrivals.pop(0)) is call:
                    self._ready[row] = None
        return [row for row in self._ready if row in self.awaited[row].errors]

    def _wait(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """False if the deadline, by `time.monotonic`, came first. Replies that are here count, however late it is."""
        session = self._session
        session.recover()
        if self._interrupts != session.interrupts:
            self._give_up()
        session.uses += 1
        while True:
            self._send_held_back()
            if is_done():
                return True
            left = max(deadline - time.monotonic(), 0.0)
            if not session.pump(left) and not left:
                return False
