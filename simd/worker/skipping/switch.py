"""Tells a simulator's drawing code whether to draw, and keeps what it left out. A process steps one env at a time."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, NamedTuple

from simd.worker.skipping import blanks


class Skipped(NamedTuple):
    first_number: int
    """Of its blanks, which are numbered in a row."""
    draw: Callable[[], list[Any] | None]
    """Gives the real frames, in the blanks' order, or None if that can no longer be done."""


class Switch:
    def __init__(self) -> None:
        self.until_cleared = contextlib.ExitStack()
        self.clear()

    def clear(self) -> None:
        self.until_cleared.close()
        self.is_running = False
        """A chunk or a repeated action is under way."""
        self.skips = False
        self.latest: list[Skipped] = []
        """Of the latest step."""
        self.blanks = 0
        self.drew_a_white_frame = self.drew_a_flat_frame = False
        """A real frame could be taken for a blank, or for one at any level, as when a camera faces a wall."""

    def skip(self, frames: list[Any], draw: Callable[[], list[Any] | None]) -> None:
        """Makes blanks of `frames`."""
        self.latest.append(Skipped(self.blanks, draw))
        for frame in frames:
            blanks.fill(frame, self.blanks)
            self.blanks += 1

    def note_drawn(self, frames: list[Any]) -> None:
        if self.is_running and blanks.has_blank(frames, at_any_level=True):
            self.drew_a_flat_frame = True
            self.drew_a_white_frame |= blanks.has_blank(frames)


switch = Switch()
