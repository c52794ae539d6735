"""What has been worked out from a layout, which seldom changes from step to step."""

from __future__ import annotations

from typing import Dict, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")
_BUDGET_BYTES, _LEAST_BYTES = 4 * 2**20, 1024


class LayoutCache(Dict[_K, _V]):
    """Bounded by the size of its layouts, not by their number, so that an info of 10,000 keys is kept too."""

    _held = 0

    def keep(self, key: _K, value: _V, layout: bytes) -> _V:
        self._held += max(len(layout), _LEAST_BYTES)
        if self._held > _BUDGET_BYTES:
            self.clear()
            self._held = len(layout)
        self[key] = value
        return value
