"""Where a demo goes, and how it is written: in simd's archives, or in RLBench's own dataset layout."""

from __future__ import annotations

import contextlib
import json
import math
import re
import secrets
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import numpy as np

from simd_client import job_folder
from simd_client.demos import reader
from simd_client.demos.reader import MANIFEST, BadDemoFolder, Demos, episode_path
from simd_client.env import RemoteEnv

Read = Callable[[str, int, int], Any]
"""The env's read_demo."""

_DESCRIPTIONS = "variation_descriptions.pkl"
_PIECE_BYTES = 4 * 2**20


def begin_or_resume(folder: Path, format: str, settings: dict[str, Any], seed: int | None) -> int:
    """The folder's seed. A folder never mixes demos of different settings."""
    if not MANIFEST.is_in(folder):
        # Not a constant, or a training set and a test set would be the same episodes.
        MANIFEST.write(folder, format, seed=secrets.randbits(32) if seed is None else seed, settings=settings)
    manifest = reader.read_manifest(folder, format)
    stored = {**manifest["settings"], "seed": manifest["seed"]}
    MANIFEST.require_same(folder, stored, {**settings, "seed": stored["seed"] if seed is None else seed})
    return int(stored["seed"])


def write_episode(folder: Path, index: int, demo: dict[str, Any], read: Read) -> None:
    """`demo` is the env's record_demo(). One piece is in memory at a time."""
    facts = {"index": index, **{key: demo[key] for key in ("length", "descriptions", "start")}}
    with contextlib.ExitStack() as stack:
        partial = stack.enter_context(job_folder.atomically(folder, episode_path(folder, index)))
        file = stack.enter_context(job_folder.synced(partial))
        archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1))
        archive.writestr(reader.EPISODE_FACTS, json.dumps(facts))
        for field, layout in demo["fields"].items():
            dtype, shape = np.dtype(layout["dtype"]), tuple(layout["shape"])
            rows = max(_PIECE_BYTES // max(dtype.itemsize * math.prod(shape[1:]), 1), 1)
            with archive.open(f"{field}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for start in range(0, shape[0], rows):
                    member.write(read(field, start, start + rows).tobytes())


def write_files(
    folder: Path, episode: Path, demo: dict[str, Any], read: Read, describes_variation: bool = False
) -> None:
    """An episode in RLBench's layout, whose files `read` gives as one run of bytes."""
    pieces = (
        read("files", start, start + _PIECE_BYTES) for start in range(0, sum(demo["files"].values()), _PIECE_BYTES)
    )
    waiting = bytearray()
    with job_folder.atomically(folder, episode) as partial:
        for name, size in demo["files"].items():
            path = partial.joinpath(*map(plain_name, name.split("/")))
            while len(waiting) < size:
                waiting += next(pieces).tobytes()
            with job_folder.synced(path) as file:
                file.write(waiting[:size])
            del waiting[:size]
        beside_episodes = episode.parents[1] / _DESCRIPTIONS
        if describes_variation and not beside_episodes.exists():
            job_folder.write(folder, beside_episodes, (partial / _DESCRIPTIONS).read_bytes())


def plain_name(name: str) -> str:
    """A name that comes from the daemon must not lead out of the folder."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise BadDemoFolder(f"{name!r} cannot name a file or folder of a dataset")
    return name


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
    format = reader.FORMAT

    def __init__(self, folder: Path, facts: dict[str, Any], all_variations: bool) -> None:
        self.folder, self._turns = folder, facts["variation_count"] if all_variations else None
        self.settings = {key: facts[key] for key in _RECORDED_SETTINGS}
        if all_variations:
            self.settings["variation"] = "all"

    def path(self, index: int) -> Path:
        return episode_path(self.folder, index)

    def record(self, env: RemoteEnv, index: int, seed: int, attempt: int) -> None:
        _reset(env, seed, (index, attempt), index % self._turns if self._turns else None)
        write_episode(self.folder, index, env.record_demo(), env.read_demo)

    def result(self, seed: int) -> Demos:
        return Demos(self.folder)


class RLBenchLayout:
    """Each task has a folder under the root, with a manifest and a lock of its own."""

    format = reader.DATASET_FORMAT

    def __init__(self, root: Path, facts: dict[str, Any], all_variations: bool) -> None:
        self.folder = root / plain_name(facts["task_name"])
        self.settings = {key: facts[key] for key in (*_RECORDED_SETTINGS, "fork") if key != "variation"}
        self._turns: int | None = facts["variation_count"] if all_variations else None
        self._variation: int | None = None if facts["variation"] == "random" else int(facts["variation"])
        self._mixed = facts["fork"] and (all_variations or self._variation is None)
        if self._variation is None and not (self._mixed or all_variations):
            raise ValueError("this RLBench keeps each variation in a folder, so name one, or ask for all variations")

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
        write_files(self.folder, self.path(index), demo, env.read_demo, describes_variation=not self._mixed)

    def result(self, seed: int) -> Dataset:
        found = self.folder.glob("*/episodes/episode*")
        return Dataset(self.folder, seed, sorted(found, key=lambda path: (path.parent, len(path.name), path.name)))


def _reset(env: RemoteEnv, seed: int, key: tuple[int, ...], variation: int | None) -> None:
    """This is also where a lost process is replaced, and one that has grown is recycled."""
    own_seed = np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0]
    env.reset(seed=int(own_seed), options=None if variation is None else {"variation": variation})
