"""Whether a worker is overdue, by what it and its client have written on its board."""

from collections.abc import Callable
from typing import NamedTuple

from simd_client.wire.memory import Board
from simd_client.wire.ops import STEPPING


class Overdue(NamedTuple):
    op: int
    setting: str
    seconds: float


class Stopwatch:
    """A call is timed from its start. A request that the worker has not begun is timed from when it was first seen."""

    def __init__(self, stopped_since: Callable[[int], int] = lambda since: 0) -> None:
        """`stopped_since` gives how long the whole job has been stopped since a time."""
        self._stopped_since = stopped_since
        self._waiting, self._seen_at = 0, 0

    def is_slow_to_wake(self, board: Board) -> bool:
        return not board.op and board.answered != board.asked == self._waiting

    def overdue(self, board: Board, now: int, step_timeout: float, reset_timeout: float) -> Overdue | None:
        if board.op:
            op, since, self._waiting = board.op, board.started, 0
        elif board.asked != board.answered:
            if board.asked != self._waiting:
                self._waiting, self._seen_at = board.asked, now
            op, since = board.asked_op, self._seen_at
        else:
            return None
        setting, seconds = ("step_timeout", step_timeout) if op in STEPPING else ("reset_timeout", reset_timeout)
        is_automatic_reset = board.asked_op in STEPPING and op not in STEPPING
        if 0 < board.timeout < seconds and not is_automatic_reset:
            seconds = board.timeout
        return Overdue(op, setting, seconds) if now - since - self._stopped_since(since) > seconds * 1e9 else None
