"""What an env gets in place of a frame that was not drawn, and how a frame that is drawn late takes its place.

A blank is almost white. Two pixels in its corner say which frame it stands for, and which way up it is.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

SMALLEST_SIDE = 8
_LEVEL, _NUMBERS = 254, 240


def fill(frame: Any, number: int) -> Any:
    """Makes a blank of an array of height x width, with or without channels."""
    unit = 1 if frame.dtype.kind in "iu" else 1 / 255
    frame.fill(_LEVEL * unit)
    frame[0, 0] = (number % _NUMBERS + 1 + (np.arange(frame.shape[2]) if frame.ndim > 2 else 0)) * unit
    frame[0, 1] = 0
    return frame


def holds_a_blank(array: Any, sizes: set[tuple[int, ...]]) -> bool:
    """Of one of those heights and widths, however it has been turned, stacked or scaled."""
    for axis, sides in enumerate(zip(array.shape, array.shape[1:])):
        if sides in sizes or sides[::-1] in sizes:
            for turned in _flips(np.moveaxis(array, (axis, axis + 1), (0, 1))):
                first, second, rest = turned[0, :3]
                is_marked = (first != second) & (second != rest) & (rest != first) & (rest == turned[-1, -1])
                if np.any(is_marked) and np.any(is_marked & (np.sum(turned != rest, (0, 1)) == 2)):
                    return True
    return False


def _noise(frame: Any, number: int) -> Any:
    """What stands for a drawn frame in a comparison."""
    values = np.random.default_rng(number).integers(0, 256, frame.shape, np.uint8)
    return (values if frame.dtype.kind in "iu" else values / 256).astype(frame.dtype)


def without_pictures(value: Any) -> Any:
    def is_picture(array: Any) -> bool:
        return any(min(sides) >= SMALLEST_SIDE for sides in zip(array.shape, array.shape[1:]))

    return _map_arrays(value, lambda array: None if is_picture(array) else array)


def replace(value: Any, number: int, frame: Any) -> tuple[Any, bool]:
    """`value` with `frame` wherever it has that blank, turned as the blank was. Says whether it had."""
    pairs = list(zip(_turns(fill(np.empty_like(frame), number)), _turns(frame)))
    found = []

    def put_in(array: Any) -> Any:
        if not array.size or array.size % frame.size or array.dtype.kind not in "iuf":
            return array
        changed = np.array(array, order="C")
        for part in changed.reshape(-1, frame.size):  # A stack has several.
            for blank, real in pairs:
                if np.array_equal(part.reshape(blank.shape), blank):
                    part[:] = real.ravel()
                    found.append(part)
                    array = changed
                    break
        return array

    return _map_arrays(value, put_in), bool(found)


def _flips(frame: Any) -> Iterator[Any]:
    for view, down, across in itertools.product((frame, frame.swapaxes(0, 1)), (-1, 1), (1, -1)):
        yield view[::down, ::across]


def _turns(frame: Any) -> Iterator[Any]:
    for view in _flips(frame):
        yield view
        if frame.ndim > 2:
            yield np.moveaxis(view, 2, 0)


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update((key, _map_arrays(item, change)) for key, item in value.items())
        return changed
    if type(value) in (tuple, list):
        return type(value)(_map_arrays(item, change) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value


class Skipped(NamedTuple):
    first_number: int
    """Of its blanks, which are numbered in a row."""
    draw: Callable[[], list[Any] | None]
    """Gives the real frames, in the blanks' order, or None if that can no longer be done."""


class Switch:
    """Tells a simulator's drawing code whether to draw, and keeps what it left out. One env steps at a time."""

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
        self.blank_sizes: set[tuple[int, ...]] = set()
        self.ends_in_blank = self.has_older_blank = False
        """The latest frame was skipped; an earlier one that is still in use was."""

    @property
    def skips(self) -> bool:
        return self.is_unseen or self.is_pretending

    def skip(self, frames: list[Any], draw: Callable[[], list[Any] | None]) -> None:
        """Makes blanks of `frames`."""
        first, self.ends_in_blank = self.frames, self.is_unseen
        self.frames += len(frames)
        pretended = [_noise(frame, n) for n, frame in enumerate(frames, first)] if self.is_pretending else []
        for index, frame in enumerate(frames):
            if self.is_unseen:
                self.blank_sizes.add(fill(frame, first + index).shape[:2])
            else:
                frame[...] = pretended[index]
        if self.is_unseen:
            self.latest.append(Skipped(first, pretended.copy if pretended else draw))

    def note_drawn(self) -> None:
        self.frames, self.ends_in_blank = self.frames + 1, False


switch = Switch()
