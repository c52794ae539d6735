"""What Stable-Baselines3's Monitor does, for all the envs of a VecEnv. It outlives their processes."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter

from simd_client.errors import SimdWarning


class EpisodeLog:
    def __init__(self, monitored: Sequence[bool]) -> None:
        """`monitored` says which envs have a Monitor of their own, whose word then stands."""
        self._monitored = monitored
        self.returns, self.lengths = np.zeros(len(monitored)), np.zeros(len(monitored), int)
        self._started = time.time()
        self._writers: list[ResultsWriter] = []
        self._files: dict[str, Any] = {}

    def write_to(
        self, folder: str | os.PathLike[str], env_id: str, first_rank: int, monitor_kwargs: dict[str, Any]
    ) -> None:
        keys = (*monitor_kwargs.get("reset_keywords", ()), *monitor_kwargs.get("info_keywords", ()))
        self._files = {"folder": os.path.abspath(folder), "env_id": env_id, "first_rank": first_rank, "keys": keys}
        self._open(lambda _: monitor_kwargs.get("override_existing", True), **self._files)

    def _open(
        self, starts_anew: Callable[[str], bool], folder: str, env_id: str, first_rank: int, keys: tuple[str, ...]
    ) -> None:
        header: dict[str, float | str] = {"t_start": self._started, "env_id": env_id}
        self._columns = ("r", "l", "t", *keys)
        for rank in range(first_rank, first_rank + len(self._monitored)):
            path = os.path.join(folder, f"{rank}.{Monitor.EXT}")
            self._writers.append(ResultsWriter(path, header, keys, starts_anew(path)))

    def saved(self) -> dict[str, Any]:
        return {"returns": self.returns, "lengths": self.lengths, "started": self._started, "files": self._files}

    def resume(self, saved: dict[str, Any]) -> None:
        """Its files go on from their last line."""
        self.returns, self.lengths = saved["returns"], saved["lengths"]
        self._started, self._files = saved.get("started", self._started), saved.get("files", {})
        try:
            if self._files:
                self._open(lambda path: not os.path.exists(path), **self._files)
        except OSError as error:  # It may have been saved on another host.
            self.close()
            warnings.warn(f"the loaded env cannot log to its monitor_dir: {error}", SimdWarning, stacklevel=2)

    def begin(self) -> None:
        self.returns[:], self.lengths[:] = 0, 0

    def end(self, index: int, info: dict[str, Any]) -> None:
        if not self._monitored[index]:
            info["episode"] = {
                "r": round(float(self.returns[index]), 6),
                "l": int(self.lengths[index]),
                "t": round(time.time() - self._started, 6),
            }
        self.returns[index] = self.lengths[index] = 0
        if self._writers and "episode" in info:  # A wrapper may end an episode that its Monitor goes on with.
            self._writers[index].write_row({key: info["episode"].get(key, info.get(key)) for key in self._columns})

    def close(self) -> None:
        while self._writers:
            self._writers.pop().close()
