"""Where finished episodes go: the list, the folder and the progress bar."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import Counter
from typing import Any, Callable

import numpy as np
from tqdm.auto import tqdm

from simd_client.episodes import files
from simd_client.errors import SimdWarning
from simd_client.evaluation.folder import Folder
from simd_client.evaluation.instance import Instance
from simd_client.evaluation.rollout import Rollout
from simd_client.text import printable
from simd_client.video.pictures import pictures_in, side_by_side
from simd_client.video.writer import DEFAULT_FPS, VideoWriter, is_frame

_LOG_SECONDS = 30.0
_TASKS_IN_BAR = 4


class Results:
    def __init__(
        self,
        earlier: list[dict[str, Any]],
        total: int,
        folder: Folder | None,
        video: bool | Callable[[Any], Any],
        quiet: bool,
    ) -> None:
        self.episodes: list[dict[str, Any]] = []
        self._folder, self._video = folder, video
        self._films: dict[Rollout, VideoWriter] = {}
        self._done: dict[str, int] = {}
        """By task, with the latest last."""
        self._won: Counter[str] = Counter()
        self._errors = 0
        for record in earlier:
            self._count(record)
        pace = 0.1 if (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules else _LOG_SECONDS
        self._bar = tqdm(
            total=total,
            initial=len(earlier),
            unit="episode",
            disable=quiet,
            mininterval=pace,
            maxinterval=2 * pace,
            miniters=1,
            smoothing=0,
            dynamic_ncols=True,
            postfix=self._rates(),
        )

    def needs_render(self, observation: Any) -> bool:
        return self._video is True and next(pictures_in(observation), None) is None

    def film(self, instance: Instance) -> None:
        """Adds its latest observation to its episode's video."""
        if not (self._video and self._folder):
            return
        rollout, envs = instance.rollout, instance.envs
        frame = self._video(rollout.observation) if callable(self._video) else side_by_side(rollout.observation)
        frame = instance.frame if frame is None else frame
        if frame is None:
            advice = 'its observations hold no picture. Build it with render_mode="rgb_array"'
            warnings.warn(f"there is no video of {rollout.attempt.task}: {advice}", SimdWarning, stacklevel=1)
            return
        if not is_frame(frame):
            raise ValueError(f"a video's frame is a uint8 array of height x width x 3, not one of {np.shape(frame)}")
        if rollout not in self._films:
            self._films[rollout] = VideoWriter(files.partial_path(self._folder.path).with_suffix(".mp4"))
        self._films[rollout].add(frame, (envs.metadata.get("render_fps") or DEFAULT_FPS) / (instance.chunk or 1))

    def add(self, rollout: Rollout, instance: Instance | None = None, error: BaseException | None = None) -> None:
        record = rollout.record(f"{type(error).__name__}: {error}" if error else None)
        if film := self._films.pop(rollout, None):
            film.close()
        if self._folder:
            journal = getattr(error, "journal", None) or (instance.journal() if instance else None)
            self._folder.write_episode(record, journal, film.path if film else None)
        self._count(record)
        self._bar.set_postfix_str(self._rates(), refresh=False)
        self._bar.update()

    def discard(self, rollout: Rollout) -> None:
        if film := self._films.pop(rollout, None):
            with contextlib.suppress(OSError):  # Ctrl-C reaches FFmpeg too.
                film.close()
            film.path.unlink(missing_ok=True)

    def _count(self, record: dict[str, Any]) -> None:
        task = record["task"]
        self.episodes.append(record)
        self._done[task] = self._done.pop(task, 0) + 1
        self._errors += bool(record["error"])
        if record["success"] is not None:
            self._won[task] += record["success"]

    def _rates(self) -> str:
        rated = [task for task in self._done if task in self._won]
        parts = [f"{task[:24]} {self._won[task] / self._done[task]:.0%}" for task in sorted(rated[-_TASKS_IN_BAR:])]
        if len(rated) > 1:
            parts.insert(0, f"all {sum(self._won.values()) / sum(map(self._done.__getitem__, rated)):.0%}")
        return " ".join(printable(", ".join(parts + [f"{self._errors} errors"] * bool(self._errors))).split())

    def close(self) -> None:
        self._bar.close()
        for rollout in list(self._films):
            self.discard(rollout)
