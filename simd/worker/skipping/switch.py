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
    is_pretending = False
    """In a copy of the process, which cannot draw. Noise stands for the frames that would be drawn."""

    def __init__(self) -> None:
        self.until_cleared = contextlib.ExitStack()
        self.drawn_seconds: dict[int, float] = {}
        """By a skipper's id. Its first row in a process is drawn, since that may compile or make a GL context."""
        self.clear()

    def clear(self) -> None:
        self.until_cleared.close()
        self.is_running = self.may_skip = False
        """A chunk or a repeated action is under way."""
        self.is_unseen = False
        self.latest: list[Skipped] = []
        """Of the latest step."""
        self.frames = 0
        """Those that were asked for, drawn or not."""
        self.ends_in_blank = self.has_older_blank = False
        """The latest frame was skipped; an earlier one that is still in use was."""

    @property
    def skips(self) -> bool:
        return self.is_unseen or self.is_pretending

    def skip(self, frames: list[Any], draw: Callable[[], list[Any] | None]) -> None:
        """Makes blanks of `frames`."""
        first, self.ends_in_blank = self.frames, self.is_unseen
        self.frames += len(frames)
        pretended = [blanks.noise(frame, n) for n, frame in enumerate(frames, first)] if self.is_pretending else []
        for index, frame in enumerate(frames):
            if self.is_unseen:
                blanks.fill(frame, first + index)
            else:
                frame[...] = pretended[index]
        if self.is_unseen:
            self.latest.append(Skipped(first, pretended.copy if pretended else draw))

    def note_drawn(self) -> None:
        self.frames, self.ends_in_blank = self.frames + 1, False


switch = Switch()
