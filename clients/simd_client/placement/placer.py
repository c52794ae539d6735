"""Which daemon gets which instances."""

from __future__ import annotations

from typing import Protocol

from simd_client.placement.host_list import Spread
from simd_client.placement.lease import Lease
from simd_client.recipe import Recipe


class Placer(Protocol):
    single_host: bool
    """All instances, now and later, are on one daemon. Only then may the local transport be used."""

    def place(self, count: int, owner: str) -> list[Lease]:
        """Leases `count` instances, all or none. It is called again for instances that are lost for good."""

    def close(self, wait: float) -> None:
        """Frees whatever was held beside the leases, and waits up to `wait` seconds for that. It never raises."""


class OneHost:
    single_host = True

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def place(self, count: int, owner: str) -> list[Lease]:
        return [Lease(self._recipe.host(self._recipe.addresses[0]), self._recipe, count, owner).open()]

    def close(self, wait: float) -> None:
        pass


def placer_for(recipe: Recipe, size: int) -> Placer:
    """For an env with `size` instances in all."""
    if recipe.uses_ray:
        try:
            from simd_client.placement.ray.placer import RayPlacer
        except ModuleNotFoundError as error:
            if error.name != "ray":
                raise
            raise ImportError(f"address={recipe.addresses[0]!r} needs Ray. Run: pip install 'ray[client]'") from None
        return RayPlacer(recipe, size)
    return Spread(recipe) if len(recipe.addresses) > 1 else OneHost(recipe)
