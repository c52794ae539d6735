"""Adds to a demo folder. A file has its name only once it is whole and on disk."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Callable

import numpy as np

from simd_client.demos.format import (
    EPISODE_FACTS,
    MANIFEST,
    VERSION,
    BadDemoFolder,
    episode_path,
    read_manifest,
)
from simd_client.wire import linux

_LOCK, _PARTIAL = ".simd-lock", ".simd-partial-"
_DESCRIPTIONS = "variation_descriptions.pkl"
_PIECE_BYTES = 4 * 2**20


@contextlib.contextmanager
def claim(folder: Path, format: str) -> Iterator[None]:
    """Keeps other collections out, and clears away what a killed one left."""
    if folder.exists() and not folder.is_dir():
        raise BadDemoFolder(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MANIFEST).exists():
        read_manifest(folder, format)
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise BadDemoFolder(f"{folder} holds other files and no {MANIFEST}; choose an empty or new folder")
    with open(folder / _LOCK, "ab") as lock:
        try:
            _lock(lock)
        except (BlockingIOError, PermissionError):
            raise BadDemoFolder(f"another collection is writing to {folder}") from None
        for path in folder.glob(f"{_PARTIAL}*"):
            _remove(path)
        yield


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    elif linux.try_lock(file) is False:
        raise BlockingIOError


def begin_or_resume(folder: Path, format: str, settings: dict[str, Any], seed: int | None) -> int:
    """The folder's seed. A folder never mixes demos of different settings."""
    if not (folder / MANIFEST).exists():
        # Not a constant, or a training set and a test set would be the same episodes.
        seed = secrets.randbits(32) if seed is None else seed
        new = {"format": format, "version": VERSION, "seed": seed, "settings": settings}
        with _atomically(folder, folder / MANIFEST) as partial, _synced(partial) as file:
            file.write(json.dumps(new, indent=2).encode() + b"\n")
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
        file = stack.enter_context(_synced(stack.enter_context(_atomically(folder, episode_path(folder, index)))))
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
    with _atomically(folder, episode) as partial:
        for name, size in demo["files"].items():
            path = partial.joinpath(*map(plain_name, name.split("/")))
            while len(waiting) < size:
                waiting += next(pieces).tobytes()
            with _synced(path) as file:
                file.write(waiting[:size])
            del waiting[:size]
        beside_episodes = episode.parents[1] / _DESCRIPTIONS
        if describes_variation and not beside_episodes.exists():
            with _atomically(folder, beside_episodes) as copy, _synced(copy) as file:
                file.write((partial / _DESCRIPTIONS).read_bytes())


def plain_name(name: str) -> str:
    """A name that comes from the daemon must not lead out of the folder."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise BadDemoFolder(f"{name!r} cannot name a file or folder of a dataset")
    return name


@contextlib.contextmanager
def _atomically(folder: Path, path: Path) -> Iterator[Path]:
    """What is made at the yielded path becomes `path`. It lies in `folder`, where no reader takes it for an episode."""
    partial = folder / (_PARTIAL + secrets.token_hex(8))
    try:
        yield partial
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    finally:
        _remove(partial)


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
