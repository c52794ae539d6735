"""Seeds that a simulator takes as it is built. Each process gets those that its envs would have in one batch."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import numpy as np

from simd.worker.building.import_hooks import after_import

_ENVPOOL_DEFAULT = 42
_SEEDS = 2**31


class BuildSeeds:
    def __init__(self, share: Mapping[str, Any]) -> None:
        self._rows, self._total = slice(share["first"], share["first"] + share["size"]), share["total"]
        # A process that takes a lost one's place must not repeat its episodes.
        self._fresh = secrets.randbelow(_SEEDS // 2) + self._total if share["is_rebuilt"] else 0
        self._is_needed = bool(self._fresh) or share["size"] < self._total
        self.are_own = False
        """The simulator was built with seeds that no other process has."""

    def arguments(self, kwargs: dict[str, Any], parameters: Mapping[str, Parameter]) -> dict[str, Any]:
        """For a factory that has those parameters."""
        if self._is_needed:
            kwargs = self._moved(kwargs, parameters["seed"].default if "seed" in parameters else None)
            if not self.are_own:
                after_import("envpool.registration", self._reach_into_envpool)
        return kwargs

    def _moved(self, kwargs: dict[str, Any], default: Any) -> dict[str, Any]:
        name = "env_seed" if "env_seed" in kwargs else "seed"
        seed = kwargs.get(name, default)
        if isinstance(seed, (int, np.integer)) and seed >= 0:
            seed = (int(seed) + self._rows.start + self._fresh) % _SEEDS
        elif isinstance(seed, (list, tuple, np.ndarray)) and len(seed) == self._total:
            own = [(int(one) + self._fresh) % _SEEDS for one in seed[self._rows]]
            seed = np.array(own, seed.dtype) if isinstance(seed, np.ndarray) else own
        else:
            return kwargs
        self.are_own = True
        return {**kwargs, name: seed}

    def _reach_into_envpool(self, registration: Any) -> None:
        """Its reset takes no seed, so a factory that names none, or a fixed one, would make every process alike."""
        make = registration.EnvRegistry.make

        @functools.wraps(make)
        def make_with_own_seeds(*args: Any, **kwargs: Any) -> Any:
            return make(*args, **self._moved(kwargs, _ENVPOOL_DEFAULT))

        registration.EnvRegistry.make = make_with_own_seeds
