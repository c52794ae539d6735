"""Saves what one env carries into a reset, and restores it in a new process, which can then take over at that reset."""

from __future__ import annotations

import contextlib
import hmac
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import numpy as np

from simd.worker.carrying import generators, kinds
from simd.worker.carrying.freezing import OWN, Freezer, holds
from simd.worker.carrying.inventory import Inventory
from simd.worker.carrying.native import dump_plain, load_plain
from simd.worker.carrying.parts import ABSENT, Fields, NativePart
from simd.worker.carrying.thawing import Thawer
from simd.worker.layers import layers, outermost, unadapted
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.spaces import parts_of, set_generator_states

# Their flags stand for no handle.
_STOCK_WRAPPERS = ("gymnasium.wrappers.", "gym.wrappers.", "stable_baselines3.", "simd.")
_INDICES = re.compile(r"(\[\d+\])+$")
_MOST_NAMED = 10
_PROGRAMS = "what other programs keep for it"


class Carrier:
    def __init__(
        self,
        env: Any,
        was_used: bool = False,
        seal_key: str | None = None,
        permission: Permission = PLAIN,
        has_programs: bool = False,
    ) -> None:
        """The env is taken to be as it was built, unless it `was_used`."""
        self._seal_key, self._permission, self._has_programs = seal_key, permission, has_programs
        self._unseen = ["what an earlier client changed"] if was_used else []
        self._env, self._core, self._globals = env, env.unwrapped, generators.GlobalGenerators()
        self._inventory = Inventory(env, self._globals.objects)
        self._freezer = Freezer(self._inventory)
        self._constants = dump_plain(self._inventory.constants) if self._inventory.constants else b""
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
        for part in self._inventory.may_have_changed():
            owner = type(self._inventory.find(part.path))
            if isinstance(part, Fields) and not kinds.name_of(owner).startswith(_STOCK_WRAPPERS):
                for key, value in part.changed().items():
                    of_the_class = ABSENT if key == "_np_random_seed" else getattr(owner, str(key), ABSENT)
                    built = part.built.get(key, of_the_class)
                    is_first_value = built is None and type(value) in (int, str) and value != 0
                    if value is True or (value is False and built is True) or is_first_value:
                        yield part, key, value

    def save(self) -> dict[str, Any]:
        if getattr(type(self._core), "np_random", None):
            getattr(self._core, "np_random", None)  # Or an unseeded reset would make one that nothing could repeat.
        hooked, freezer = self._inventory.hooked, self._freezer
        saved: dict[str, Any] = {"hooks": self._ask_hooks()} if hooked else {}
        saved["found"] = dump_plain((freezer.changes(), self._unseen, self._constants))
        if freezer.has_run and (freezer.has_connections or self._has_programs):
            freezer.unread.add(_PROGRAMS)
        saved["missing"], saved["unread"] = _listed(freezer.missing), _listed(freezer.unread)
        saved["has_run"] = freezer.has_run
        if self._seal_key:
            saved["seal"] = self._seal(saved["found"])
        saved["globals"] = self._globals.read()
        if freezer.handles or [key for part, key, flag in self._first_flags if part.target.get(key) is flag]:
            saved["opening_reset"] = self._arguments
        return saved

    def _ask_hooks(self) -> dict[str, Any]:
        return {path: layer.simd_get_state() for path, layer in self._inventory.hooked.items()}

    def restore(self, saved: dict[str, Any], reset: Callable[[dict[str, Any]], object]) -> dict[str, str]:
        """Names what is not as in the old process: "missing", "unread", or "unlike" in any new build."""
        if "found" not in saved:
            _restore_format_2(self._env, saved)
            return {}
        changes, unlike, constants = load_plain(saved["found"])
        if saved.get("opening_reset") is not None and self._arguments is None:
            with contextlib.suppress(Exception):  # What it fails to open is found missing below.
                reset(saved["opening_reset"])
        thawer, hooks = Thawer(self._inventory), saved.get("hooks", {})
        if _PROGRAMS in saved.get("unread", ""):
            # What the first reset put in the place of None may be an id that this process's own program gave out.
            for part, key, value in self._first_flags:
                if type(value) is not bool and len(frozen := changes.get(part.path, ())) > 1:
                    thawer.own.add((part.path, key))
                    thawer.unread.update([part.name(key)] if frozen[0].get(key) not in (value, (OWN,)) else [])
        # On a restricted daemon, a state that its workers did not make could set what `allowed_attributes` forbids.
        is_trusted = not self._seal_key or hmac.compare_digest(self._seal(saved["found"]), saved.get("seal", b""))
        thawer.put(changes if is_trusted else _only_generators(changes, self._inventory))
        for path, layer in self._inventory.hooked.items():
            if path in hooks:
                layer.simd_set_state(hooks[path])
        self._freezer.has_run |= saved.get("has_run", constants is not None)
        differing, now = dict(self._differences(changes, thawer.own)), self._ask_hooks()
        for path in hooks:
            if not _same(self._permission, hooks[path], now.get(path)):
                differing[f"{path}.simd_get_state()"] = None
        unlike += self._drawn_at_build(load_plain(constants) if constants else {}, changes)
        self._globals.write(saved["globals"])
        if "missing" not in saved:  # Format 3 has no history to fall back on.
            return {"unlike": _listed({*unlike, *differing, *thawer.unread})}
        unread = thawer.unread | {name for name, frozen in differing.items() if holds(frozen, kinds.UNKNOWN)}
        return {
            "missing": _listed([*differing.keys() - unread, *saved["missing"].split(", ")]),
            "unread": _listed([*unread, *saved["unread"].split(", ")]),
            "unlike": _listed(unlike),
        }

    def _seal(self, found: bytes) -> bytes:
        return hmac.digest(str(self._seal_key).encode(), found, "sha256")

    def _differences(self, recorded: dict[str, Any], own: set[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Each name, with what it should have become."""
        now, parts = self._freezer.changes(), self._inventory.by_path
        for path, changes in recorded.items():
            part, found = parts.get(path), now.get(path)
            if not isinstance(part, Fields) or len(changes) == 1:
                present = self._freezer.contents(part) if found is None and part and part.views() else found
                if not _equal(changes, present):
                    yield path, changes
                continue
            for key, frozen in changes[0].items():
                # A value may be the very object that this process was built with.
                present = found[0][key] if found and key in found[0] else self._freezer.one(part, key)
                if (path, key) not in own and not _equal(frozen, present):
                    yield part.name(key), frozen

    def _drawn_at_build(self, theirs: dict[str, int], changes: dict[str, Any]) -> Iterator[str]:
        """What never changed, and yet is not the same in two builds."""
        parts = {part.path: part for part in self._inventory.parts if isinstance(part, Fields)}
        carried = {*changes}
        for path in changes.keys() & parts.keys():
            carried.update(map(parts[path].name, changes[path][0]) if len(changes[path]) > 1 else ())
        below = tuple(f"{path}{mark}" for path in carried - parts.keys() for mark in ".[")
        for path, checksum in self._inventory.constants.items():
            if theirs.get(path, checksum) != checksum and path not in carried and not path.startswith(below):
                yield path


def _listed(names: Iterable[str]) -> str:
    if not names:
        return ""
    distinct = sorted({_INDICES.sub("", name) for name in names if name}, key=lambda name: (name != _PROGRAMS, name))
    return ", ".join(distinct[:_MOST_NAMED]) + (", ..." if len(distinct) > _MOST_NAMED else "")


def _only_generators(changes: dict[str, Any], inventory: Inventory) -> dict[str, Any]:
    kept = {}
    for part in (part for part in inventory.parts if part.path in changes):
        if isinstance(part, NativePart) and part.native in generators.NATIVES.values():
            kept[part.path] = changes[part.path]
        elif isinstance(part, Fields) and not part.is_dict:
            own = changes[part.path][0].get("_np_random")
            if type(own) is tuple and own[0] == kinds.NATIVE and own[2] in generators.NATIVES:
                kept[part.path] = ({"_np_random": own}, (), None)
    return kept


def _restore_format_2(env: Any, saved: dict[str, Any]) -> None:
    """It has generators, and what the layers' hooks gave. So has format 1."""
    cores = (unadapted(layer) for layer in layers(env))
    for layer, state in zip((core for core in cores if hasattr(type(core), "simd_get_state")), saved["layers"]):
        layer.simd_set_state(state)
    for name, states in saved.get("spaces", {}).items():
        set_generator_states(dict(parts_of(getattr(outermost(env), name))), states)
    states, core = saved["generators"], unadapted(env.unwrapped)
    random.setstate((states["python"][0], tuple(states["python"][1].tolist()), states["python"][2]))
    np.random.set_state(states["numpy"])
    if states["seed"] is not None:
        core._np_random_seed = states["seed"]
    for name, (generator, state) in states["env"].items():
        # In place if it can be, since the env may have handed its generator to parts of itself.
        own = vars(core)[name] = vars(core).get(name) or generator
        setattr(own.bit_generator, "state", state) if isinstance(state, dict) else own.set_state(state)


def _equal(first: Any, second: Any) -> bool:
    return bool(first == second) or repr(first) == repr(second)  # The latter for NaN.


def _same(permission: Permission, *states: Any) -> bool:
    """As the wire has them, since one of them has crossed it."""
    return _equal(*(encode(decode(*encode(state, True, permission), permission), True, permission) for state in states))
