"""One placement group, with a bundle for each instance."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from simd_client.errors import DaemonUnavailable, SimdError, SimdWarning
from simd_client.placement.ray.node import reserved_gpu
from simd_client.text import format_size

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 10.0
_TASK_SECONDS = 60.0

_first_user: int | None = None
_dialled: str | None = None


def join(address: str) -> None:
    """Connects this program to the cluster, unless it is already."""
    global _first_user, _dialled
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise SimdError("Ray cannot be used in a forked process. Use simd_client.make_vec, which forks nothing.")
    if address == "ray":
        if not ray.is_initialized():
            raise SimdError('address="ray" means the cluster that this program has joined; call ray.init() first')
    elif not ray.is_initialized():
        try:
            ray.init(address)
        except ConnectionError as error:
            raise DaemonUnavailable(f"no Ray cluster answers at {address}: {error}") from None
        _dialled = address
    elif address != _dialled:
        raise SimdError(f'this program has joined a Ray cluster already; pass address="ray" to use it, not {address!r}')


class StillQueued(Exception):
    """Ray has not found room."""


class Spot(NamedTuple):
    """Bundles in the same spot share a daemon."""

    node: str
    gpu: str | None


class Reservation:
    def __init__(self, bundle: Mapping[str, float], count: int, strategy: str) -> None:
        self.bundle, self.count = bundle, count
        self._group = ray.util.placement_group([dict(bundle) for _ in range(count)], strategy)

    def within(self, index: int) -> Any:
        """The scheduling strategy that puts an actor or a task in one bundle."""
        return PlacementGroupSchedulingStrategy(self._group, index)

    def nodes(self) -> dict[int, str] | None:
        """Each bundle's node; None while Ray is looking for room, as it also does after it has lost a node."""
        table = ray.util.placement_group_table(self._group)
        if table["state"] == "REMOVED":
            raise SimdError("the placement group of this env has been removed from Ray")
        return dict(table["bundles_to_node_id"]) if table["state"] == "CREATED" else None

    def locate(self, indices: Sequence[int], give_up: float) -> dict[int, Spot]:
        """Where these bundles are, once Ray has found room for all."""
        warn_at = time.monotonic() + _QUIET_SECONDS
        while (nodes := self.nodes()) is None:
            if time.monotonic() >= give_up:
                raise StillQueued
            if time.monotonic() >= warn_at:
                warn_at = give_up
                warnings.warn(f"waiting for Ray to reserve {self}; see `ray status`", SimdWarning, stacklevel=2)
            time.sleep(_POLL_SECONDS)
        gpus: Sequence[str | None] = [None] * len(indices)
        if "GPU" in self.bundle:
            ask = ray.remote(num_cpus=0, num_gpus=self.bundle["GPU"], max_calls=0)(reserved_gpu)
            answers = [ask.options(scheduling_strategy=self.within(index)).remote() for index in indices]
            gpus = ray.get(answers, timeout=_TASK_SECONDS)
        return {index: Spot(nodes[index], gpu) for index, gpu in zip(indices, gpus)}

    def release(self) -> None:
        """Ray also ends every actor in it."""
        ray.util.remove_placement_group(self._group)

    def __str__(self) -> str:
        return f"{self.count} x ({describe(self.bundle)})"


def describe(resources: Mapping[str, float]) -> str:
    return ", ".join(
        f"{format_size(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )
