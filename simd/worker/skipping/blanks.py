"""What an env gets in place of a frame that was not drawn, and how a frame that is drawn late takes its place.

A blank is almost white. Two pixels in its corner say which frame it stands for, and which way up it is.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Callable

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


def noise(frame: Any, number: int) -> Any:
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
