"""One step in every env of a session, by the transport's short cut where it has one."""

from __future__ import annotations

from collections.abc import Sequence

from simd_client.core.session import Session
from simd_client.core.slots import Ticket
from simd_client.errors import SimdError
from simd_client.wire.link import Table


class Steps:
    """Starts the steps. The caller holds the session's lock, here and in `finish`."""

    __slots__ = ("_layout", "_op", "_rows", "_session", "_sprint", "_tickets")

    def __init__(self, session: Session, op: int, layout: bytes, rows: Sequence[bytes]) -> None:
        self._session, self._op, self._layout, self._rows = session, op, layout, rows
        self._tickets: list[Ticket] = []
        self._sprint = session.sprint()
        if self._sprint:
            session.interrupted = True  # Stays so if Ctrl-C comes before the next line is through.
            session.catch_up = self._hand_over if self._sprint.start(op, layout, rows) else None
            session.interrupted = False
        if not session.catch_up:
            session.submit(self._make_tickets())

    def finish(self) -> Table | list[Ticket]:
        """A table if the short cut held, in which case no episode has ended."""
        session = self._session
        if self._sprint and not self._tickets:
            if session.interrupted or not session.catch_up:
                raise SimdError("the step was interrupted, and its result is lost")
            session.interrupted = True
            table = self._sprint.finish()
            if table:
                layout, rows, offset = table
                for slot, row in zip(session.slots, rows):
                    slot.observed = (layout, row[offset:])
                session.catch_up, session.interrupted = None, False
                return table
            self._hand_over()
        session.wait(self._tickets)
        return self._tickets

    def _hand_over(self) -> None:
        """Turns the sprint into ordinary calls."""
        session = self._session
        assert self._sprint
        session.interrupted, session.catch_up = True, None
        self._sprint.hand_over()
        session.send(self._make_tickets())
        session.interrupted = False

    def _make_tickets(self) -> list[Ticket]:
        self._tickets = [
            Ticket(slot, self._op, self._layout, row) for slot, row in zip(self._session.slots, self._rows)
        ]
        return self._tickets
