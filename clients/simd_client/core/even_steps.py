"""Steps whose rows make one table of numbers and arrays: `Results`, with its decisions taken once.

The table has the commonest step's columns. A row of another layout, such as a reset or one with a text in its info,
is copied into that shape, with zeros for what it lacks. Whatever else it has is added to the infos afterwards.
"""

from __future__ import annotations

import math
import struct
from itertools import accumulate, chain, compress, repeat, starmap
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from simd_client.core.old_gymnasium import IS_029
from simd_client.core.results import ARRAY_SPACES, Group, Infos, is_special
from simd_client.wire import decoding
from simd_client.wire.columns import Block
from simd_client.wire.limits import LayoutCache
from simd_client.wire.ops import BEGAN

_ROWS = attrgetter("rows")
_LARGEST_ROW_BYTES = 8192  # Joining larger ones would cost more than this saves.
_OUTCOME = (np.dtype(np.float64), np.dtype(bool), np.dtype(bool))
_VIEW: Any = np.ndarray
_CAST: Any = np.ndarray.astype
_COPY: Any = np.ndarray.copy


class _Uneven(Exception):
    pass


class _Row:
    """A layout's members by their places, and its info's values by their keys."""

    def __init__(self, layout: bytes) -> None:
        plan: Any = decoding.plan_for(layout)
        *members, info = plan.root.items
        if plan.size > _LARGEST_ROW_BYTES or plan.placeholders or plan.holds_pickles or type(info) is not decoding.Dict:
            raise _Uneven
        if any(key.startswith("_") for key in info.items):
            raise _Uneven
        self.size, self.info = plan.size, info.items
        self.nodes: dict[Any, Any] = {**dict(enumerate(members)), **info.items}
        self.columns = {
            name: (node.shape, node.dtype) for name, node in self.nodes.items() if _is_column(name, node, plan.size)
        }


def _is_column(name: Any, node: decoding.Node, size: int) -> bool:
    return node.column(bytes(size), 1, size) is not None and not (type(name) is str and is_special(name, node))


def _with_masks(keys: Any) -> list[str]:
    return [name for key in keys for name in (key, f"_{key}")]


class _Table:
    """Its row is a step's columns, end to end."""

    def __init__(self, space: Any, count: int, step: _Row) -> None:
        self.columns, names = step.columns, list(step.columns)
        if names[:4] != [0, 1, 2, 3]:
            raise _Uneven
        shapes, self._dtypes = zip(*step.columns.values())
        if shapes[:4] != (space.shape, (), (), ()) or not np.can_cast(self._dtypes[0], space.dtype, "same_kind"):
            raise _Uneven
        ends = list(accumulate(math.prod(shape) * dtype.itemsize for shape, dtype in step.columns.values()))
        self._offsets, self.size = [0, *ends[:-1]], ends[-1]
        self.spans = dict(zip(names, map(slice, self._offsets, ends)))
        self.row, self.info_names = np.dtype((np.void, self.size)), _with_masks(names[4:])
        self.everyone = [np.ones(count, bool)] * (len(names) - 4)
        self._shapes, self._wanted = [(count, *shape) for shape in shapes], (space.dtype, *_OUTCOME, *self._dtypes[4:])
        self._strides = [(self.size, *np.empty(*column).strides) for column in step.columns.values()]
        self.fits: LayoutCache[bytes, _Fit | None] = LayoutCache()

    def fit(self, layout: bytes) -> _Fit | None:
        try:
            return self.fits.keep(layout, _Fit(_Row(layout), self), layout)
        except _Uneven:
            return self.fits.keep(layout, None, layout)

    def arrays(self, data: Any) -> list[Any]:
        views = map(_VIEW, self._shapes, self._dtypes, repeat(data), self._offsets, self._strides)
        return list(map(_CAST, views, self._wanted, repeat("C")))


class _Fit:
    """How the rows of one layout go into a table."""

    def __init__(self, row: _Row, table: _Table) -> None:
        shared = [name for name in table.columns if name in row.nodes]
        if any(row.columns.get(name) != table.columns[name] for name in shared):
            raise _Uneven
        self.order = _with_masks(row.info)
        self.is_in_order = self.order == table.info_names[: len(self.order)]
        """It has no other keys than the table, and has them in the table's order."""
        self.is_exact = self.is_in_order and len(shared) == len(table.columns)
        self.extras = decoding.Dict({key: node for key, node in row.info.items() if key not in table.columns})
        self.lacks = [name not in row.nodes for name in table.columns][4:]
        own = [name for name in row.nodes if name in table.columns]
        self._pick = itemgetter(0, *(1 + own.index(name) for name in shared))
        self._unpack = _fields([row.nodes[name].span for name in own], row.size).iter_unpack
        self._pack = _fields([table.spans[name] for name in shared], table.size).pack

    def reshape(self, block: Block) -> bytes:
        return b"".join(starmap(self._pack, map(self._pick, self._unpack(block.data))))


def _fields(spans: list[slice], size: int) -> struct.Struct:
    """An empty field, so that there are always several, and one for each span. The rest is padding."""
    form, position = "0s", 0
    for span in spans:
        form, position = f"{form}{span.start - position}x{span.stop - span.start}s", span.stop
    return struct.Struct(f"{form}{size - position}x")


def _steps_in(block: Block) -> int:
    return len(block.rows) if block.code != BEGAN else 0


class EvenSteps:
    def __init__(self, space: Any, rows: tuple[int, ...]) -> None:
        self._space, self._rows = space, rows
        self._tables: LayoutCache[Any, _Table | None] = LayoutCache()
        """By a step's layout, and also by its columns, which layouts that differ only in a text have in common."""

    def read(self, blocks: list[Block]) -> Any:
        """What `step` returns, or None if the blocks are uneven."""
        layout = (blocks[0] if len(blocks) == 1 else max(blocks, key=_steps_in)).layout
        table = self._tables[layout] if layout in self._tables else self._table_for(layout)
        if table is None:
            return None
        rows: tuple[int, ...] = ()
        parts, odd = [], []
        for block in blocks:
            fit = table.fits[block.layout] if block.layout in table.fits else table.fit(block.layout)
            if fit is None:
                return None
            rows += block.rows
            parts.append(block.data if fit.is_exact else fit.reshape(block))
            if not fit.is_exact:
                odd.append((fit, block))
        data: Any = b"".join(parts)
        if rows != self._rows:
            if tuple(sorted(rows)) != self._rows:
                return None
            data, as_they_came = np.empty(len(rows), table.row), np.frombuffer(data, table.row)
            data.put(np.fromiter(rows, np.intp, len(rows)), as_they_came)
        observations, rewards, terminated, truncated, *values = table.arrays(data)
        masks = list(map(_COPY, table.everyone))
        infos = dict(zip(table.info_names, chain.from_iterable(zip(values, masks))))
        for fit, block in odd:
            for mask in compress(masks, fit.lacks):
                mask.put(block.rows, False)
        if odd and not all(fit.is_in_order for fit, _ in odd):
            infos = self._complete(table, blocks, infos)
        return observations, rewards, terminated, truncated, infos

    def _complete(self, table: _Table, blocks: list[Block], infos: dict[str, Any]) -> dict[str, Any]:
        """Adds what the table has no column for, and orders the keys by the first env that has each."""
        alike: dict[bytes, list[Block]] = {}
        for block in sorted(blocks, key=_ROWS):
            alike.setdefault(block.layout, []).append(block)
        order, adding = [], Infos(len(self._rows))
        for layout, same in alike.items():
            fit = table.fits.get(layout) or table.fit(layout)
            assert fit
            order += fit.order
            if fit.extras.items and len(same) == len(same[0].rows) == 1:
                adding._add_info(infos, fit.extras.read(same[0].data), same[0].rows[0])
            elif fit.extras.items:
                adding.add(infos, Group(decoding.plan_for(layout), same, None), fit.extras)
        return {**dict.fromkeys(order), **infos}

    def _table_for(self, layout: bytes) -> _Table | None:
        try:
            if IS_029 or not isinstance(self._space, ARRAY_SPACES):  # 0.29 keeps each array of an info apart.
                raise _Uneven
            step = _Row(layout)
            columns = tuple(step.columns.items())
            table = self._tables.get(columns) or _Table(self._space, len(self._rows), step)
        except _Uneven:
            return self._tables.keep(layout, None, layout)
        return self._tables.keep(layout, self._tables.keep(columns, table, layout), layout)
