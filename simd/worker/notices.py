"""News for the trainer, which goes with the next reply."""

from __future__ import annotations

from collections import deque
from typing import Any

pending: deque[tuple[str, Any]] = deque(maxlen=100)


def warn_trainer(text: str) -> None:
    """It arrives as a SimdWarning."""
    pending.append(("warning", text[:4000]))
