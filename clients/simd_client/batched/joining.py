"""Batches cut up for several processes, and theirs joined into one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces

from simd_client.core.results import ARRAY_SPACES


def cut(space: Any, batch: Any, span: Any, size: int) -> Any:
    """Those rows of a batch, which must have `size`. `space` is one env's."""
    if isinstance(space, spaces.Dict):
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch of actions of a Dict space is a dict of arrays, not a {type(batch).__name__}")
        return {key: cut(part, batch[key], span, size) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(cut(part, one, span, size) for part, one in zip(space.spaces, batch))
    if isinstance(space, ARRAY_SPACES):
        batch = np.asarray(batch.detach().cpu() if hasattr(batch, "detach") else batch)
    if len(batch) != size:
        raise ValueError(f"{len(batch)} actions were given for {size} envs")
    return batch[span]


def join(space: Any, batches: Sequence[Any]) -> Any:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: join(getattr(space, "spaces", {}).get(key), [one[key] for one in batches]) for key in first}
    if isinstance(space, spaces.Tuple):
        return tuple(map(join, space.spaces, zip(*batches)))
    return np.concatenate(batches) if isinstance(first, np.ndarray) else tuple(chain.from_iterable(batches))


def apart(space: Any, batch: Any, size: int) -> Any:
    """An array of objects, which holds each env's value."""
    return _objects([cut(space, batch, index, size) for index in range(size)])


def join_infos(parts: Sequence[Mapping[str, Any]], sizes: Sequence[int]) -> dict[str, Any]:
    """In Gymnasium's form: where only some envs have a key, `_key` says which."""
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(chain.from_iterable(parts)):
        if key in joined:
            continue
        given = [part[key] for part in parts if key in part]
        if all(isinstance(value, Mapping) for value in given):
            joined[key] = join_infos([part.get(key, {}) for part in parts], sizes)
        else:
            columns = [_column(part[key], size) if key in part else None for part, size in zip(parts, sizes)]
            joined[key] = _join_columns(columns, sizes)
        mask = f"_{key}"
        if len(given) < len(parts) or any(mask in part for part in parts):
            masks = [part[mask] if mask in part else np.full(size, key in part) for part, size in zip(parts, sizes)]
            joined[mask] = np.concatenate(masks)
    return joined


def for_each(info: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The infos of so many envs that all have this one."""
    infos: dict[str, Any] = {}
    for key, value in info.items():
        infos[key] = for_each(value, size) if isinstance(value, Mapping) else _repeated(value, size)
        infos[f"_{key}"] = np.ones(size, bool)
    return infos


def _column(value: Any, size: int) -> Any:
    """A value that is the whole process's stands for each of its envs."""
    if isinstance(value, np.ndarray) and value.shape[:1] == (size,):
        return value
    if isinstance(value, (list, tuple)) and len(value) == size:
        return _objects(value)
    return _repeated(value, size)


def _repeated(value: Any, size: int) -> Any:
    if isinstance(value, (int, float, np.number, np.bool_, np.ndarray)):
        return np.repeat(np.asarray(value)[None], size, axis=0)
    return np.repeat(_objects([value]), size)


def _objects(values: Any) -> Any:
    column = np.empty(len(values), object)
    for index, value in enumerate(values):  # NumPy would look into values that are sequences.
        column[index] = value
    return column


def _join_columns(columns: list[Any], sizes: Sequence[int]) -> Any:
    if len({column.shape[1:] for column in columns if column is not None}) > 1:
        columns = [column if column is None else _objects(column) for column in columns]
    like = next(column for column in columns if column is not None)
    blank = np.empty if like.dtype == object else np.zeros  # Empty objects are None.
    return np.concatenate(
        [blank((size, *like.shape[1:]), like.dtype) if one is None else one for one, size in zip(columns, sizes)]
    )
