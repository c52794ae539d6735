"""Frames into a video file. FFmpeg is another process, so it finishes the file even if the env ends this one."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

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
    def __init__(self, path: Path) -> None:
        self.path, self.frames = path.absolute(), 0
        self._ffmpeg = load_ffmpeg()
        self._pipe: Any = None

    def add(self, frame: Any, fps: float | None) -> None:
        frame = np.pad(
            frame, ((0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)), "edge"
        )  # The codecs need even sides.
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
