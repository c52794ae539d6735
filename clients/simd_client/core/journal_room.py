"""The memory that all of a program's journals may take together."""

from __future__ import annotations

TOTAL_BYTES = 256 * 10**6
_LEAST_BYTES = 2**15
"""Every episode has this much, whatever the others take."""


class Room:
    """One episode's share. It grows in strides, so that a step only compares a size with `allowed`."""

    _taken = _held = 0
    """By all, and by this one."""

    def __init__(self, limit: int) -> None:
        self._limit, self.allowed = limit, min(_LEAST_BYTES, limit)

    def grow_to(self, size: int) -> bool:
        most = min(self._limit, TOTAL_BYTES - Room._taken + self._held)
        if size > most:
            return False
        self.allowed = min(size + size // 8, most)
        Room._taken, self._held = Room._taken + self.allowed - self._held, self.allowed
        return True

    def __del__(self) -> None:
        if self._held:
            type(self)._taken -= self._held
