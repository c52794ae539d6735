"""A folder that one job at a time adds to. A file has its name only once it is whole and on disk."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from simd_client.wire import linux

_LOCK, _PARTIAL = ".simd-lock", ".simd-partial-"


@contextlib.contextmanager
def claim(folder: Path, manifest: str, refusal: type[Exception], job: str) -> Iterator[None]:
    """Keeps other jobs out, and clears away what a killed one left."""
    if folder.exists() and not folder.is_dir():
        raise refusal(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / manifest).exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise refusal(f"{folder} holds other files and no {manifest}; choose an empty or new folder")
    with open(folder / _LOCK, "ab") as lock:
        try:
            _lock(lock)
        except (BlockingIOError, PermissionError):
            raise refusal(f"another {job} is writing to {folder}") from None
        for path in folder.glob(f"{_PARTIAL}*"):
            _remove(path)
        yield


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    elif linux.try_lock(file) is False:
        raise BlockingIOError


def partial_path(folder: Path) -> Path:
    """A new name, which no reader takes for an episode."""
    return folder / (_PARTIAL + secrets.token_hex(8))


@contextlib.contextmanager
def atomically(folder: Path, path: Path) -> Iterator[Path]:
    """What is made at the yielded path becomes `path`."""
    partial = partial_path(folder)
    try:
        yield partial
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    finally:
        _remove(partial)


@contextlib.contextmanager
def synced(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write(folder: Path, path: Path, data: bytes, mode: int = 0o666) -> None:
    with atomically(folder, path) as partial, synced(partial, mode) as file:
        file.write(data)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
