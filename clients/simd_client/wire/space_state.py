"""What a space holds beyond its constructor's arguments: its generators, and which of its parts are one object."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from simd_client.wire.internals import SPACE_GENERATOR

_PARTS = ("feature_space", "stacked_feature_space", "node_space", "edge_space", "batch_node_space", "batch_edge_space")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_to_json = json.JSONEncoder(separators=(",", ":"), default=np.ndarray.tolist).encode


def _children(space: Any) -> list[tuple[Any, Any]]:
    held = getattr(space, "__dict__", {})
    members = held.get("spaces")
    listed = members.values() if isinstance(members, Mapping) else members if isinstance(members, tuple) else ()
    return [*enumerate(listed), *((name, held[name]) for name in _PARTS if held.get(name) is not None)]


def parts_of(space: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The space and all within it, each with a path that means the same in any release of Gymnasium."""
    yield path, space
    for name, child in _children(space):
        yield from parts_of(child, f"{path}/{name}")


def generator_states(parts: Mapping[str, Any]) -> str:
    """As JSON, by path: a state, or the path of a part whose generator it shares. Empty if there is no generator."""
    states: dict[str, Any] = {}
    first_user: dict[int, str] = {}
    for path, part in parts.items():
        generator = getattr(part, SPACE_GENERATOR, None)
        if isinstance(generator, np.random.Generator):
            first = first_user.setdefault(id(generator), path)
            states[path] = generator.bit_generator.state if first == path else first
    return _to_json(states) if states else ""


def set_generator_states(parts: Mapping[str, Any], text: str) -> None:
    """In place where it can be, since others may hold the same generator."""
    taken: set[int] = set()
    for path, state in json.loads(text or "{}").items():
        part = parts.get(path)
        if part is None:
            continue
        if isinstance(state, str):
            setattr(part, SPACE_GENERATOR, getattr(parts[state], SPACE_GENERATOR))
            continue
        present = getattr(part, SPACE_GENERATOR, None)
        fits = type(getattr(present, "bit_generator", None)).__name__ == state["bit_generator"]
        if fits and id(present) not in taken:
            present.bit_generator.state = state  # type: ignore[union-attr]
        else:
            setattr(part, SPACE_GENERATOR, new_generator(state))
        taken.add(id(getattr(part, SPACE_GENERATOR)))


def new_generator(state: dict[str, Any]) -> Any:
    name = state["bit_generator"]
    if name not in _BIT_GENERATORS:
        raise ValueError(f"unknown bit generator {name!r}")
    bits = getattr(np.random, name)(0)
    bits.state = state
    return np.random.Generator(bits)


def twins(parts: Mapping[str, Any]) -> dict[str, str]:
    """For each part that is the same object as an earlier one, that one's path."""
    first: dict[int, str] = {}
    return {path: first[id(part)] for path, part in parts.items() if first.setdefault(id(part), path) != path}


def join_twins(space: Any, found: Mapping[str, str]) -> None:
    parts = dict(parts_of(space))
    sizes = dict.fromkeys(parts, 1) if found else {}
    for path in reversed(list(sizes)[1:]):
        sizes[path.rpartition("/")[0]] += sizes[path]
    for path, first in found.items():
        above, _, name = path.rpartition("/")
        # Only parts of one size are joined, so that the space can neither grow nor hold itself.
        if not path or path not in parts or sizes[path] != sizes.get(first):
            continue
        owner, twin = parts[above], parts[first]
        if not name.isdigit():
            setattr(owner, name, twin)
        elif isinstance(owner.spaces, tuple):
            owner.spaces = (*owner.spaces[: int(name)], twin, *owner.spaces[int(name) + 1 :])
        else:
            owner.spaces[list(owner.spaces)[int(name)]] = twin
