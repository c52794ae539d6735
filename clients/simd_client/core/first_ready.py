"""Calls whose rows are taken in the order in which they finish."""

from __future__ import annotations

from collections.abc import Iterable

from simd_client.core.calls import Call
from simd_client.core.session import Session
from simd_client.errors import SimdError
from simd_client.wire.columns import Block, select


class FirstReady:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.awaited: dict[int, Call] = {}
        self._ready: dict[int, None] = {}
        self._interrupts = session.recovery.interrupts

    def send(self, blocks: list[Block]) -> None:
        call = self._session.send(blocks, arrivals=[])
        if self._interrupts != self._session.recovery.interrupts:
            self._give_up()
        self.awaited.update((row, call) for block in blocks for row in block.rows)

    def _give_up(self) -> None:
        """After Ctrl-C, an awaited row may be anywhere between its request and its caller, or in neither."""
        lost = Call(observes=True)
        lost.errors = {row: SimdError("the call was interrupted, and its result is lost") for row in self.awaited}
        self.awaited, self._ready = dict.fromkeys(self.awaited, lost), dict.fromkeys(self.awaited)
        self._interrupts = self._session.recovery.interrupts

    def discard(self, rows: Iterable[int]) -> None:
        if self.awaited:
            self._session.uses += 1
            for row in rows:
                self.awaited.pop(row, None)
                self._ready.pop(row, None)

    def take(self, count: int) -> tuple[list[int], Call]:
        """The first `count` rows, or else one that has failed, and their part of their calls."""
        self._session.recover()
        if self._interrupts != self._session.recovery.interrupts:
            self._give_up()
        self._session.uses += 1
        while True:
            for call in dict.fromkeys(self.awaited.values()):
                while call.arrivals:
                    if self.awaited.get(row := call.arrivals.pop(0)) is call:
                        self._ready[row] = None
            failed = [row for row in self._ready if row in self.awaited[row].errors]
            if failed or len(self._ready) >= count:
                break
            self._session.pump()
        rows, taken = failed[:1] or list(self._ready)[:count], Call(observes=True)
        for call in dict.fromkeys(self.awaited[row] for row in rows):
            own = {row for row in rows if self.awaited[row] is call}
            taken.results += select(call.results, own)
            taken.errors.update((row, call.errors[row]) for row in own if row in call.errors)
            call.results = select(call.results, {row for block in call.results for row in block.rows} - own)
        self.discard(rows)
        return rows, taken
