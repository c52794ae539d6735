"""What an evaluation has found so far, and the folder that keeps it. docs/evaluate.md describes the format."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
import re
import threading
from pathlib import Path
from typing import Any, Callable

from simd_client import job_folder
from simd_client.errors import SimdError
from simd_client.evaluation.settings import from_format_1, is_function
from simd_client.pool import Stopped

FORMAT = "simd-evaluation"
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


@dataclasses.dataclass
class Timing:
    """Of this call, without the episodes that an earlier one ran."""

    seconds: float = 0.0
    episodes: int = 0
    instances: int = 0
    """The most at one time."""
    batches: int = 0
    rows: int = 0
    policy_seconds: float = 0.0
    simulating_seconds: float = 0.0
    """Summed over instances: resets, steps, and starts after the first batch."""
    waiting_seconds: float = 0.0
    """Summed over instances: the time between a result and the next action."""

    def add_batch(self, rows: int, seconds: float) -> None:
        self.batches, self.rows, self.policy_seconds = self.batches + 1, self.rows + rows, self.policy_seconds + seconds

    @property
    def held_up_by(self) -> str | None:
        if not self.batches:
            return None
        return "policy" if self.waiting_seconds > self.simulating_seconds else "simulators"

    def __str__(self) -> str:
        if not (self.batches and self.episodes and self.simulating_seconds):
            return ""
        share = self.waiting_seconds / (self.waiting_seconds + self.simulating_seconds)
        verdict = f"The simulators held the run up: they worked {1 - share:.0%} of their time."
        if self.held_up_by == "policy":
            verdict = f"The policy held the run up: instances waited for it {share:.0%} of their time."
        return (
            f"It took {self.seconds:.1f} s: {self.episodes / self.seconds * 3600:,.0f} episodes an hour, "
            f"{self.instances} at a time. A batch had {self.rows / self.batches:.1f} rows and took "
            f"{self.policy_seconds / self.batches * 1e3:.0f} ms.\n{verdict}"
        )


class Results:
    def __init__(self, settings: dict[str, Any], folder: Path | None = None, is_format_1: bool = False) -> None:
        self.settings, self.folder, self.is_format_1, self.timing = settings, folder, is_format_1, Timing()
        self.records: list[dict[str, Any]] = []
        self.packages: dict[str, dict[str, str]] = {}
        """For each task, the versions that its env ran."""
        self._stored_packages: dict[str, dict[str, str]] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def resume(self, folder: Path, describe: Callable[[int], dict[str, Any]]) -> None:
        """Takes in the episodes that stand. `describe(n)` gives the settings that are asked for, were there n."""
        stored = read_folder(folder)
        asked = describe(min(self.settings["episodes"], stored.settings["episodes"]))
        asked["tasks"] = {name: task for name, task in asked["tasks"].items() if name in stored.settings["tasks"]}
        asked["policy_id"] = stored.settings.get("policy_id") and asked["policy_id"]
        MANIFEST.require_same(folder, stored.settings, asked, is_function if stored.is_format_1 else None)
        # An episode that failed before its first action has told nothing of the policy.
        self.records = [record for record in stored.records if record["steps"] or not record["error"]]
        self.packages = stored.packages

    def note_packages(self, task: str, packages: dict[str, str]) -> None:
        with self._lock:
            known = self.packages.setdefault(task, {})
            for name, version in packages.items():
                known[name] = ", ".join(dict.fromkeys([*known.get(name, version).split(", "), version]))

    def add(
        self, task: str, index: int, outcome: dict[str, Any], journal: bytes | None = None, video: Path | None = None
    ) -> None:
        episode = {"task": task, "index": index, "seed": self.settings["seed"] + index}
        no_result: dict[str, Any] = {"success": None, "reward": 0.0, "steps": 0, "error": None, "attempts": 0}
        record = {**episode, **no_result, "metrics": {}, **outcome}
        if error := record["error"]:
            record["error"] = f"{type(error).__name__}: {error}"
        with self._lock:
            if self._is_closed:
                raise Stopped
            self.records.append(record)
            self.timing.episodes += 1
            if self.folder:
                require_manifest(self.folder)
                if self.packages != self._stored_packages:
                    self.write_manifest(self.folder)
                _write_episode(self.folder, record, journal, video)

    def write_manifest(self, folder: Path) -> None:
        self._stored_packages = copy.deepcopy(self.packages)
        MANIFEST.write(folder, FORMAT, settings=self.settings, packages=self.packages)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True


def read_folder(folder: Path) -> Results:
    manifest = MANIFEST.read(folder)
    try:
        is_format_1 = manifest["version"] == 1
        settings = from_format_1(manifest["settings"]) if is_format_1 else manifest["settings"]
        results = Results(settings, folder, is_format_1)
        results.packages = {task: {**own} for task, own in manifest.get("packages", {}).items()}
        tasks, episodes = settings["tasks"].keys(), range(settings["episodes"])
        records = (_read_episode(folder, task, index, settings["seed"] + index) for task in tasks for index in episodes)
        results.records = list(filter(None, records))
    except (LookupError, TypeError, AttributeError) as error:
        raise MANIFEST.damage(folder, repr(error)) from None
    return results


def _read_episode(folder: Path, task: str, index: int, seed: int) -> dict[str, Any] | None:
    path = folder / episode_file(task, index, ".json")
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


def _write_episode(folder: Path, record: dict[str, Any], journal: bytes | None, video: Path | None) -> None:
    """The record comes last, since it is what says that the episode is finished."""
    journal_file, video_file, record_file = (
        folder / episode_file(record["task"], record["index"], suffix) for suffix in (".journal", ".mp4", ".json")
    )
    for stale in (journal_file, video_file):
        stale.unlink(missing_ok=True)
    if journal:  # It holds the env's kwargs, or a pickle of its callable.
        job_folder.write(folder, journal_file, journal, mode=0o600)
    if video:
        video_file.parent.mkdir(parents=True, exist_ok=True)
        video.replace(video_file)
    metrics = {key: _storable(value) for key, value in record["metrics"].items()}
    job_folder.write_json(folder, record_file, {**record, "reward": _storable(record["reward"]), "metrics": metrics})


def _storable(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else repr(number)


def read_journal(folder: Path, task: str, index: int) -> bytes | None:
    path = folder / episode_file(task, index, ".journal")
    return path.read_bytes() if path.exists() else None


def require_manifest(folder: Path) -> None:
    if not MANIFEST.is_in(folder):
        raise BadEvaluationFolder(f"{folder} was deleted or moved during the run")
