"""Reads a demo folder. Arrays stay on disk until they are asked for."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Mapping, Sequence, overload

import numpy as np

from simd_client.demos.format import EPISODE_FACTS, BadDemoFolder, episode_path, read_manifest, stored_indices


def load(folder: str | os.PathLike[str]) -> Demos:
    """The episodes that are in `folder` now, in order. It is safe while a collection goes on."""
    return Demos(Path(folder).expanduser().absolute())


class Episode(Mapping[str, Any]):
    """Maps each field to its array, with time first. Every look-up reads the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as archive:
            self._fields = [name[: -len(".npy")] for name in archive.namelist() if name.endswith(".npy")]
            facts = json.loads(archive.read(EPISODE_FACTS))
            self.index: int = facts["index"]
            self.length: int = facts["length"]
            """The number of frames."""
            self.descriptions: list[str] = facts["descriptions"]
            self.start: dict[str, Any] = facts["start"]
            """For `env.reset(options={"reset_to_demo": episode.start})`."""
            self.task: str = self.start["task"]
            self.variation: int = self.start["variation"]

    @contextlib.contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise BadDemoFolder(f"{self.path} is damaged ({error}). Delete it, and collect again.") from None

    def __getitem__(self, field: str) -> Any:
        if field not in self:
            raise KeyError(f"{field!r} was not recorded; this episode has {', '.join(self._fields)}")
        with self._open() as archive, archive.open(f"{field}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def __contains__(self, field: object) -> bool:
        return field in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Episode {self.index}: {self.task}, variation {self.variation}, {self.length} frames>"


class Demos(Sequence[Episode]):
    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder)
        self.folder = folder
        self.seed: int = manifest["seed"]
        self.settings: dict[str, Any] = manifest["settings"]
        """The task, robot, cameras and so on with which they were recorded."""
        self._indices = stored_indices(folder)

    @overload
    def __getitem__(self, position: int) -> Episode: ...
    @overload
    def __getitem__(self, position: slice) -> list[Episode]: ...
    def __getitem__(self, position: int | slice) -> Episode | list[Episode]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        return Episode(episode_path(self.folder, self._indices[position]))

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"<Demos: {len(self)} of {self.settings.get('task')} in {self.folder}>"
