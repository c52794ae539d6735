"""A call that is awaited until a deadline, and that may run in only so many envs at a time."""

from __future__ import annotations

import time

from simd_client.core.calls import Call
from simd_client.core.session import Session
from simd_client.wire.columns import Block


class Throttled:
    def __init__(self, session: Session, blocks: list[Block], most: int | None) -> None:
        self._session, self._most = session, most or 1
        self._calls: list[Call] = []
        self._waiting: list[Block] = []
        if most is None or most >= len(session.rows):
            self._calls.append(session.send(blocks))
        else:
            self._waiting = [block.only(row) for block in blocks for row in block.rows][::-1]
            self._advance()

    def _advance(self) -> bool:
        """Says whether any of it is still under way."""
        while self._waiting and sum([bool(call.unanswered) for call in self._calls]) < self._most:
            self._calls.append(self._session.send([self._waiting.pop()], arrivals=[]))
        return any(call.unanswered for call in self._calls)

    def wait(self, deadline: float) -> bool:
        """False if the deadline came first. Replies that are already here count, however late it is."""
        self._session.recover()
        self._session.uses += 1
        while self._advance():
            left = max(deadline - time.monotonic(), 0.0)
            if not self._session.pump(left) and not left:
                return False
        return True

    def result(self) -> Call:
        whole, *others = self._calls
        for call in others:
            whole.results += call.results
            whole.errors.update(call.errors)
        return whole
