"""Which daemon gets which instances."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium

from simd_client.daemons import autostart
from simd_client.daemons.autostart import Found
from simd_client.daemons.host import Host
from simd_client.daemons.survey import ANSWER_SECONDS
from simd_client.errors import DaemonUnavailable
from simd_client.making import callables
from simd_client.making.recipe import Recipe
from simd_client.placement import own_ids
from simd_client.placement.host_list import HostList
from simd_client.placement.lease import Lease

_RETRY_SECONDS = 0.1


class Placer(Protocol):
    single_host: bool
    """All instances, now and later, are on one daemon. Only then may the local transport be used."""
    recipe: Recipe
    """Of the instances that it places next."""

    def place(self, rows: Sequence[int], owner: str) -> list[Lease]:
        """Leases an instance for each of `rows`, all or none. It is called again for those that are lost for good."""

    def close(self, wait: float) -> None:
        """Frees whatever was held beside the leases, and waits up to `wait` seconds for that. It never raises."""


class OneHost:
    single_host = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._own: Found | None = None
        self._needs_config = False
        if recipe.unaddressed:
            needs = _needs_without_config(recipe)
            self._own, self._needs_config = autostart.choose(may_start=needs is not None), needs is None
            if self._own and needs:
                recipe.add_kwargs(needs)

    def place(self, rows: Sequence[int], owner: str) -> list[Lease]:
        recipe = self.recipe
        host = Host(*self._own) if self._own else recipe.host(recipe.addresses[0])
        try:
            if recipe.limits.get("wait") and not self._own:
                left = _await_any([host], recipe.limits["wait"])
                recipe = dataclasses.replace(recipe, limits={**recipe.limits, "wait": left})
            lease = Lease(host, recipe, rows, owner).open()
        except DaemonUnavailable as error:
            if not isinstance(error.__context__, ConnectionRefusedError):
                raise
            if self._own:
                raise DaemonUnavailable(autostart.LOST) from None
            if self._needs_config:
                cause = f"{recipe.env!r} is no Gymnasium id that a worker could import, so it needs a daemon's config"
                raise DaemonUnavailable(f"{cause}, but {error}") from None
            raise
        if not self._own:
            self.recipe.unaddressed = False  # Its copies, too, must start no daemon in place of this one.
        return [lease]

    def close(self, wait: float) -> None:
        pass


def _needs_without_config(recipe: Recipe) -> dict[str, Any] | None:
    """The keywords with which a daemon that has no config can build the env, or None if it cannot."""
    if (table := recipe.table) is not None:
        spec = None if "python" in table else own_ids.original(str(table.get("id")))
        return (spec and own_ids.keywords_for(spec)) or {}
    name = recipe.env
    if name == callables.NAME or ":" in name or own_ids.KEYWORD in recipe.kwargs:
        return {}
    versions = (spec.id for spec in reversed(gymnasium.registry.values()) if spec.name == name)
    if spec := own_ids.original(name) or own_ids.original(next(versions, "")):
        return own_ids.keywords_for(spec)
    return {} if "/" in name else None  # No config's name has one, and RLBench's ids do.


def _await_any(hosts: list[Host], seconds: float) -> float:
    """Returns what is left of `seconds` once one of the daemons answers, or once they are up."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        for host in hosts:
            with contextlib.suppress(DaemonUnavailable):
                host.health(ANSWER_SECONDS)
                return max(give_up - time.monotonic(), 0.0)
        time.sleep(_RETRY_SECONDS)
    return 0.0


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
    if len(recipe.addresses) == 1:
        return OneHost(recipe)
    _await_any([recipe.host(address) for address in recipe.addresses], recipe.limits.get("wait", 0.0))
    return HostList(recipe)
