"""Saves what one env carries into a reset, and restores it in a new process, which can then take over at that reset."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any, Callable

from simd.worker.carrying import kinds, plain, released, sealing
from simd.worker.carrying.baseline import Baseline
from simd.worker.carrying.freezing import Freezer
from simd.worker.carrying.generators import GlobalGenerators
from simd.worker.carrying.parts import ABSENT, Fields
from simd.worker.carrying.thawing import Thawer
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from simd_client.wire.objects import PLAIN, Permission

# Their flags stand for no handle.
_STOCK_WRAPPERS = ("gymnasium.wrappers.", "gym.wrappers.", "stable_baselines3.", "simd.worker.")
_INDICES = re.compile(r"(\[\d+\])+$")


class Carrier:
    def __init__(
        self, env: Any, was_used: bool = False, seal_key: str | None = None, permission: Permission = PLAIN
    ) -> None:
        """The env is taken to be as it was built, unless it `was_used`."""
        self._seal_key, self._permission = seal_key, permission
        self._unseen = ["what an earlier client changed"] if was_used else []
        self._env, self._core, self._globals = env, env.unwrapped, GlobalGenerators()
        self._has_np_random = bool(getattr(type(self._core), "np_random", None))
        self._baseline = Baseline(env, self._globals.objects)
        self._freezer = Freezer(self._baseline)
        self._constants = plain.dump(self._baseline.constants) if self._baseline.constants else b""
        self._arguments: dict[str, Any] | None = None
        """Of the latest reset."""
        self._first_flags: list[tuple[Fields, Any, Any]] = []

    def note_reset(self, arguments: dict[str, Any]) -> None:
        is_first, self._arguments = self._arguments is None, arguments
        if is_first:
            self._freezer.has_run = True
            self._freezer.changes()  # Tells the flags that this reset set from those that come with later handles.
            self._first_flags = list(self._flags_that_turned())

    def _flags_that_turned(self) -> Iterator[tuple[Fields, Any, Any]]:
        """A first reset may have opened something in a library, and kept only a flag, a name or a number for it."""
        for part in self._baseline.may_have_changed():
            owner = type(self._baseline.find(part.path))
            if isinstance(part, Fields) and not kinds.name_of(owner).startswith(_STOCK_WRAPPERS):
                for key, value in part.changed().items():
                    built = part.built.get(key, ABSENT)
                    is_first_value = built is None and type(value) in (int, str) and value != 0
                    if value is True or (value is False and built is True) or is_first_value:
                        yield part, key, value

    def save(self) -> dict[str, Any]:
        if self._has_np_random:
            getattr(self._core, "np_random", None)  # Or an unseeded reset would make one that nothing could repeat.
        hooked, freezer = self._baseline.hooked, self._freezer
        saved: dict[str, Any] = {"hooks": self._ask_hooks()} if hooked else {}
        changes = freezer.changes()
        constants = self._constants if freezer.has_run else None
        saved["found"] = plain.dump((changes, [*freezer.left_out, *self._unseen], constants))
        if self._seal_key:
            saved["seal"] = sealing.seal(self._seal_key, saved["found"])
        saved["globals"] = self._globals.read()
        if freezer.handles or [key for part, key, flag in self._first_flags if part.target.get(key) is flag]:
            saved["opening_reset"] = self._arguments
        return saved

    def _ask_hooks(self) -> dict[str, Any]:
        return {path: layer.simd_get_state() for path, layer in self._baseline.hooked.items()}

    def restore(self, saved: dict[str, Any], reset: Callable[[dict[str, Any]], object]) -> list[str]:
        """Returns the names of what may have changed in the old process, and is not the same here."""
        if "found" not in saved:
            released.restore(self._env, saved)
            return []
        changes, left_out, constants = plain.load(saved["found"])
        if saved.get("opening_reset") is not None and self._arguments is None:
            with contextlib.suppress(Exception):  # What it fails to open is found missing below.
                reset(saved["opening_reset"])
        thawer, hooks = Thawer(self._baseline), saved.get("hooks", {})
        is_trusted = not self._seal_key or sealing.is_sealed(self._seal_key, saved)
        thawer.put(changes if is_trusted else sealing.only_generators(changes, self._baseline))
        for path, layer in self._baseline.hooked.items():
            if path in hooks:
                layer.simd_set_state(hooks[path])
        self._freezer.has_run |= constants is not None
        names = {*left_out, *thawer.left_out, *self._differences(changes, thawer.own)}
        names.update(self._drawn_at_build(plain.load(constants) if constants else {}, changes))
        now = self._ask_hooks()
        names.update(
            f"{path}.simd_get_state()" for path in hooks if not _same(self._permission, hooks[path], now.get(path))
        )
        self._globals.write(saved["globals"])
        return sorted({_INDICES.sub("", name) for name in names})

    def _differences(self, recorded: dict[str, Any], own: set[tuple[str, Any]]) -> Iterator[str]:
        now, parts = self._freezer.changes(), {part.path: part for part in self._baseline.parts}
        for path, changes in recorded.items():
            part, found = parts.get(path), now.get(path)
            if not isinstance(part, Fields) or len(changes) == 1:
                if not _equal(changes, self._freezer.whole(part) if found is None and part and part.views() else found):
                    yield path
                continue
            for key, frozen in changes[0].items():
                # A value may be the very object that this process was built with.
                present = found[0][key] if found and key in found[0] else self._freezer.one(part, key)
                if (path, key) not in own and not _equal(frozen, present):
                    yield part.name(key)

    def _drawn_at_build(self, theirs: dict[str, int], changes: dict[str, Any]) -> Iterator[str]:
        """What never changed, and yet is not the same in two builds."""
        parts = {part.path: part for part in self._baseline.parts if isinstance(part, Fields)}
        carried = {*changes}
        for path in changes.keys() & parts.keys():
            carried.update(map(parts[path].name, changes[path][0]) if len(changes[path]) > 1 else ())
        below = tuple(f"{path}{mark}" for path in carried - parts.keys() for mark in ".[")
        for path, checksum in self._baseline.constants.items():
            if theirs.get(path, checksum) != checksum and path not in carried and not path.startswith(below):
                yield path


def _equal(first: Any, second: Any) -> bool:
    return bool(first == second) or repr(first) == repr(second)  # The latter for NaN.


def _same(permission: Permission, *states: Any) -> bool:
    """As the wire has them, since one of them has crossed it."""
    return _equal(*(encode(decode(*encode(state, True, permission), permission), True, permission) for state in states))
