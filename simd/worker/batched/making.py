"""Calls a factory, or an id's vector entry point, for one process's share of a batch."""

from __future__ import annotations

import functools
import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.worker.batched.batch import Batch
from simd.worker.batched.playground import PlaygroundEnvs
from simd.worker.building.compat import gym, parameters_of
from simd.worker.building.import_hooks import after_import, patch
from simd.worker.faults import Unbuildable


def from_id(env_id: str, options: Mapping[str, Any], kwargs: dict[str, Any]) -> Batch:
    if options["id"].startswith("mujoco_playground:"):  # Its registry is not Gymnasium's.
        return from_factory(functools.partial(PlaygroundEnvs, env_id), options, kwargs)
    registration: Any = gym.envs.registration
    spec = registration._find_spec(env_id)  # The public `spec` takes no id without its version.
    entry_point = getattr(spec, "vector_entry_point", None)
    if entry_point is None:
        raise Unbuildable(
            f"{spec.id} has no vector entry point, so it cannot be `batched`. Leave that key out, and let its envs "
            'share processes with envs_per_process="auto".'
        )
    creator = entry_point if callable(entry_point) else registration.load_env_creator(entry_point)
    mode = "vector_entry_point" if hasattr(gym, "VectorizeMode") else "custom"  # As 0.29 calls it.

    def make(**given: Any) -> Any:
        if getattr(creator, "func", creator).__module__.startswith("mani_skill."):
            # make_vec refuses the wrappers in its spec, which it applies itself.
            return creator(**given)
        return gym.make_vec(spec.id, vectorization_mode=mode, **given)

    registered = {"seed": spec.kwargs["seed"]} if "seed" in spec.kwargs else {}
    return from_factory(make, options, {**registered, **kwargs}, creator)


def from_factory(make: Any, options: Mapping[str, Any], kwargs: dict[str, Any], creator: Any = None) -> Batch:
    """`creator` is the function that `make` passes its arguments on to, if there is one."""
    share, parameters = options["batch"], parameters_of(creator or make)
    if "num_envs" in kwargs:
        raise Unbuildable("a batch's kwargs cannot hold num_envs: make_vec's own says how many envs there are")
    seeds, threads = _BuildSeeds(share), _count_threads()
    if share["is_rebuilt"] or share["size"] < share["total"]:
        kwargs = seeds.moved(kwargs, parameters["seed"].default if "seed" in parameters else None)
        if not seeds.are_own:
            after_import("envpool.registration", lambda module: patch(module.EnvRegistry, "make", seeds.make_envpool))
    kwargs = {**kwargs, "num_envs": share["size"]}
    mode, simulator = share["autoreset_mode"] or share["preferred_mode"], None
    if mode and "autoreset_mode" in parameters and "autoreset_mode" not in kwargs:
        try:
            simulator = make(**kwargs, autoreset_mode=getattr(gym.vector, "AutoresetMode", str)(mode))
        except Exception as error:  # Built without, it tells the client which mode it has.
            print(f"the simulator could not be built with autoreset_mode={mode}: {error!r}", file=sys.stderr)
    if simulator is None:
        simulator = make(**kwargs)
    batch = Batch(simulator, share, options["spaces"], seeds.are_own)
    batch.has_threads = _count_threads() > threads
    return batch


def _count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


_ENVPOOL_DEFAULT = 42
_SEEDS = 2**31


class _BuildSeeds:
    """Seeds that a simulator takes as it is built. Each process gets those that its envs would have in one batch."""

    def __init__(self, share: Mapping[str, Any]) -> None:
        self._rows, self._total = slice(share["first"], share["first"] + share["size"]), share["total"]
        # A process that takes a lost one's place must not repeat its episodes.
        self._fresh = secrets.randbelow(_SEEDS // 2) + self._total if share["is_rebuilt"] else 0
        self.are_own = False
        """The simulator was built with seeds that no other process has."""

    def moved(self, kwargs: dict[str, Any], default: Any) -> dict[str, Any]:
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

    def make_envpool(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Its reset takes no seed, so a factory that names none, or a fixed one, would make every process alike."""
        return make(*args, **self.moved(kwargs, _ENVPOOL_DEFAULT))
