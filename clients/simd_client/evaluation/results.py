"""Where finished episodes go: the list, the folder, the videos and the progress bar."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import numpy as np
from tqdm.auto import tqdm

from simd_client import job_folder
from simd_client.env import RemoteEnv
from simd_client.errors import SimdWarning
from simd_client.evaluation.folder import Folder
from simd_client.evaluation.order import Order
from simd_client.evaluation.report import Report, Timing
from simd_client.evaluation.tally import USERS_FUNCTIONS, Tally
from simd_client.pool import Instance, Stopped
from simd_client.text import one_line
from simd_client.video import DEFAULT_FPS, VideoWriter, is_frame, side_by_side

_LOG_SECONDS = 30.0
_TASKS_IN_BAR = 4
_NO_RESULT = {"success": None, "reward": 0.0, "steps": 0, "error": None, "attempts": 0}


class EpisodeVideo:
    """The frames that the policy saw in one episode."""

    def __init__(self, video: bool | Callable[[Any], Any], folder: Folder | None) -> None:
        self._video = video
        self._writer = (
            VideoWriter(job_folder.partial_path(folder.path).with_suffix(".mp4")) if video and folder else None
        )

    def add(self, env: RemoteEnv, tally: Tally) -> None:
        if not self._writer:
            return
        with USERS_FUNCTIONS:
            frame = self._video(tally.observation) if callable(self._video) else side_by_side(tally.observation)
        if frame is None and self._video is True and env.render_mode == "rgb_array":
            frame = env.render()
        if frame is None:
            advice = 'its observations hold no picture. Build it with render_mode="rgb_array"'
            warnings.warn(f"there is no video of {tally.episode.task}: {advice}", SimdWarning, stacklevel=1)
        elif not is_frame(frame):
            raise ValueError(f"a video's frame is a uint8 array of height x width x 3, not one of {np.shape(frame)}")
        else:
            self._writer.add(frame, (env.metadata.get("render_fps") or DEFAULT_FPS) / (tally.chunk or 1))

    def finish(self) -> Path | None:
        if not (self._writer and self._writer.frames):
            return None
        self._writer.close()
        return self._writer.path


class Results:
    def __init__(
        self, settings: dict[str, Any], folder: Folder | None, video: bool | Callable[[Any], Any], timing: Timing
    ) -> None:
        self.settings, self.folder, self.timing = settings, folder, timing
        self.records: list[dict[str, Any]] = []
        self.packages: dict[str, dict[str, str]] = {}
        self.has_started = False
        """Some env has."""
        self._video = video
        self._lock, self._is_closed = threading.Lock(), False
        self._playing: set[int] = set()
        self._bar: Any = None
        self._next_showing = 0.0

    def begin(self, quiet: bool) -> None:
        options = {"disable": quiet, "mininterval": 0, "miniters": 1, "smoothing": 0, "dynamic_ncols": True}
        self._bar = tqdm(total=self.report().planned, initial=len(self.records), unit="episode", **options)

    def report(self, keywords: dict[str, Any] | None = None) -> Report:
        return Report(self.settings, list(self.records), self.timing, self.packages, self.folder, keywords)

    def note_instance(self, task: str, instance: Instance, seconds: float) -> None:
        description = instance.env._simd_session.instances.description
        with self._lock:
            self.has_started = True
            if self.timing.batches:  # First starts would decide a short run.
                self.timing.simulating_seconds += seconds
            known = self.packages.setdefault(task, {})
            for name, version in ((description and description.code) or {}).get("packages", {}).items():
                known[name] = ", ".join(dict.fromkeys([*known.get(name, version).split(", "), version]))

    @contextlib.contextmanager
    def playing(self) -> Iterator[None]:
        self._playing.add(threading.get_ident())
        self.timing.instances = max(self.timing.instances, len(self._playing))
        try:
            yield
        finally:
            self._playing.remove(threading.get_ident())

    @contextlib.contextmanager
    def episode_video(self) -> Iterator[EpisodeVideo]:
        video = EpisodeVideo(self._video, self.folder)
        try:
            yield video
        finally:
            with contextlib.suppress(OSError):  # Ctrl-C reaches FFmpeg too.
                if unused := video.finish():
                    unused.unlink(missing_ok=True)

    def add(
        self,
        order: Order,
        index: int,
        outcome: dict[str, Any],
        journal: bytes | None = None,
        video: EpisodeVideo | None = None,
    ) -> None:
        episode = {"task": order.name, "index": index, "seed": order.seed + index}
        record = {**episode, **_NO_RESULT, "metrics": {}, **outcome}
        if error := record["error"]:
            record["error"] = f"{type(error).__name__}: {error}"
        video_file = video.finish() if video else None
        with self._lock:
            if self._is_closed:
                raise Stopped
            self.records.append(record)
            self.timing.episodes += 1
            if self.folder:
                self.folder.write_episode(record, journal, video_file, self.packages)

    def show_progress(self, at_once: bool = False) -> None:
        if self._bar is None or self._bar.disable or not (at_once or time.monotonic() > self._next_showing):
            return
        is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._next_showing = time.monotonic() + (0.25 if is_watched else _LOG_SECONDS)
        report = self.report()
        latest = list(dict.fromkeys(record["task"] for record in reversed(self.records)))[:_TASKS_IN_BAR]
        scores = [("all", report.overall)] if len(report.tasks) > 1 else []
        scores += [(task, report.tasks[task]) for task in sorted(latest)]
        parts = [f"{name[:24]} {score.rate:.1%}" for name, score in scores if score.rate is not None]
        errors = [f"{report.overall.errors} errors"] * bool(report.overall.errors)
        self._bar.set_postfix_str(one_line(", ".join(parts + errors)), refresh=False)
        self._bar.update(len(report.episodes) - self._bar.n)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._bar is not None:
            self.show_progress(at_once=True)
            self._bar.close()
