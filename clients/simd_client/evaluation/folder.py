"""An evaluation's folder. docs/evaluate.md describes the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from simd_client.episodes import files
from simd_client.errors import SimdError
from simd_client.evaluation.settings import differences

FORMAT, VERSION = "simd-evaluation", 1
MANIFEST, PAGE = "evaluation.json", "report.html"
_FIELDS: dict[str, Any] = {
    "task": str,
    "index": int,
    "seed": int,
    "success": (bool, type(None)),
    "reward": (int, float, str),
    "steps": int,
    "error": (str, type(None)),
}


class BadEvaluationFolder(SimdError, ValueError):
    """The folder holds something else, is in use, or was begun with other settings."""


def episode_file(task: str, index: int, suffix: str) -> str:
    """Relative to the folder. A name that is not plain gets a digest, so that no two share a folder on any disk."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", task.lower()).strip("_-")[:80]
    if plain != task:
        plain += "." * bool(plain) + hashlib.sha256(task.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"episodes/{plain or '_'}/{index:04}{suffix}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def claim(self, settings: dict[str, Any]) -> Iterator[None]:
        """Begins an evaluation here, or checks that it is the one that was begun."""
        with files.claim(self.path, MANIFEST, BadEvaluationFolder, "evaluation"):
            if not (self.path / MANIFEST).exists():
                self._write_json(MANIFEST, {"format": FORMAT, "version": VERSION, "settings": settings})
            if changes := list(differences(self._read_settings(), settings)):
                listed = "\n  ".join(change[:300] for change in changes[:20])
                raise BadEvaluationFolder(
                    f"{self.path} was begun with\n  {listed}\nAsk for the same, or use another `out`."
                )
            yield

    def _read_settings(self) -> Any:
        manifest = self._read_json(self.path / MANIFEST)
        if manifest.get("format") != FORMAT or not isinstance(manifest.get("settings"), dict):
            raise BadEvaluationFolder(f"{self.path / MANIFEST} is not the manifest of an evaluation by simd")
        if manifest.get("version") != VERSION:
            raise BadEvaluationFolder(
                f"{self.path} has version {manifest.get('version')!r} of the format, and this simd reads {VERSION}"
            )
        return manifest["settings"]

    def read_episode(self, task: str, index: int) -> dict[str, Any] | None:
        path = self.path / episode_file(task, index, ".json")
        if not path.exists():
            return None
        record = self._read_json(path)
        with contextlib.suppress(KeyError, ValueError):
            is_whole = all(isinstance(record[name], kinds) for name, kinds in _FIELDS.items())
            if is_whole and (record["task"], record["index"]) == (task, index):
                return {**{name: record[name] for name in _FIELDS}, "reward": float(record["reward"])}
        raise BadEvaluationFolder(f"{path} is not that episode's record. Delete it to have the episode run again.")

    def write_episode(self, record: dict[str, Any], journal: bytes | None, video: Path | None) -> None:
        """The record comes last, since it is what says that the episode is finished."""
        journal_file, video_file, name = (
            episode_file(record["task"], record["index"], suffix) for suffix in (".journal", ".mp4", ".json")
        )
        for stale in (journal_file, video_file):
            (self.path / stale).unlink(missing_ok=True)
        if journal:
            self.write(journal_file, journal)
        if video:
            (self.path / video_file).parent.mkdir(parents=True, exist_ok=True)
            video.replace(self.path / video_file)
        reward = record["reward"]
        self._write_json(name, {**record, "reward": reward if math.isfinite(reward) else repr(reward)})

    def write(self, name: str, data: bytes) -> None:
        files.write(self.path, self.path / name, data)

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        self.write(name, json.dumps(value, indent=2).encode() + b"\n")

    def _read_json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            remedy = "Restore it, or use another `out`." if path.name == MANIFEST else "Delete it to run it again."
            raise BadEvaluationFolder(f"{path} is damaged: {error}. {remedy}") from None
