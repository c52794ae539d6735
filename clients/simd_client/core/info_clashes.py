"""Says which key kept several envs' infos from being batched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from simd_client.errors import SimdError

BATCHING_ERRORS = (ValueError, TypeError, AttributeError, IndexError, OverflowError)


class InfosClash(SimdError, ValueError, TypeError):
    """A ValueError and a TypeError too, because SyncVectorEnv raises either."""


def find_clash(infos: Mapping[int, Any], add: Callable[[Any, Any, int], Any], path: str = "info") -> InfosClash | None:
    """`infos` is by env, and `add` is Gymnasium's way to add one to a batch."""
    for key in dict.fromkeys(key for info in infos.values() for key in info or ()):
        values = {row: info[key] for row, info in infos.items() if info and key in info}
        if all(isinstance(value, dict) for value in values.values()):
            if clash := find_clash(values, add, f"{path}[{key!r}]"):
                return clash
            continue
        batch: dict[str, Any] = {}
        for place, (row, value) in enumerate(values.items()):
            try:
                add(batch, {key: value}, place)
            except BATCHING_ERRORS:
                first = next(iter(values))
                both = ", and ".join(f"{_kind(values[one])} in env {one}" for one in dict.fromkeys((first, row)))
                clash = InfosClash(
                    f"{path}[{key!r}] cannot be batched: it is {both}. Give it one type and shape, or make it a list; "
                    "or take the results with recv(batched=False)."
                )
                clash.indices = [row]
                return clash
    return None


def _kind(value: Any) -> str:
    return f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else f"of type {type(value).__name__}"
