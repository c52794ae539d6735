"""Warnings for the trainer. Each goes with the next reply, and arrives as a SimdWarning."""

from __future__ import annotations

from collections import deque

pending: deque[str] = deque(maxlen=20)


def warn_trainer(text: str) -> None:
    pending.append(text[:4000])
