"""Keeps a single env's spaces and its proxy's alike. Each side watches its own, and applies the other's changes."""

from __future__ import annotations

from typing import Any

from simd_client.wire.encoding import encode
from simd_client.wire.objects import PLAIN, Permission
from simd_client.wire.spaces import generator_states, outline, parts_of, set_generator_states

NAMES = ("observation_space", "action_space")
GENERATORS = ".np_random"
PATHS = frozenset({*NAMES, *(name + GENERATORS for name in NAMES)})


class _Seen:
    def __init__(self, space: Any, permission: Permission) -> None:
        self.space, self.parts = space, dict(parts_of(space))
        self.outline = encode(outline(space), True, permission)
        self.generators = generator_states(self.parts)


class SpaceWatch:
    def __init__(self, owner: Any = None, permission: Permission = PLAIN) -> None:
        """Without an `owner`, its first look finds everything changed."""
        self._permission = permission
        self._seen = {name: _Seen(getattr(owner, name), permission) for name in NAMES} if owner is not None else {}

    def forget_generators(self) -> None:
        """The other side is new, and does not have them."""
        for seen in self._seen.values():
            seen.generators = ""

    def changes(self, owner: Any, closely: bool) -> list[tuple[str, Any]]:
        """Each as a path and a value. Only a look that is made `closely` finds a space that was edited in place."""
        found = []
        for name in NAMES:
            space, seen = getattr(owner, name), self._seen.get(name)
            if seen is None or space is not seen.space or closely:
                now = self._seen[name] = _Seen(space, self._permission)
                if seen is None or now.outline != seen.outline:
                    found.append((name, space))
                elif now.generators != seen.generators:
                    found.append((name + GENERATORS, now.generators))
            elif (generators := generator_states(seen.parts)) != seen.generators:
                seen.generators = generators
                found.append((name + GENERATORS, generators))
        return found

    def apply(self, owner: Any, path: str, value: Any) -> None:
        """A space that is as it should be stays the same object."""
        name = path.partition(GENERATORS)[0]
        space, seen = getattr(owner, name), self._seen.get(name)
        if path == name:
            if encode(outline(value), True, self._permission) != encode(outline(space), True, self._permission):
                object.__setattr__(owner, name, value)
                self._seen[name] = _Seen(value, self._permission)
                return
            value = generator_states(dict(parts_of(value)))
        parts = seen.parts if seen and seen.space is space else dict(parts_of(space))
        set_generator_states(parts, value)
        if seen:
            seen.generators = generator_states(parts)
