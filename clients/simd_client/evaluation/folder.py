"""An evaluation's folder. docs/evaluate.md describes the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any, Callable, Dict

from simd_client import job_folder
from simd_client.errors import SimdError
from simd_client.evaluation.settings import from_format_1, is_function

Packages = Dict[str, Dict[str, str]]
"""For each task, the versions that its env ran."""

FORMAT, PAGE = "simd-evaluation", "report.html"
_FIELDS: dict[str, tuple[type, ...]] = {
    "task": (str,),
    "index": (int,),
    "seed": (int,),
    "success": (bool, type(None)),
    "reward": (int, float, str),
    "steps": (int,),
    "error": (str, type(None)),
    "attempts": (int,),
    "metrics": (dict,),
}


class BadEvaluationFolder(SimdError, ValueError):
    """The folder holds something else, is in use, or was begun with another env or policy."""


MANIFEST = job_folder.Manifest("evaluation.json", (FORMAT,), 2, "evaluation", BadEvaluationFolder)


def episode_file(task: str, index: int, suffix: str) -> str:
    """Relative to the folder. A name that is not plain gets a digest, so that no two share a folder on any disk."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", task.lower()).strip("_-")[:80]
    if plain != task:
        plain += "." * bool(plain) + hashlib.sha256(task.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"episodes/{plain or '_'}/{index:04}{suffix}"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings: dict[str, Any] = {}
        self.packages: Packages = {}
        self._is_format_1 = False

    def read(self) -> list[dict[str, Any]]:
        """Takes in the manifest, and returns the episodes."""
        manifest = MANIFEST.read(self.path)
        self._is_format_1 = manifest["version"] == 1
        try:
            self.settings = from_format_1(manifest["settings"]) if self._is_format_1 else manifest["settings"]
            self.packages = {task: {**own} for task, own in manifest.get("packages", {}).items()}
            tasks, episodes = self.settings["tasks"].keys(), range(self.settings["episodes"])
            records = [self._read_episode(task, index) for task in tasks for index in episodes]
        except (LookupError, TypeError, AttributeError) as error:
            raise MANIFEST.damage(self.path, repr(error)) from None
        return list(filter(None, records))

    def resume(self, describe: Callable[[int], dict[str, Any]], episodes: int) -> list[dict[str, Any]]:
        """The episodes that stand. `describe(n)` gives the settings that are asked for, were there n episodes."""
        if not MANIFEST.is_in(self.path):
            return []
        records, stored = self.read(), self.settings
        asked = describe(min(episodes, stored["episodes"]))
        asked["tasks"] = {name: task for name, task in asked["tasks"].items() if name in stored["tasks"]}
        asked["policy_id"] = stored.get("policy_id") and asked["policy_id"]
        MANIFEST.require_same(self.path, stored, asked, is_function if self._is_format_1 else None)
        # An episode that failed before its first action has told nothing of the policy.
        return [record for record in records if record["steps"] or not record["error"]]

    def begin(self, settings: dict[str, Any], packages: Packages) -> None:
        self.settings, self.packages = settings, {task: dict(own) for task, own in packages.items()}
        MANIFEST.write(self.path, FORMAT, settings=settings, packages=packages)

    def _read_episode(self, task: str, index: int) -> dict[str, Any] | None:
        path, seed = self.path / episode_file(task, index, ".json"), self.settings["seed"] + index
        if not path.exists():
            return None
        with contextlib.suppress(KeyError, TypeError, ValueError):
            stored = {"attempts": 1, "metrics": {}, **json.loads(path.read_bytes())}
            record = {name: stored[name] for name in _FIELDS if type(stored[name]) in _FIELDS[name]}
            metrics = {name: None if value is None else float(value) for name, value in record["metrics"].items()}
            start = {"start": list(map(float, stored["start"]))} if "start" in stored else {}
            is_possible = record["steps"] >= (not record["error"]) and not (record["error"] and record["success"])
            is_it = (record["task"], record["index"], record["seed"]) == (task, index, seed)
            if len(record) == len(_FIELDS) and is_possible and is_it and record["attempts"] >= 0:
                return {**record, "reward": float(record["reward"]), "metrics": metrics, **start}
        raise BadEvaluationFolder(f"{path} is damaged, or another episode's. Delete it to run it again.")

    def read_journal(self, task: str, index: int) -> bytes | None:
        path = self.path / episode_file(task, index, ".journal")
        return path.read_bytes() if path.exists() else None

    def write_episode(
        self, record: dict[str, Any], journal: bytes | None, video: Path | None, packages: Packages
    ) -> None:
        """The record comes last, since it is what says that the episode is finished."""
        journal_file, video_file, name = (
            episode_file(record["task"], record["index"], suffix) for suffix in (".journal", ".mp4", ".json")
        )
        self.require_manifest()
        if packages != self.packages:
            self.begin(self.settings, packages)
        for stale in (journal_file, video_file):
            (self.path / stale).unlink(missing_ok=True)
        if journal:  # It holds the env's kwargs, or a pickle of its callable.
            job_folder.write(self.path, self.path / journal_file, journal, mode=0o600)
        if video:
            (self.path / video_file).parent.mkdir(parents=True, exist_ok=True)
            video.replace(self.path / video_file)
        metrics = {key: _storable(value) for key, value in record["metrics"].items()}
        job_folder.write_json(self.path, name, {**record, "reward": _storable(record["reward"]), "metrics": metrics})

    def write_page(self, page: bytes) -> None:
        self.require_manifest()
        job_folder.write(self.path, self.path / PAGE, page)

    def require_manifest(self) -> None:
        if not MANIFEST.is_in(self.path):
            raise BadEvaluationFolder(f"{self.path} was deleted or moved during the run")


def _storable(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else repr(number)
