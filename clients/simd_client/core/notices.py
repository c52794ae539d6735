"""News that is no call's result: output, warnings, other code than before, and changes to a single env's spaces."""

from __future__ import annotations

import json
import warnings
import weakref
from typing import Any

from simd_client.core.code_check import CodeCheck
from simd_client.core.trying import Moves
from simd_client.daemons import terminal
from simd_client.errors import SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.wire.decoding import plan_for
from simd_client.wire.space_watch import SpaceWatch


class Notices:
    is_silent = False

    def __init__(self, recipe: Recipe) -> None:
        self.moves: Moves | None = None
        self._recipe, self._name, self._code_check = recipe, recipe.env, CodeCheck(recipe.env)
        self._warned_of: set[str] = set()
        self.space_watch: SpaceWatch | None = None
        self._spaces_owner: weakref.ref[Any] | None = None

    def watch_spaces(self, owner: Any, watch: SpaceWatch) -> None:
        """For a single env, whose spaces are the env's own."""
        self._spaces_owner, self.space_watch = weakref.ref(owner), watch

    def space_changes(self, closely: bool) -> list[Any]:
        """Those that the trainer has made."""
        owner = self._spaces_owner and self._spaces_owner()
        return self.space_watch.changes(owner, closely) if self.space_watch and owner is not None else []

    def hear(self, kind: str, news: Any) -> None:
        if kind == "output":
            for row, stream, text in json.loads(news):
                terminal.show(row, stream, text)
        elif kind in ("may_move", "cannot_move"):
            if self.moves:
                (self.moves.consider if kind == "may_move" else self.moves.forbid)(news)
        elif kind == "spec":
            self._recipe.note_specs([news])
        elif kind == "replay":
            self._warn(news)
        elif kind != "space":
            for text in self._code_check.warnings_for(news) if kind == "code" else [news]:
                self._warn_once(text)
        elif self.space_watch and self._spaces_owner and (owner := self._spaces_owner()) is not None:
            self.space_watch.apply(owner, *news)

    def warn_of_placeholders(self, layout: bytes) -> None:
        for name in plan_for(layout).placeholders:
            self._warn_once(f"{self._name} returned a {name}, which cannot travel; a Placeholder stands for it")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned_of:
            self._warned_of.add(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        if not self.is_silent:
            warnings.warn(text, SimdWarning, stacklevel=2)
