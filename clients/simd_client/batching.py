"""Splitting actions and joining results, exactly as SyncVectorEnv would, but mostly without a Python loop."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from simd_client.transport.calls import Reply
from simd_client.wire import decoding
from simd_client.wire.encoding import encode, encode_rows

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# Takes the data of several replies, end to end, and their number.
Column = Callable[[bytes, int], Any]


class _NoColumn(Exception):
    """This part of a result needs the general path."""


def split_actions(batched_space: spaces.Space[Any], actions: Any, count: int) -> list[tuple[bytes, bytes]]:
    payloads = encode_rows(actions) if isinstance(batched_space, _ARRAY_SPACES) else None
    payloads = payloads or [encode(action) for action in iterate(batched_space, actions)]
    if len(payloads) != count:
        raise ValueError(f"{len(payloads)} actions were given for {count} envs")
    return payloads


class Infos(VectorEnv[Any, Any, Any]):
    """Gymnasium's own way of batching infos, for any number of rows."""

    def __init__(self, rows: int) -> None:
        self.num_envs = rows
        self.batch: dict[str, Any] = {}

    def add(self, info: dict[str, Any], row: int) -> None:
        if info:
            self._add_info(self.batch, info, row)


class Batcher:
    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self._dense = _is_dense(space)
        self._columns: dict[tuple[bytes, bool], list[Column] | None] = {}

    def stack(self, observations: list[Any]) -> Any:
        """A fresh batch. The observations may be views."""
        try:
            empty: Any = create_empty_array(self._space, len(observations), np.empty)
            batch = concatenate(self._space, observations, empty)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            for row, observation in enumerate(observations):
                misfit = _misfit(self._space, observation, "observation")
                if misfit:
                    raise ValueError(f"env {row}: {misfit}") from error
            raise
        return batch if self._dense else copy.deepcopy(batch)

    def uniform(self, replies: Sequence[Reply], with_infos: bool = True) -> list[Any] | None:
        """The batched result of small steps that share one layout; otherwise None.

        Such replies are the rows of one table, so each field is a strided view of it.
        """
        layout, data = replies[0][2:4]
        for reply in replies:
            if reply.layout != layout:
                return None
        if type(data) is not bytes:
            return None
        key = (layout, with_infos)
        if key not in self._columns:
            if len(self._columns) > 64:
                self._columns.clear()
            self._columns[key] = self._compile(layout, with_infos)
        columns = self._columns[key]
        if columns is None:
            return None
        table, rows = b"".join([reply.data for reply in replies]), len(replies)
        return [column(table, rows) for column in columns]

    def _compile(self, layout: bytes, with_infos: bool) -> list[Column] | None:
        plan = decoding.plan_for(layout)
        if not isinstance(plan.root, decoding.Sequence) or len(plan.root.items) != 5 or plan.placeholders:
            return None
        observation, reward, terminated, truncated, info = plan.root.items
        try:
            return [
                _observation_column(observation, self._space, plan.size),
                _column(reward, plan.size, np.dtype(np.float64), ()),
                _column(terminated, plan.size, np.dtype(bool), ()),
                _column(truncated, plan.size, np.dtype(bool), ()),
                *([_info_column(info, plan.size)] if with_infos else []),
            ]
        except _NoColumn:
            return None


def _column(node: decoding.Node, stride: int, dtype: Any = None, shape: Any = None) -> Column:
    """One numeric field, cast to `dtype` and required to have `shape` where those are given."""
    if isinstance(node, decoding.Number):
        own_dtype, own_shape = np.dtype(node.format.format), ()
        own_dtype = np.dtype(own_dtype.str)  # int64, not its twin longlong
    elif isinstance(node, decoding.Array) and node.dtype.kind in "biufc":
        own_dtype, own_shape = node.dtype, node.shape  # type: ignore[assignment]
    else:
        raise _NoColumn
    dtype = own_dtype if dtype is None else dtype
    if shape not in (None, own_shape) or not np.can_cast(own_dtype, dtype, "same_kind") or 0 in own_shape:
        raise _NoColumn
    offset, strides = node.offset, (stride, *np.empty(own_shape, own_dtype).strides)
    return lambda table, rows: np.ndarray((rows, *own_shape), own_dtype, table, offset, strides).astype(dtype, "C")


def _observation_column(node: decoding.Node, space: spaces.Space[Any], stride: int) -> Column:
    if isinstance(space, _ARRAY_SPACES):
        return _column(node, stride, space.dtype, space.shape)
    if isinstance(space, spaces.Dict) and isinstance(node, decoding.Dict) and set(space.spaces) <= set(node.items):
        named = {key: _observation_column(node.items[key], part, stride) for key, part in space.spaces.items()}
        return lambda table, rows: {key: column(table, rows) for key, column in named.items()}
    if isinstance(space, spaces.Tuple) and isinstance(node, decoding.Sequence) and len(space) == len(node.items):
        parts = [_observation_column(item, part, stride) for item, part in zip(node.items, space.spaces)]
        return lambda table, rows: tuple(column(table, rows) for column in parts)
    raise _NoColumn


def _info_column(node: decoding.Node, stride: int) -> Column:
    if not isinstance(node, decoding.Dict):
        raise _NoColumn
    fields = []
    for key, item in node.items.items():
        # Gymnasium treats each of these in a way of its own.
        if key == "final_obs" or key.startswith("_") or (isinstance(item, decoding.Scalar) and item.dtype == bool):
            raise _NoColumn
        column = _info_column(item, stride) if isinstance(item, decoding.Dict) else _column(item, stride)
        fields.append((key, f"_{key}", column))

    def build(table: bytes, rows: int) -> dict[str, Any]:
        infos, present = {}, np.frombuffer(b"\1" * rows, bool)
        for key, mask_key, column in fields:
            infos[key] = column(table, rows)
            infos[mask_key] = present.copy()
        return infos

    return build


def _is_dense(space: spaces.Space[Any]) -> bool:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return all(map(_is_dense, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return isinstance(space, _ARRAY_SPACES)


def _misfit(space: spaces.Space[Any], value: Any, path: str) -> str | None:
    """Why `value` cannot join a batch of `space`."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            try:
                misfit = _misfit(part, value[key], f"{path}[{key!r}]")
            except (KeyError, IndexError, TypeError):
                misfit = f"{path}[{key!r}] is missing"
            if misfit:
                return misfit
    elif isinstance(space, _ARRAY_SPACES):
        array = np.asarray(value)
        if array.shape != space.shape:
            return f"{path} has shape {array.shape}, but its space says {space.shape}"
        if not np.can_cast(array.dtype, space.dtype, "same_kind"):
            return f"{path} has dtype {array.dtype}, which does not cast to its space's {space.dtype}"
    return None
