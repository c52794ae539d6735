"""Calls a factory, or an id's vector entry point, for one process's share of a batch."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any, Callable

from simd.worker.batched.batch import Batch
from simd.worker.batched.playground import PlaygroundEnvs
from simd.worker.batched.seeds import BuildSeeds
from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable


def from_factory(factory: Callable[..., Any], options: Mapping[str, Any], kwargs: dict[str, Any]) -> Batch:
    return _make(factory, _parameters(factory), options, kwargs)


def from_id(env_id: str, options: Mapping[str, Any], kwargs: dict[str, Any]) -> Batch:
    if options["id"].startswith("mujoco_playground:"):  # Its registry is not Gymnasium's.
        return _make(functools.partial(PlaygroundEnvs, env_id), {}, options, kwargs)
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
    return _make(make, _parameters(creator), options, {**registered, **kwargs})


def _make(
    make: Callable[..., Any],
    parameters: Mapping[str, inspect.Parameter],
    options: Mapping[str, Any],
    kwargs: dict[str, Any],
) -> Batch:
    share = options["batch"]
    if "num_envs" in kwargs:
        raise Unbuildable("a batch's kwargs cannot hold num_envs: make_vec's own says how many envs there are")
    seeds, threads = BuildSeeds(share), _count_threads()
    kwargs = {**seeds.arguments(kwargs, parameters), "num_envs": share["size"]}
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


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except (TypeError, ValueError):  # Native code may have no signature.
        return {}
