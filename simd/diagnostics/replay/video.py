"""Frames into a video file. FFmpeg is another process, so it finishes the file even if the env ends this one."""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from simd.errors import SetupError

_FORMATS = {".mp4": ("libx264", "yuv420p"), ".webm": ("libvpx-vp9", "yuv420p"), ".gif": ("gif", "rgb8")}
_DEFAULT_FPS = 30


class Video:
    def __init__(self, path: Path) -> None:
        self.path, self.frames = path.absolute(), 0
        self._writer: Any = None
        if path.suffix.lower() not in _FORMATS:
            raise SetupError(f"--video takes a file that ends in {', '.join(_FORMATS)}, not {path}")
        if not self.path.parent.is_dir():
            raise SetupError(f"--video: there is no folder {path.parent}")
        try:
            self._ffmpeg = importlib.import_module("imageio_ffmpeg")
        except ImportError:
            raise SetupError(f"--video needs FFmpeg. Run: {sys.executable} -m pip install imageio-ffmpeg") from None

    def add(self, frame: Any, fps: float | None) -> None:
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] in ((3,), (4,))):
            raise SetupError("--video: this env renders no RGB frames. If it can, pass -k render_mode=rgb_array")
        if self._writer is None:
            codec, pixels = _FORMATS[self.path.suffix.lower()]
            options = {"codec": codec, "pix_fmt_out": pixels, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            self._writer = self._ffmpeg.write_frames(self.path, frame.shape[1::-1], fps=fps or _DEFAULT_FPS, **options)
            self._writer.send(None)
        self._writer.send(frame[..., :3].tobytes())
        self.frames += 1

    def close(self) -> None:
        if self._writer:
            self._writer.close()
