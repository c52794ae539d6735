"""Finds the pictures in an observation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def pictures_in(value: Any) -> Iterator[Any]:
    """Each as height x width x 3. Of a stack, the latest."""
    if isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from pictures_in(item)
    elif isinstance(value, np.ndarray) and value.dtype == np.uint8 and 2 <= value.ndim <= 4:
        image = value[-1] if value.ndim == 4 else value[..., None] if value.ndim == 2 else value
        if image.shape[2] > 4:  # Channels, or stacked frames, come first.
            image = np.moveaxis(image if len(image) == 3 else image[-1:], 0, 2)
        if min(image.shape[:2]) >= 8:
            yield image[..., :3] if image.shape[2] >= 3 else np.repeat(image[..., :1], 3, axis=2)


def side_by_side(observation: Any) -> Any:
    """All its pictures as one, or None if it has none."""
    pictures = list(pictures_in(observation))
    height = max(map(len, pictures), default=0)
    padded = [np.pad(picture, ((0, height - len(picture)), (0, 0), (0, 0))) for picture in pictures]
    return np.hstack(padded) if padded else None


def frame_of(env: Any, observation: Any) -> Any:
    """What the env renders, or else what it has just observed."""
    frame = env.render() if getattr(env, "render_mode", None) == "rgb_array" else None
    return side_by_side(observation) if frame is None else frame
