"""The infos of batches, in Gymnasium's form: where only some envs have a key, `_key` says which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from simd_client.wire import trees

FINAL_KEYS = ("final_obs", "final_observation")


def join(space: Any, parts: Sequence[Mapping[str, Any]], ended: Sequence[Any]) -> dict[str, Any]:
    """`ended` has, for each process, the envs whose episode has just ended. `space` is one env's observations."""
    marked = [
        {**part, **{f"_{key}": own for key in (*FINAL_KEYS, "final_info") if key in part and f"_{key}" not in part}}
        for part, own in zip(parts, ended)
    ]
    return _join(space, marked, [np.ones(len(own), bool) for own in ended])


def _join(space: Any, parts: Sequence[Mapping[str, Any]], present: Sequence[Any]) -> dict[str, Any]:
    """`present` has, for each part, the envs that a value with no mask of its own is about."""
    joined: dict[str, Any] = {}
    sizes = list(map(len, present))
    for key in dict.fromkeys(chain.from_iterable(parts)):
        if key in joined:
            continue
        given, mask = [part[key] for part in parts if key in part], f"_{key}"
        masks = [part.get(mask, own & (key in part)) for part, own in zip(parts, present)]
        if key in FINAL_KEYS:
            joined[key] = _join_finals(space, [part.get(key) for part in parts], sizes)
        elif all(isinstance(value, Mapping) for value in given):
            joined[key] = _join(space, [part.get(key, {}) for part in parts], masks)
        else:
            columns = [_column(part[key], size) if key in part else None for part, size in zip(parts, sizes)]
            joined[key] = _join_columns(columns, sizes)
        if len(given) < len(parts) or any(mask in part for part in parts):
            joined[mask] = np.concatenate(masks)
    return joined


def is_listed(finals: Any) -> bool:
    """Whether last observations are an array of objects, as Gymnasium's are, or else a batch like any other."""
    return isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object)


def _join_finals(space: Any, parts: list[Any], sizes: Sequence[int]) -> Any:
    given = [part for part in parts if part is not None]
    if any(map(is_listed, given)):
        listed = [part if part is None or is_listed(part) else trees.split(space, part) for part in parts]
        return _join_columns([None if part is None else trees.objects(part) for part in listed], sizes)

    def blank(size: int) -> Any:
        return trees.map_columns(lambda _, like: np.zeros_like(like, shape=(size, *like.shape[1:])), space, given[0])

    return trees.join(space, [blank(size) if part is None else part for part, size in zip(parts, sizes)])


def split(infos: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """An info for each env."""
    each: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, values in infos.items():
        if not (key.startswith("_") and key[1:] in infos):
            mask, values = infos.get(f"_{key}"), _column(values, count)
            for index in range(count) if mask is None else np.flatnonzero(mask).tolist():
                each[index][key] = values[index]
    return each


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
    if isinstance(value, Mapping):
        return trees.objects(split(value, size))
    if isinstance(value, (list, tuple)) and len(value) == size:
        return trees.objects(value)
    return _repeated(value, size)


def _repeated(value: Any, size: int) -> Any:
    return np.repeat(np.asarray(value)[None] if isinstance(value, trees.NUMERIC) else trees.objects([value]), size, 0)


def _join_columns(columns: list[Any], sizes: Sequence[int]) -> Any:
    if len({column.shape[1:] for column in columns if column is not None}) > 1:
        columns = [column if column is None else trees.objects(column) for column in columns]
    like = next(column for column in columns if column is not None)
    blank = np.empty if like.dtype == object else np.zeros  # Empty objects are None.
    return np.concatenate(
        [blank((size, *like.shape[1:]), like.dtype) if one is None else one for one, size in zip(columns, sizes)]
    )
