"""Dicts and tuples of arrays: mapping, stacking, splitting and joining them. Nothing is cast.

A batch has one env's structure, with a first axis in each leaf. Where a tuple could be either, one env's space decides.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Callable

import numpy as np

NUMERIC = (np.ndarray, np.number, np.bool_, bool, int, float)


def map_leaves(change: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`others` have the same structure."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(change, item, *[other[key] for other in others]) for key, item in tree.items()}
    if type(tree) is tuple:
        return tuple([map_leaves(change, *items) for items in zip(tree, *others)])
    return change(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (Mapping, tuple)):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_columns(change: Callable[..., Any], space: Any, batch: Any, *others: Any) -> Any:
    """`change` takes each space that has no parts, and its part of each batch."""
    parts: Any = getattr(space, "spaces", None)
    if isinstance(batch, Mapping):
        own = parts if isinstance(parts, Mapping) else {}
        return {key: map_columns(change, own.get(key), batch[key], *[one[key] for one in others]) for key in batch}
    # By its name, since the space may be the old gym's.
    if isinstance(batch, tuple) and type(space).__name__ == "Tuple" and len(batch) == len(parts):
        return tuple([map_columns(change, *items) for items in zip(parts, batch, *others)])
    return change(space, batch, *others)


def stack(values: Sequence[Any]) -> Any:
    """Numbers and arrays gain a first axis. Anything else, such as text, becomes a list."""
    return map_leaves(lambda *each: np.stack(each) if isinstance(each[0], NUMERIC) else list(each), *values)


def split(space: Any, batch: Any, rows_of: Callable[..., list[Any]] = lambda _, column: list(column)) -> list[Any]:
    """A list of its rows. `rows_of` lists those of one space's column, and may check them."""
    columns = map_columns(rows_of, space, batch)
    if len(lengths := set(map(len, leaves(columns)))) > 1:
        raise ValueError(f"the parts of this batch differ in length: {list(map(len, leaves(columns)))}")
    if type(columns) is list:
        return columns
    return [map_leaves(lambda column, row=row: column[row], columns) for row in range(max(lengths, default=0))]


def take(space: Any, batch: Any, index: Any) -> Any:
    return map_columns(lambda _, column: column[index], space, batch)


def join(space: Any, batches: Sequence[Any]) -> Any:
    def join_column(_: Any, *parts: Any) -> Any:
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else tuple(chain.from_iterable(parts))

    return batches[0] if len(batches) == 1 else map_columns(join_column, space, *batches)


def objects(values: Any) -> Any:
    column = np.empty(len(values), object)
    for index, value in enumerate(values):  # NumPy would look into values that are sequences.
        column[index] = value
    return column


def is_a(value: Any, module: str, name: str) -> bool:
    """It imports nothing: a value can be of a class only if its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_bfloat16(value: Any) -> bool:
    return type(value) is not np.ndarray and str(getattr(value, "dtype", "")).endswith("bfloat16")


def to_numpy(value: Any) -> Any:
    """With torch's and JAX's arrays as NumPy's, which lacks bfloat16 and gets float32 for it."""
    kind = type(value)
    if kind is np.ndarray:
        return _each_to_numpy(value) if value.dtype == object else value
    if kind is tuple or kind is list:
        return kind(map(to_numpy, value))
    if isinstance(value, tuple) and hasattr(kind, "_make"):
        return kind._make(map(to_numpy, value))
    if isinstance(value, Mapping):
        return {key: to_numpy(item) for key, item in value.items()}
    if is_a(value, "torch", "Tensor"):
        tensor = value.detach().cpu()
        return (tensor.float() if is_bfloat16(tensor) else tensor).numpy()
    if is_a(value, "jax", "Array"):
        return np.asarray(value, np.float32 if is_bfloat16(value) else None)
    return value


_each_to_numpy = np.frompyfunc(to_numpy, 1, 1)

BFLOAT16 = "simd.bfloat16"
"""A dict with this one key holds, as float32, an array that is to be bfloat16 again."""
