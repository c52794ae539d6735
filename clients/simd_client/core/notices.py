"""News that is no call's result: output, warnings, and other code than before."""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
import warnings
from typing import Any

from simd_client.daemons import terminal
from simd_client.errors import SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.wire.decoding import plan_for

_MOST_NAMED = 5


class Notices:
    is_silent = False

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._name = recipe, recipe.env
        self.code: dict[str, str] = {}
        """The version of each package and the hash of each module, as the run's first process had them."""
        self._has_other_code = False
        self._warned_of: set[str] = set()

    def hear(self, kind: str, news: Any) -> None:
        if kind == "output":
            for row, stream, text in json.loads(news):
                terminal.show(row, stream, text)
        elif kind == "spec":
            self._recipe.note_specs([news])
        elif kind in ("remark", "replayed"):
            self._warn(
                news.replace(" exactly", ", with the same results but other code") if self._has_other_code else news
            )
        elif kind == "code":
            self._check_code(news)
        else:
            self.warn_once(news)

    def _check_code(self, code: dict[str, Any]) -> None:
        """Notices a worker that runs other code than the earlier ones did, or than this program has imported."""
        changes = [
            f"{name} is {version}, not {self.code[name]}"
            for name, version in code["packages"].items()
            if self.code.setdefault(name, version) != version
        ]
        for name, file in code["files"].items():
            if f"{name}.py" not in self.code and (own := _imported_otherwise(name, file["sha256"])):
                self.warn_once(
                    f"{self._name} runs {file['path']}, which differs from the module {name} that this program has "
                    f"imported from {own}. Check `path` and `python` in the daemon's config."
                )
            if self.code.setdefault(f"{name}.py", file["sha256"]) != file["sha256"]:
                changes.append(f"{file['path']} has changed (SHA-256 {file['sha256'][:8]})")
        if changes:
            self._has_other_code = True
            named = "; ".join(changes[:_MOST_NAMED]) + ("; and more" if len(changes) > _MOST_NAMED else "")
            self.warn_once(
                f"a process of {self._name} runs other code than the first one did: {named}. Results now mix the two."
            )

    def warn_of_placeholders(self, layout: bytes) -> None:
        for name in plan_for(layout).placeholders:
            self.warn_once(f"{self._name} returned a {name}, which cannot travel; a Placeholder stands for it")

    def warn_once(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        if not self.is_silent:
            warnings.warn(text, SimdWarning, stacklevel=2)


def _imported_otherwise(name: str, sha256: str) -> str | None:
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    # An env may well have its own interpreter, with other versions of what is installed.
    if isinstance(path, str) and "-packages" not in path and name != "__main__":
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return path if hashlib.sha256(file.read()).hexdigest() != sha256 else None
    return None
