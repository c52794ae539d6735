"""How an env says that its task is done. Workers read it too, for the steps inside a chunk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np


def reported_success(info: Mapping[str, Any]) -> bool | None:
    """None if the info does not say."""
    if "success" not in info and "is_success" not in info:
        return None
    verdicts = {verdict_of(info[key]) for key in ("success", "is_success") if info.get(key) is not None} - {None}
    return any(verdicts) if verdicts else None


def verdict_of(value: Any) -> bool | None:
    """Of a verdict in several parts "task" decides, as in robomimic, or else all must hold. None for text."""
    if isinstance(value, Mapping) and "task" in value:
        value = value["task"]
    try:
        parts = np.asarray(list(value.values()) if isinstance(value, Mapping) else value, float)
    except (TypeError, ValueError):
        return None
    return bool(parts.size and np.nan_to_num(parts).all())
