"""The demo folder: a manifest, and one NumPy archive for each episode. docs/rlbench.md specifies it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from simd_client.errors import SimdError

FORMAT, VERSION = "simd-demos", 1
DATASET_FORMAT = "simd-rlbench-dataset"
"""Of a manifest in a task's folder of RLBench's own layout."""
MANIFEST = "demos.json"
EPISODE_FACTS = "episode.json"
"""The one member of an archive that is not an array."""


class BadDemoFolder(SimdError):
    """The folder cannot be read, or added to, as a set of demos."""


def episode_path(folder: Path, index: int) -> Path:
    return folder / f"episode-{index:06d}.npz"


def stored_indices(folder: Path) -> list[int]:
    matches = (re.fullmatch(r"episode-([0-9]{6}|[1-9][0-9]{6,})\.npz", path.name) for path in folder.iterdir())
    return sorted(int(match[1]) for match in matches if match)


def read_manifest(folder: Path, format: str = FORMAT) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise BadDemoFolder(f"{folder} is not a folder of demos: it has no {MANIFEST}") from None
    except ValueError as error:
        raise BadDemoFolder(f"{path} is damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") not in (FORMAT, DATASET_FORMAT):
        raise BadDemoFolder(f"{path} was not written by simd")
    if manifest["format"] != format:
        raise BadDemoFolder(f"{folder} is in {'simd' if format == DATASET_FORMAT else 'RLBench'}'s own layout")
    if manifest.get("version") != VERSION:
        raise BadDemoFolder(f"{folder} has format version {manifest.get('version')}, and this simd reads {VERSION}")
    if not (isinstance(manifest.get("seed"), int) and isinstance(manifest.get("settings"), dict)):
        raise BadDemoFolder(f"{path} is damaged: it lacks the seed or the settings")
    return manifest
