"""A seeded run, reduced to fingerprints. `simd check` plays it through simd and inside a worker, and compares."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, Dict

import numpy as np

from simd.worker.building.compat import Wrapper

Prints = Dict[str, str]
"""A digest of each part of one call's result, by a path such as "observation['joints']"."""
Watcher = Callable[[str, Any], None]
"""Is shown each such part."""

OPAQUE = "opaque"
_RESET_PARTS = ("observation", "info")
STEP_PARTS = ("observation", "reward", "terminated", "truncated", "info")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def play(env: Any, seed: int | None, actions: Sequence[Any], watch: Watcher | None = None) -> list[tuple[str, Prints]]:
    """Each call's name, and the prints of its result."""
    record = [("reset", fingerprint(dict(zip(_RESET_PARTS, env.reset(seed=seed))), watch))]
    for number, action in enumerate(actions, 1):
        result = dict(zip(STEP_PARTS, env.step(action)))
        record.append((f"step {number}", fingerprint(result, watch)))
        if np.any(result["terminated"]) or np.any(result["truncated"]):
            record.append((f"the reset after step {number}", fingerprint(dict(zip(_RESET_PARTS, env.reset())), watch)))
    return record


def fingerprint(result: dict[str, Any], watch: Watcher | None = None) -> Prints:
    prints = {}
    for name, value in result.items():
        for path, part in _parts(name, value):
            prints[path] = _digest(part)
            if watch:
                watch(path, part)
    return prints


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        yield f"{path}.keys()", repr([key for key in value if type(key) in _PLAIN])
        for key, item in value.items():
            yield from _parts(f"{path}[{key!r}]", item)
    elif isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        yield f"{path}.__len__()", len(value)
        for index, item in enumerate(value):
            yield from _parts(f"{path}[{index}]", item)
    else:
        yield path, value


def _digest(value: Any) -> str:
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        content = f"{isinstance(value, np.ndarray)} {value.dtype.str} {value.shape}".encode() + value.tobytes()
    elif type(value) in _PLAIN:
        content = repr(value).encode()
    else:
        return OPAQUE
    return hashlib.sha256(content).hexdigest()[:16]


class Rehearsal(Wrapper):
    def rehearse(self, seed: int, actions: Sequence[Any], render: bool) -> list[tuple[str, Prints]]:
        record = play(self.env, seed, actions)
        return [*record, ("render", fingerprint({"frame": self.env.render()}))] if render else record
