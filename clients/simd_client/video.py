"""The pictures in an observation, and videos of them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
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


FORMATS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}
DEFAULT_FPS = 30


def load_ffmpeg() -> Any:
    try:
        return importlib.import_module("imageio_ffmpeg")
    except ImportError:
        raise ImportError(f"a video needs FFmpeg. Run: {sys.executable} -m pip install imageio-ffmpeg") from None


def is_frame(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((3,), (4,))


class VideoWriter:
    """FFmpeg is another process, so it finishes the file even if the env ends this one."""

    def __init__(self, path: Path) -> None:
        self.path, self.frames = path.absolute(), 0
        self._ffmpeg = load_ffmpeg()
        self._pipe: Any = None

    def add(self, frame: Any, fps: float | None) -> None:
        # The codecs need even sides.
        frame = np.pad(frame, ((0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)), "edge")
        if self._pipe is None:
            codec, pixels = FORMATS[self.path.suffix.lower()]
            options = {"codec": codec, "pix_fmt_out": pixels, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            self._pipe = self._ffmpeg.write_frames(self.path, frame.shape[1::-1], fps=fps or DEFAULT_FPS, **options)
            self._pipe.send(None)
        self._pipe.send(frame[..., :3].tobytes())
        self.frames += 1

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()
