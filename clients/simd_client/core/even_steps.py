"""Steps whose rows make one table of numbers and arrays: `Results`, with its decisions taken once.

An env that was reset instead fits that table too, if its info is the beginning of a step's. Zeros fill the rest.
"""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from simd_client.core.results import ARRAY_SPACES, is_special
from simd_client.wire import decoding
from simd_client.wire.cache import LayoutCache
from simd_client.wire.columns import Block
from simd_client.wire.ops import BEGAN

_ROWS, _DATA, _FORM = attrgetter("rows"), attrgetter("data"), attrgetter("code", "layout")
_LARGEST_ROW_BYTES = 8192  # Joining larger ones would cost more than this saves.
_OUTCOME = (np.dtype(np.float64), np.dtype(bool), np.dtype(bool))


class _Uneven(Exception):
    pass


class _Row:
    """A layout's members and then its info's values, if each of them is a column."""

    def __init__(self, layout: bytes) -> None:
        plan: Any = decoding.plan_for(layout)
        *members, info = plan.root.items
        if plan.size > _LARGEST_ROW_BYTES or type(info) is not decoding.Dict:
            raise _Uneven
        self.size, self.keys = plan.size, list(info.items)
        self.nodes: list[Any] = [*members, *info.items.values()]
        views = [node.column(bytes(plan.size), 1, plan.size) for node in self.nodes]
        if any(view is None for view in views) or any(
            key.startswith("_") or is_special(key, node) for key, node in info.items.items()
        ):
            raise _Uneven
        self.types = [(view.shape[1:], view.dtype) for view in views]
        self.strides = [(plan.size, *view.strides[1:]) for view in views]


class _Table:
    def __init__(self, space: Any, count: int, step: _Row, reset: _Row | None = None) -> None:
        shapes, dtypes = zip(*step.types)
        if shapes[:4] != (space.shape, (), (), ()) or not np.can_cast(dtypes[0], space.dtype, "same_kind"):
            raise _Uneven
        self.row = np.dtype((np.void, step.size))
        self.columns = [
            ((count, *shape), dtype, node.offset, strides, wanted)
            for (shape, dtype), node, strides, wanted in zip(
                step.types, step.nodes, step.strides, (space.dtype, *_OUTCOME, *dtypes[4:])
            )
        ]
        shared = len((reset or step).keys)
        self.names = [(key, f"_{key}", place < shared) for place, key in enumerate(step.keys)]
        """Each key, that of its mask, and whether every env has it."""
        self.has_resets = reset is not None
        if reset:
            if (reset.keys, reset.types) != (step.keys[:shared], [step.types[0], *step.types[4 : 4 + shared]]):
                raise _Uneven
            self._size, self._cut = reset.size, step.nodes[1].offset
            self._outcome = bytes(step.nodes[3].span.stop - self._cut)
            self._rest = bytes(step.size - reset.size - len(self._outcome))

    def widened(self, resets: Block) -> bytes:
        data, size, cut = resets.data, self._size, self._cut
        parts: list[Any] = []
        for at in range(0, len(data), size):
            parts += data[at : at + cut], self._outcome, data[at + cut : at + size], self._rest
        return b"".join(parts)


class EvenSteps:
    def __init__(self, space: Any, rows: tuple[int, ...]) -> None:
        self._space, self._rows, self._everyone = space, rows, np.ones(len(rows), bool)
        self._tables: LayoutCache[frozenset[tuple[int, bytes]], _Table | None] = LayoutCache()

    def read(self, blocks: list[Block]) -> Any:
        """What `step` returns, or None if the blocks are uneven."""
        forms = frozenset(map(_FORM, blocks))
        table = self._tables[forms] if forms in self._tables else self._decide(forms)
        if table is None:
            return None
        blocks.sort(key=_ROWS)
        rows, stepped = tuple(chain.from_iterable(map(_ROWS, blocks))), self._everyone
        if rows != self._rows and tuple(sorted(rows)) != self._rows:
            return None
        parts = list(map(_DATA, blocks))
        if table.has_resets:
            stepped = stepped.copy()
            for place, block in enumerate(blocks):
                if block.code == BEGAN:
                    parts[place] = table.widened(block)
                    for row in block.rows:
                        stepped[row] = False
        data: Any = b"".join(parts)
        if rows != self._rows:
            data, as_they_came = np.empty(len(rows), table.row), np.frombuffer(data, table.row)
            data.put(rows, as_they_came)
        view, infos = np.ndarray, {}
        arrays = [
            view(shape, dtype, data, at, strides).astype(to, "C") for shape, dtype, at, strides, to in table.columns
        ]
        for (key, mask, in_all), array in zip(table.names, arrays[4:]):
            infos[key], infos[mask] = array, (self._everyone if in_all else stepped).copy()
        return arrays[0], arrays[1], arrays[2], arrays[3], infos

    def _decide(self, forms: frozenset[tuple[int, bytes]]) -> _Table | None:
        steps = {layout for code, layout in forms if code != BEGAN}
        resets = {layout for code, layout in forms if code == BEGAN}
        if len(steps) != 1 or len(resets) > 1 or not isinstance(self._space, ARRAY_SPACES):
            return None
        try:
            table = _Table(self._space, len(self._rows), *map(_Row, (*steps, *resets)))
        except _Uneven:
            table = None
        return self._tables.keep(forms, table, b"".join((*steps, *resets)))
