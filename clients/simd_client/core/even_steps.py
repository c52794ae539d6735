"""Steps in which every env gave numbers and arrays of one layout: `Results`, with its decisions taken once."""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from simd_client.core.results import ARRAY_SPACES, is_special
from simd_client.wire import decoding, ops
from simd_client.wire.cache import LayoutCache
from simd_client.wire.columns import Block

_ROWS, _DATA, _FORM = attrgetter("rows"), attrgetter("data"), attrgetter("code", "layout")
_LARGEST_ROW_BYTES = 8192  # Joining larger ones would cost more than this saves.


class EvenSteps:
    def __init__(self, space: Any, rows: tuple[int, ...]) -> None:
        self._space, self._rows, self._mask = space, rows, np.ones(len(rows), bool)
        self._readings: LayoutCache[bytes, tuple[list[Any], list[tuple[str, str]]]] = LayoutCache()

    def read(self, blocks: list[Block]) -> Any:
        """What `step` returns, or None if the blocks are uneven."""
        forms = set(map(_FORM, blocks))
        if len(forms) != 1:
            return None
        code, layout = forms.pop()
        if code != ops.STEPPED:
            return None
        columns, names = self._readings.get(layout) or self._readings.keep(layout, self._decide(layout), layout)
        blocks.sort(key=_ROWS)
        if not columns or tuple(chain.from_iterable(map(_ROWS, blocks))) != self._rows:
            return None
        data, view, infos = b"".join(map(_DATA, blocks)), np.ndarray, {}
        arrays = [view(shape, dtype, data, at, strides).astype(to, "C") for shape, dtype, at, strides, to in columns]
        for (key, mask), array in zip(names, arrays[4:]):
            infos[key], infos[mask] = array, self._mask.copy()
        return arrays[0], arrays[1], arrays[2], arrays[3], infos

    def _decide(self, layout: bytes) -> tuple[list[Any], list[tuple[str, str]]]:
        plan: Any = decoding.plan_for(layout)
        *members, info = plan.root.items
        if plan.size > _LARGEST_ROW_BYTES or not (
            isinstance(self._space, ARRAY_SPACES) and type(info) is decoding.Dict
        ):
            return [], []
        nodes: list[Any] = [*members, *info.items.values()]
        count = len(self._rows)
        blank = bytes(count * plan.size)
        views = [node.column(blank, count, plan.size) for node in nodes]
        if (
            any(view is None for view in views)
            or [view.shape[1:] for view in views[:4]] != [self._space.shape, (), (), ()]
            or not np.can_cast(views[0].dtype, self._space.dtype, "same_kind")
            or any(key.startswith("_") or is_special(key, node) for key, node in info.items.items())
        ):
            return [], []
        dtypes = [
            self._space.dtype,
            np.dtype(np.float64),
            np.dtype(bool),
            np.dtype(bool),
            *(v.dtype for v in views[4:]),
        ]
        columns = [(v.shape, v.dtype, node.offset, v.strides, to) for v, node, to in zip(views, nodes, dtypes)]
        return columns, [(key, f"_{key}") for key in info.items]
