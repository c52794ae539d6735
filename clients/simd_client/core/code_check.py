"""Notices workers that run other code than the earlier ones did, or than this program has imported."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from typing import Any

_MOST_NAMED = 5


class CodeCheck:
    def __init__(self, env: str) -> None:
        self._env = env
        self._packages: dict[str, str] = {}
        self._hashes: dict[str, str] = {}

    def warnings_for(self, code: dict[str, Any]) -> Iterator[str]:
        """`code` is what a worker says that it runs."""
        changes = [
            f"{name} is {version}, not {self._packages[name]}"
            for name, version in code["packages"].items()
            if self._packages.setdefault(name, version) != version
        ]
        for name, file in code["files"].items():
            if name not in self._hashes and (own := _differing_twin(name, file["sha256"])):
                yield (
                    f"{self._env} runs {file['path']}, which differs from the module {name} that this program has "
                    f"imported from {own}. Check `path` and `python` in the daemon's config."
                )
            if self._hashes.setdefault(name, file["sha256"]) != file["sha256"]:
                changes.append(f"{file['path']} has changed")
        if changes:
            named = "; ".join(changes[:_MOST_NAMED]) + ("; and more" if len(changes) > _MOST_NAMED else "")
            yield f"a process of {self._env} runs other code than the first one did: {named}. Results now mix the two."


def _differing_twin(name: str, sha256: str) -> str | None:
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    # An env may well have its own interpreter, with other versions of what is installed.
    if isinstance(path, str) and "-packages" not in path and name != "__main__":
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return path if hashlib.sha256(file.read()).hexdigest() != sha256 else None
    return None
