"""How an env says that its task is done. Workers read it too, for the steps inside a chunk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def reported_success(info: Mapping[str, Any]) -> bool | None:
    """None if the info does not say."""
    if "success" not in info and "is_success" not in info:
        return None
    verdicts = {_holds(info[key]) for key in ("success", "is_success") if info.get(key) is not None} - {None}
    return any(verdicts) if verdicts else None


def _holds(value: Any) -> bool | None:
    """A verdict in several parts, such as robomimic's, needs them all. None for what is no verdict, such as text."""
    try:
        parts = np.asarray(list(value.values()) if isinstance(value, Mapping) else value, float)
    except (TypeError, ValueError):
        return None
    return bool(parts.size and np.nan_to_num(parts).all())
