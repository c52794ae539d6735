"""How many of a request's instances each host gets, from the room that it reports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Need(NamedTuple):
    """Of one instance, in bytes."""

    ram: int
    vram: int = 0


class Offer(NamedTuple):
    room: float
    """In any unit that all offers share."""
    most: float
    """Instances."""


def instances_that_fit(status: Mapping[str, Any], need: Need, figure: str = "room_bytes") -> float:
    """By a daemon's status. The fraction tells which of two hosts is nearer to full."""
    fit: float = status["memory"][figure] / max(need.ram, 1)
    cards = [gpu[figure] for gpu in status["gpus"]]
    if need.vram and cards and None not in cards:
        fit = min(fit, sum(card // need.vram for card in cards))
    return fit


def divide(count: int, offers: Sequence[Offer]) -> list[int] | None:
    """Shares in proportion to room, or None if the offers do not add up to `count`.

    Each instance goes where that leaves the most room per instance. So, whatever one instance turns out to
    need, these shares fit if any do.
    """
    shares = [0] * len(offers)
    for _ in range(count):
        willing = [i for i, offer in enumerate(offers) if shares[i] < math.floor(offer.most)]
        if not willing:
            return None
        shares[max(willing, key=lambda i: offers[i].room / (shares[i] + 1))] += 1
    return shares
