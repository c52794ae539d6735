"""Which daemon gets which instances."""

from __future__ import annotations

from typing import Protocol

from simd_client.lease import Lease
from simd_client.recipe import Recipe


class Placer(Protocol):
    single_host: bool
    """All instances, now and later, are on one daemon. Only then may the local transport be used."""

    def place(self, count: int, owner: str) -> list[Lease]:
        """Leases `count` instances, all or none. It is called again for instances whose daemon is lost."""

    def close(self) -> None:
        """Frees whatever was held beside the leases. It never raises."""


class OneHost:
    single_host = True

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def place(self, count: int, owner: str) -> list[Lease]:
        return [Lease(self._recipe.host(self._recipe.addresses[0]), self._recipe, count, owner)]

    def close(self) -> None:
        pass


def placer_for(recipe: Recipe) -> Placer:
    return OneHost(recipe)
