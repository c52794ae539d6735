"""Steps whose rows make one table of numbers and arrays: `Results`, with its decisions taken once.

The table has the commonest step's layout. A row of another, such as a reset or one with a text in its info, is copied
into that shape, with zeros for what it lacks. Whatever else it has is added to the infos afterwards.
"""

from __future__ import annotations

import struct
from collections import Counter
from itertools import chain, repeat, starmap
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from simd_client.core.results import ARRAY_SPACES, Group, Infos, is_special
from simd_client.wire import decoding
from simd_client.wire.cache import LayoutCache
from simd_client.wire.columns import Block
from simd_client.wire.ops import BEGAN

_ROWS, _DATA, _LAYOUT = attrgetter("rows"), attrgetter("data"), attrgetter("layout")
_LARGEST_ROW_BYTES = 8192  # Joining larger ones would cost more than this saves.
_OUTCOME = (np.dtype(np.float64), np.dtype(bool), np.dtype(bool))
_VIEW: Any = np.ndarray
_CAST: Any = np.ndarray.astype


class _Uneven(Exception):
    pass


class _Row:
    """A layout's members by their places, and its info's values by their keys."""

    def __init__(self, layout: bytes) -> None:
        plan: Any = decoding.plan_for(layout)
        *members, info = plan.root.items
        if plan.size > _LARGEST_ROW_BYTES or plan.placeholders or type(info) is not decoding.Dict:
            raise _Uneven
        if any(key.startswith("_") for key in info.items):
            raise _Uneven
        self.plan, self.info = plan, info.items
        self.nodes: dict[Any, Any] = {**dict(enumerate(members)), **info.items}
        self.types = {
            name: (node.shape, node.dtype) if _is_column(name, node, plan.size) else None
            for name, node in self.nodes.items()
        }


def _is_column(name: Any, node: decoding.Node, size: int) -> bool:
    return node.column(bytes(size), 1, size) is not None and not (type(name) is str and is_special(name, node))


class _Fit:
    """How the rows of one layout go into a table."""

    def __init__(self, row: _Row, base: _Row, names: list[Any]) -> None:
        self.plan, self.order = row.plan, _with_masks(row.info)
        self.extras = decoding.Dict({key: node for key, node in row.info.items() if key not in names})
        has = [name in row.nodes for name in names[4:]]
        self.has = None if all(has) else np.array(has)
        """Which of the table's keys, unless it has all."""
        shared = [name for name in names if name in row.nodes]
        own = [name for name in row.nodes if name in shared]
        self._pick = itemgetter(0, *(1 + own.index(name) for name in shared))
        self._unpack, self._pack = _fields(row, own).iter_unpack, _fields(base, shared).pack

    def reshape(self, block: Block) -> bytes:
        return b"".join(starmap(self._pack, map(self._pick, self._unpack(block.data))))


def _fields(row: _Row, names: list[Any]) -> struct.Struct:
    """An empty field, so that there are always several, and one for each name. The rest is padding."""
    form, position = "0s", 0
    for span in (row.nodes[name].span for name in names):
        form, position = f"{form}{span.start - position}x{span.stop - span.start}s", span.stop
    return struct.Struct(f"{form}{row.plan.size - position}x")


def _with_masks(keys: Any) -> list[str]:
    return [name for key in keys for name in (key, f"_{key}")]


class _Table:
    def __init__(self, space: Any, count: int, layout: bytes, others: frozenset[bytes]) -> None:
        base, rows = _Row(layout), {other: _Row(other) for other in others}
        names = [
            name
            for name, kind in base.types.items()
            if kind and all(row.types.get(name, kind) == kind for row in rows.values())
        ]
        if names[:4] != [0, 1, 2, 3]:
            raise _Uneven
        nodes, size = [base.nodes[name] for name in names], base.plan.size
        shapes, dtypes = [node.shape for node in nodes], [node.dtype for node in nodes]
        if shapes[:4] != [space.shape, (), (), ()] or not np.can_cast(dtypes[0], space.dtype, "same_kind"):
            raise _Uneven
        self.layout, self.row, self.info_names = layout, np.dtype((np.void, size)), _with_masks(names[4:])
        self.fits = {other: _Fit(row, base, names) for other, row in rows.items()}
        self.masks = np.ones((len(names) - 4, count), bool)
        self.is_in_order = all(fit.order == self.info_names[: len(fit.order)] for fit in self.fits.values())
        """No row has more keys than the table, or has them in another order."""
        self._shapes, self._dtypes = [(count, *shape) for shape in shapes], dtypes
        self._offsets, self._wanted = [node.offset for node in nodes], (space.dtype, *_OUTCOME, *dtypes[4:])
        self._strides = [(size, *node.column(bytes(size), 1, size).strides[1:]) for node in nodes]

    def columns(self, data: Any) -> list[Any]:
        """Fresh arrays."""
        views = map(_VIEW, self._shapes, self._dtypes, repeat(data), self._offsets, self._strides)
        return list(map(_CAST, views, self._wanted, repeat("C")))


class EvenSteps:
    def __init__(self, space: Any, rows: tuple[int, ...]) -> None:
        self._space, self._rows = space, rows
        self._tables: LayoutCache[frozenset[bytes], _Table | None] = LayoutCache()

    def read(self, blocks: list[Block]) -> Any:
        """What `step` returns, or None if the blocks are uneven."""
        layouts = frozenset(map(_LAYOUT, blocks))
        table = self._tables[layouts] if layouts in self._tables else self._decide(layouts, blocks)
        blocks.sort(key=_ROWS)
        rows = tuple(chain.from_iterable(map(_ROWS, blocks)))
        if table is None or (rows != self._rows and tuple(sorted(rows)) != self._rows):
            return None
        masks = table.masks.copy()
        data: Any = b"".join(map(_DATA, blocks) if len(layouts) == 1 else self._reshaped(table, blocks, masks))
        if rows != self._rows:
            data, as_they_came = np.empty(len(rows), table.row), np.frombuffer(data, table.row)
            data.put(rows, as_they_came)
        observations, rewards, terminated, truncated, *values = table.columns(data)
        infos = dict(zip(table.info_names, chain.from_iterable(zip(values, masks))))
        return (
            observations,
            rewards,
            terminated,
            truncated,
            infos if table.is_in_order else self._complete(table, blocks, infos),
        )

    def _reshaped(self, table: _Table, blocks: list[Block], masks: Any) -> list[Any]:
        """Each block's data, in the table's shape. Clears the masks of what a row lacks."""
        parts = list(map(_DATA, blocks))
        for place, block in enumerate(blocks):
            if block.layout != table.layout:
                fit = table.fits[block.layout]
                parts[place] = fit.reshape(block)
                if fit.has is not None:
                    masks.T[block.rows[0] if len(block.rows) == 1 else list(block.rows)] = fit.has
        return parts

    def _complete(self, table: _Table, blocks: list[Block], infos: dict[str, Any]) -> dict[str, Any]:
        """Adds what the table has no column for, and orders the keys by the first env that has each."""
        alike: dict[_Fit, list[Block]] = {}
        for block in blocks:
            alike.setdefault(table.fits[block.layout], []).append(block)
        for fit, same in alike.items():
            if fit.extras.items:
                Infos(len(self._rows)).add(infos, Group(fit.plan, same, None), fit.extras)
        return {**dict.fromkeys(chain.from_iterable(fit.order for fit in alike)), **infos}

    def _decide(self, layouts: frozenset[bytes], blocks: list[Block]) -> _Table | None:
        steps = Counter(block.layout for block in blocks if block.code != BEGAN for _ in block.rows)
        try:
            if not steps or not isinstance(self._space, ARRAY_SPACES):
                raise _Uneven
            table = _Table(self._space, len(self._rows), steps.most_common(1)[0][0], layouts)
        except _Uneven:
            table = None
        return self._tables.keep(layouts, table, b"".join(layouts))
