"""A folder that one job at a time adds to. A file has its name only once it is whole and on disk."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

from simd_client.wire import linux

_LOCK, _PARTIAL = ".simd-lock", ".simd-partial-"


class Manifest(NamedTuple):
    """The file that says what a kind of folder holds, and with which settings it was begun."""

    name: str
    formats: tuple[str, ...]
    version: int
    """The latest. Earlier ones are read too."""
    job: str
    refusal: type[Exception]

    def is_in(self, folder: Path) -> bool:
        return (folder / self.name).is_file()

    @contextlib.contextmanager
    def claim(self, folder: Path) -> Iterator[None]:
        """Keeps other jobs out, and clears away what a killed one left."""
        if folder.exists() and not folder.is_dir():
            raise self.refusal(f"{folder} is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        if self.is_in(folder):
            self.read(folder)
        elif any(not path.name.startswith(".") for path in folder.iterdir()):
            raise self.refusal(f"{folder} holds other files and no {self.name}; choose an empty or new folder")
        with open(folder / _LOCK, "ab") as lock:
            try:
                _lock(lock)
            except (BlockingIOError, PermissionError):
                raise self.refusal(f"another {self.job} is writing to {folder}") from None
            for path in folder.glob(f"{_PARTIAL}*"):
                _remove(path)
            yield

    def read(self, folder: Path) -> dict[str, Any]:
        if not self.is_in(folder):
            raise self.refusal(f"{folder} holds no {self.job}: it has no {self.name}")
        try:
            stored = dict(json.loads((folder / self.name).read_bytes()))
        except (ValueError, TypeError) as error:
            raise self.damage(folder, error) from None
        if stored.get("format") not in self.formats:
            raise self.refusal(f"{folder / self.name} was not written by simd")
        if (version := stored.get("version")) not in range(1, self.version + 1):
            raise self.refusal(f"{folder} has format version {version!r}, and this simd reads up to {self.version}")
        return stored

    def damage(self, folder: Path, cause: object) -> Exception:
        return self.refusal(f"{folder / self.name} is damaged: {cause}. Restore it, or use another folder.")

    def write(self, folder: Path, format: str, **content: Any) -> None:
        write_json(folder, folder / self.name, {"format": format, "version": self.version, **content})

    def require_same(self, folder: Path, stored: Any, asked: Any, skips: Callable[[Any], bool] | None = None) -> None:
        if changes := "".join(f"\n  {change[:300]}" for change in list(differences(stored, asked, skips))[:20]):
            raise self.refusal(f"{folder} was begun with{changes}\nAsk for the same or more, or use another folder.")


def differences(stored: Any, asked: Any, skips: Callable[[Any], bool] | None = None, path: str = "") -> Iterator[str]:
    """Between two sets of settings, but for the parts of `asked` that it `skips`. A digest is not worth showing."""
    if skips and skips(asked):
        return
    if not (isinstance(stored, dict) and isinstance(asked, dict)):
        if stored != asked:
            yield f"another {path}" if "sha256:" in str(stored) else f"{path} = {stored!r}, not {asked!r}"
        return
    for key in {**stored, **asked}:
        own = f"{path}.{key}" if path else key
        if key in stored and key in asked:
            yield from differences(stored[key], asked[key], skips, own)
        else:
            yield f"{own}, which is now missing" if key in stored else f"no {own}"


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


def write_json(folder: Path, path: Path, value: dict[str, Any]) -> None:
    write(folder, path, json.dumps(value, indent=2).encode() + b"\n")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
