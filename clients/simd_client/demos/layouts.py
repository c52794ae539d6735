"""Where an episode goes, and how it is asked for: in simd's archives, or in RLBench's own dataset layout."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from simd_client.demos import writer
from simd_client.demos.format import DATASET_FORMAT, FORMAT, episode_path
from simd_client.demos.reader import Demos, load
from simd_client.env import RemoteEnv

# The settings that shape a demo. Action modes and time limits do not.
_RECORDED_SETTINGS = ("task", "variation", "robot", "state", "cameras", "scene")


@dataclass(frozen=True)
class Dataset:
    """What a collection in RLBench's layout ended with. RLBench reads it."""

    folder: Path
    """The task's, within the dataset's root."""
    seed: int
    episodes: list[Path]
    """Of every variation."""

    def __len__(self) -> int:
        return len(self.episodes)


class ArchiveLayout:
    format = FORMAT

    def __init__(self, folder: Path, all_variations: bool) -> None:
        self.folder, self._all_variations = folder, all_variations

    def settings(self, env: RemoteEnv) -> dict[str, Any]:
        settings = {key: _facts(env)[key] for key in _RECORDED_SETTINGS}
        return {**settings, "variation": "all"} if self._all_variations else settings

    def path(self, index: int) -> Path:
        return episode_path(self.folder, index)

    def record(self, env: RemoteEnv, index: int, seed: int, attempt: int) -> None:
        _reset(env, seed, (index, attempt), index % _facts(env)["variation_count"] if self._all_variations else None)
        writer.write_episode(self.folder, index, env.record_demo(), env.read_demo)

    def result(self, seed: int) -> Demos:
        return load(self.folder)


class RLBenchLayout:
    """Each task has a folder under the root, with a manifest and a lock of its own."""

    format = DATASET_FORMAT

    def __init__(self, root: Path, all_variations: bool, env: RemoteEnv) -> None:
        facts = _facts(env)
        self.folder = root / writer.plain_name(facts["task_name"])
        self._turns: int | None = facts["variation_count"] if all_variations else None
        self._variation: int | None = None if facts["variation"] == "random" else int(facts["variation"])
        self._mixed = facts["fork"] and (all_variations or self._variation is None)
        if self._variation is None and not (self._mixed or all_variations):
            raise ValueError("this RLBench keeps each variation in a folder, so name one, or ask for all variations")

    def settings(self, env: RemoteEnv) -> dict[str, Any]:
        return {key: _facts(env)[key] for key in (*_RECORDED_SETTINGS, "fork") if key != "variation"}

    def _place(self, index: int) -> tuple[int | None, int]:
        """The variation, or None for a random one, and the episode's number within its folder."""
        if self._turns is None:
            return self._variation, index
        return index % self._turns, index if self._mixed else index // self._turns

    def path(self, index: int) -> Path:
        variation, number = self._place(index)
        return (
            self.folder / ("all_variations" if self._mixed else f"variation{variation}") / f"episodes/episode{number}"
        )

    def record(self, env: RemoteEnv, index: int, seed: int, attempt: int) -> None:
        variation, number = self._place(index)
        # By its place, so that an episode is the same whichever command asks for it.
        _reset(env, seed, (number, attempt) if self._mixed else (number, attempt, variation or 0), variation)
        demo = env.record_demo("rlbench")
        writer.write_files(self.folder, self.path(index), demo, env.read_demo, describes_variation=not self._mixed)

    def result(self, seed: int) -> Dataset:
        found = self.folder.glob("*/episodes/episode*")
        return Dataset(self.folder, seed, sorted(found, key=lambda path: (path.parent, len(path.name), path.name)))


def _facts(env: RemoteEnv) -> dict[str, Any]:
    facts: dict[str, Any] = env.metadata["rlbench"]
    return facts


def _reset(env: RemoteEnv, seed: int, key: tuple[int, ...], variation: int | None) -> None:
    """This is also where a lost process is replaced, and one that has grown is recycled."""
    own_seed = np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0]
    env.reset(seed=int(own_seed), options=None if variation is None else {"variation": variation})
