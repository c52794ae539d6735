"""Adds to a demo folder. A file has its name only once it is whole and on disk."""

from __future__ import annotations

import contextlib
import json
import math
import re
import secrets
import zipfile
from pathlib import Path
from typing import Any, Callable

import numpy as np

from simd_client.demos.format import (
    EPISODE_FACTS,
    MANIFEST,
    VERSION,
    BadDemoFolder,
    episode_path,
    read_manifest,
)
from simd_client.episodes import files

_DESCRIPTIONS = "variation_descriptions.pkl"
_PIECE_BYTES = 4 * 2**20


def claim(folder: Path, format: str) -> contextlib.AbstractContextManager[None]:
    """Keeps other collections out, and clears away what a killed one left."""
    if (folder / MANIFEST).exists():
        read_manifest(folder, format)
    return files.claim(folder, MANIFEST, BadDemoFolder, "collection")


def begin_or_resume(folder: Path, format: str, settings: dict[str, Any], seed: int | None) -> int:
    """The folder's seed. A folder never mixes demos of different settings."""
    if not (folder / MANIFEST).exists():
        # Not a constant, or a training set and a test set would be the same episodes.
        seed = secrets.randbits(32) if seed is None else seed
        new = {"format": format, "version": VERSION, "seed": seed, "settings": settings}
        files.write(folder, folder / MANIFEST, json.dumps(new, indent=2).encode() + b"\n")
    manifest = read_manifest(folder, format)
    stored = {**manifest["settings"], "seed": manifest["seed"]}
    asked = {**settings, "seed": stored["seed"] if seed is None else seed}
    changes = [
        f"{key} = {stored.get(key)!r}, not {value!r}" for key, value in asked.items() if stored.get(key) != value
    ]
    if changes:
        raise BadDemoFolder(f"{folder} was begun with {'; '.join(changes)}. Ask for the same, or use another folder.")
    return int(stored["seed"])


def write_episode(folder: Path, index: int, demo: dict[str, Any], read: Callable[[str, int, int], Any]) -> None:
    """`demo` and `read` are the env's record_demo() and read_demo. One piece is in memory at a time."""
    facts = {"index": index, **{key: demo[key] for key in ("length", "descriptions", "start")}}
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(
            files.synced(stack.enter_context(files.atomically(folder, episode_path(folder, index))))
        )
        archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1))
        archive.writestr(EPISODE_FACTS, json.dumps(facts))
        for field, layout in demo["fields"].items():
            dtype, shape = np.dtype(layout["dtype"]), tuple(layout["shape"])
            rows = max(_PIECE_BYTES // max(dtype.itemsize * math.prod(shape[1:]), 1), 1)
            with archive.open(f"{field}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for start in range(0, shape[0], rows):
                    member.write(read(field, start, start + rows).tobytes())


def write_files(
    folder: Path,
    episode: Path,
    demo: dict[str, Any],
    read: Callable[[str, int, int], Any],
    describes_variation: bool = False,
) -> None:
    """An episode in RLBench's layout, whose files `read` gives as one run of bytes."""
    pieces = (
        read("files", start, start + _PIECE_BYTES) for start in range(0, sum(demo["files"].values()), _PIECE_BYTES)
    )
    waiting = bytearray()
    with files.atomically(folder, episode) as partial:
        for name, size in demo["files"].items():
            path = partial.joinpath(*map(plain_name, name.split("/")))
            while len(waiting) < size:
                waiting += next(pieces).tobytes()
            with files.synced(path) as file:
                file.write(waiting[:size])
            del waiting[:size]
        beside_episodes = episode.parents[1] / _DESCRIPTIONS
        if describes_variation and not beside_episodes.exists():
            files.write(folder, beside_episodes, (partial / _DESCRIPTIONS).read_bytes())


def plain_name(name: str) -> str:
    """A name that comes from the daemon must not lead out of the folder."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise BadDemoFolder(f"{name!r} cannot name a file or folder of a dataset")
    return name
