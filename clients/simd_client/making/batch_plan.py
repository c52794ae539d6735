"""How the envs of a batched simulator are divided among its processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class BatchPlan(NamedTuple):
    total: int
    most: int
    """In one process."""
    autoreset_mode: str | None = None
    """For a factory that takes one, and a simulator that declares none."""
    preferred_mode: str | None = None
    """Only for a factory that takes one."""

    @property
    def spans(self) -> list[slice]:
        """Each process's envs."""
        return [slice(first, min(first + self.most, self.total)) for first in range(0, self.total, self.most)]

    def request(self, processes: Sequence[int]) -> dict[str, Any]:
        spans = self.spans
        shares = [{"first": spans[one].start, "size": spans[one].stop - spans[one].start} for one in processes]
        modes = {"autoreset_mode": self.autoreset_mode, "preferred_mode": self.preferred_mode}
        return {"total": self.total, "shares": shares, **modes}
