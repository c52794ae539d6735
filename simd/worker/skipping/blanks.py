"""What an env gets in place of a frame that was not drawn, and how that is found again in what the env returns.

A blank is almost white, which survives resizing and grayscale. Two pixels in its corner say which frame it stands for,
and which way up it is.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np

SMALLEST_SIDE = 8
_LEVEL, _NUMBERS = 254, 240
# The level after the usual ways to scale a frame. Grayscale may round it down.
_SCALED = [
    scaled for level in (_LEVEL, _LEVEL - 1) for scaled in (level, level / 255, level / 255 - 0.5, level / 127.5 - 1)
]


def fill(frame: Any, number: int) -> Any:
    """Makes a blank of an array of height x width, with or without channels."""
    unit = 1 if frame.dtype.kind in "iu" else 1 / 255
    frame.fill(_LEVEL * unit)
    frame[0, 0] = (number % _NUMBERS + 1 + (np.arange(frame.shape[2]) if frame.ndim > 2 else 0)) * unit
    frame[0, 1] = 0
    return frame


def is_blank(array: Any, at_any_level: bool = False) -> bool:
    """Whether any of its planes is. With `at_any_level`, so is any plane of floats that are all the same."""
    sides = [
        height * width * (min(height, width) >= SMALLEST_SIDE) for height, width in zip(array.shape, array.shape[1:])
    ]
    if not any(sides) or array.dtype.kind not in "iuf":
        return False
    axis = sides.index(max(sides))
    planes = np.moveaxis(array, (axis, axis + 1), (-2, -1))
    top, left = (max(side // 8, 2) for side in planes.shape[-2:])  # Resizing smears the corner, and may pad.
    inner = planes[..., top:-top, left:-left]
    for index in np.ndindex(inner.shape[:-2]):
        plane = inner[index]
        level = float(plane[0, 0])
        if array.dtype.kind != "f":
            if level >= _LEVEL - 1 and plane.min() in (_LEVEL - 1, _LEVEL) and plane.max() <= 255:
                return True  # Also as the brighter of a blank and a real frame.
        elif (at_any_level or any(abs(level - one) < 1e-3 for one in _SCALED)) and np.ptp(plane) < 1e-4:
            return True
    return False


def has_blank(value: Any, at_any_level: bool = False) -> bool:
    if isinstance(value, (dict, tuple, list)):
        return any(has_blank(item, at_any_level) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, np.ndarray) and value.ndim > 1 and is_blank(value, at_any_level)


def without_blanks(value: Any) -> Any:
    """With None for each array that may hold one."""
    return _map_arrays(value, lambda array: None if is_blank(array, at_any_level=True) else array)


def replace(value: Any, number: int, frame: Any) -> tuple[Any, bool]:
    """`value` with `frame` wherever it has that blank, turned as the blank was. Says whether it had."""
    pairs = list(zip(_turns(fill(np.empty_like(frame), number)), _turns(frame)))
    found = []

    def mend(array: Any) -> Any:
        if not array.size or array.size % frame.size or array.dtype.kind not in "iuf":
            return array
        mended = np.array(array, order="C")
        for part in mended.reshape(-1, frame.size):  # A stack has several.
            for blank, real in pairs:
                if np.array_equal(part.reshape(blank.shape), blank):
                    part[:] = real.ravel()
                    found.append(part)
                    array = mended
                    break
        return array

    return _map_arrays(value, mend), bool(found)


def _turns(frame: Any) -> Iterator[Any]:
    for view, down, across in itertools.product((frame, frame.swapaxes(0, 1)), (-1, 1), (1, -1)):
        yield view[::down, ::across]
        if frame.ndim > 2:
            yield np.moveaxis(view[::down, ::across], 2, 0)


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update((key, _map_arrays(item, change)) for key, item in value.items())
        return changed
    if type(value) in (tuple, list):
        return type(value)(_map_arrays(item, change) for item in value)
    return change(value) if isinstance(value, np.ndarray) else value
