"""Splitting actions and joining results, exactly as SyncVectorEnv would, but mostly without a Python loop."""

from __future__ import annotations

import copy
from collections.abc import Sequence, Sized
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from simd_client.core.slots import Slot, Ticket
from simd_client.errors import SimdError
from simd_client.wire import decoding
from simd_client.wire.encoding import encode, encode_rows
from simd_client.wire.link import Table

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

# Takes the data of several replies, end to end, and their number.
Column = Callable[[bytes, int], Any]
_S = TypeVar("_S", bound=Sized)


class _Row(NamedTuple):
    offset: int
    size: int


class _Misfit(SimdError, ValueError):
    """An observation cannot join the batch. A ValueError too, because that is what SyncVectorEnv raises."""


class _NoColumn(Exception):
    """This part of a result needs the general path."""


def action_rows(batched_space: spaces.Space[Any], actions: Any) -> tuple[bytes, list[bytes]] | None:
    """As `encode_rows`, where a row is one env's action. For a Tuple space, a row is one member of every action."""
    return encode_rows(actions) if isinstance(batched_space, _ARRAY_SPACES) else None


def split_actions(batched_space: spaces.Space[Any], actions: Any, count: int) -> list[tuple[bytes, bytes]]:
    return check_count([encode(action) for action in iterate(batched_space, actions)], count)


def check_count(actions: _S, count: int) -> _S:
    if len(actions) != count:
        raise ValueError(f"{len(actions)} actions were given for {count} envs")
    return actions


def table_of(tickets: Sequence[Ticket]) -> Table | None:
    """The replies, if all are small, plain results of one layout."""
    first, rows = tickets[0].reply, []
    for ticket in tickets:
        reply = ticket.reply
        if not (reply and first and reply.layout == first.layout) or reply.more or not isinstance(reply.data, bytes):
            return None
        rows.append(reply.data)
    return first and Table(first.layout, rows, 0)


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
        self._columns: dict[tuple[bytes, int, bool], list[Column] | None] = {}

    def stack(self, slots: Sequence[Slot]) -> Any:
        """A fresh batch of their latest observations."""
        observations = [slot.observation(copy=False) for slot in slots]
        try:
            empty: Any = create_empty_array(self._space, len(observations), np.empty)
            batch = concatenate(self._space, observations, empty)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            causes = {slot.index: _misfit(self._space, one, "observation") for slot, one in zip(slots, observations)}
            indices = [index for index, cause in causes.items() if cause]
            if not indices:
                raise
            misfit = _Misfit(f"env {indices[0]}: {causes[indices[0]]}")
            misfit.indices = indices
            raise misfit from error
        return batch if self._dense else copy.deepcopy(batch)

    def columns(self, table: Table, with_infos: bool = True) -> list[Any] | None:
        """The batched result of steps, each field copied from a strided view of the table; None if that cannot be."""
        layout, rows, offset = table
        key = (layout, offset, with_infos)
        if key not in self._columns:
            if len(self._columns) > 64:
                self._columns.clear()
            self._columns[key] = self._compile(*key)
        columns = self._columns[key]
        if columns is None:
            return None
        cells, count = b"".join(rows), len(rows)
        return [column(cells, count) for column in columns]

    def _compile(self, layout: bytes, offset: int, with_infos: bool) -> list[Column] | None:
        plan = decoding.plan_for(layout)
        row = _Row(offset, offset + plan.size)
        if not isinstance(plan.root, decoding.Sequence) or len(plan.root.items) != 5 or plan.placeholders:
            return None
        observation, reward, terminated, truncated, info = plan.root.items
        try:
            return [
                _observation_column(observation, self._space, row),
                _column(reward, row, np.dtype(np.float64), ()),
                _column(terminated, row, np.dtype(bool), ()),
                _column(truncated, row, np.dtype(bool), ()),
                *([_info_column(info, row)] if with_infos else []),
            ]
        except _NoColumn:
            return None


def _column(node: decoding.Node, row: _Row, dtype: Any = None, shape: Any = None) -> Column:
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
    offset, strides = row.offset + node.offset, (row.size, *np.empty(own_shape, own_dtype).strides)
    return lambda table, rows: np.ndarray((rows, *own_shape), own_dtype, table, offset, strides).astype(dtype, "C")


def _observation_column(node: decoding.Node, space: spaces.Space[Any], row: _Row) -> Column:
    if isinstance(space, _ARRAY_SPACES):
        return _column(node, row, space.dtype, space.shape)
    if isinstance(space, spaces.Dict) and isinstance(node, decoding.Dict) and set(space.spaces) <= set(node.items):
        named = {key: _observation_column(node.items[key], part, row) for key, part in space.spaces.items()}
        return lambda table, rows: {key: column(table, rows) for key, column in named.items()}
    if isinstance(space, spaces.Tuple) and isinstance(node, decoding.Sequence) and len(space) == len(node.items):
        parts = [_observation_column(item, part, row) for item, part in zip(node.items, space.spaces)]
        return lambda table, rows: tuple(column(table, rows) for column in parts)
    raise _NoColumn


def _info_column(node: decoding.Node, row: _Row) -> Column:
    if not isinstance(node, decoding.Dict):
        raise _NoColumn
    fields = []
    for key, item in node.items.items():
        # Gymnasium treats each of these in a way of its own.
        if key == "final_obs" or key.startswith("_") or (isinstance(item, decoding.Scalar) and item.dtype == bool):
            raise _NoColumn
        column = _info_column(item, row) if isinstance(item, decoding.Dict) else _column(item, row)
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
