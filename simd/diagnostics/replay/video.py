"""A replayed episode as a video, with a frame for each action."""

from pathlib import Path
from typing import Any

from simd.diagnostics.replay.players import InThisProcess, InWorker
from simd.errors import SetupError
from simd_client.core.journal import Entry
from simd_client.video import FORMATS, VideoWriter, is_frame, side_by_side
from simd_client.wire import ops
from simd_client.wire.encoding import encode

_RENDER = Entry(ops.RENDER, b"", b"")
_TAKE_FRAMES = Entry(ops.CALL, *encode(("take_chunk_frames", [], {})))


class Video(VideoWriter):
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in FORMATS:
            raise SetupError(f"--video takes a file that ends in {', '.join(FORMATS)}, not {path}")
        if not path.absolute().parent.is_dir():
            raise SetupError(f"--video: there is no folder {path.parent}")
        try:
            super().__init__(path)
        except ImportError as error:
            raise SetupError(f"--video: {error}") from None

    def film(self, player: InWorker | InThisProcess, op: int, observation: Any) -> None:
        """After a reset or a step."""
        # The first request also has the worker keep them, and skip none.
        frames = player.run(_TAKE_FRAMES).values(player.permission)[0][0] if player.metadata.get("action_chunk") else []
        if op == ops.RESET or not frames:
            rendered = player.run(_RENDER).values(player.permission)[0] if player.render_mode == "rgb_array" else None
            frames = [side_by_side(observation) if rendered is None else rendered]
        for frame in frames:
            if not is_frame(frame):
                raise SetupError("--video: this env renders no RGB frames. If it can, pass -k render_mode=rgb_array")
            self.add(frame, player.metadata.get("render_fps"))
