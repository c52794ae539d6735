"""Envs that a Gymnasium id, an old gym id or a factory names."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import importlib
import sys
from typing import Any

from simd.worker.batched import making as batches
from simd.worker.building import trainer
from simd.worker.building.build import construct, load
from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    kwargs = dict(kwargs)
    trainers_spec = kwargs.pop("simd_spec", None)
    if options["factory"] is not None and options.get("batch"):
        return batches.from_factory(load(options["factory"]), options, kwargs)
    if options["factory"] is not None:
        return construct(load(options["factory"]), kwargs, options["spaces"])
    module, _, env_id = options["id"].rpartition(":")
    if module:
        importlib.import_module(module)
    unknown: Exception | None = None
    if gym.__name__ == "gymnasium":
        if trainers_spec and trainers_spec["id"].startswith(env_id):
            trainer.register_spec(trainers_spec["id"], functools.partial(_import_spec, **trainers_spec))
        try:
            return (
                batches.from_id(env_id, options, kwargs) if options.get("batch") else _make_modern(env_id, dict(kwargs))
            )
        except gym.error.UnregisteredEnv as error:
            unknown = error
    old_spec = _old_spec(env_id)
    if old_spec is None or options.get("batch"):
        raise Unbuildable(_unknown(env_id, options["known_names"])) from unknown
    return _make_old(old_spec, kwargs, options["spaces"])


def _import_spec(folder: str, **fields: Any) -> dict[str, Any]:
    """An id that the trainer's own imports registered (simd_client/placement/own_ids.py)."""
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.import_module(fields["entry_point"].partition(":")[0])
    return fields


def _make_modern(env_id: str, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("max_episode_steps") == -1 and env_id in gym.registry:
        # Gymnasium 0.29 would take -1 for a limit, and truncate at the first step.
        del kwargs["max_episode_steps"]
        return gym.make(dataclasses.replace(gym.spec(env_id), max_episode_steps=None), **kwargs)
    return gym.make(env_id, **kwargs)


def _old_spec(env_id: str) -> Any:
    with contextlib.suppress(Exception):  # Not installed, or not registered there either.
        return importlib.import_module("gym").spec(env_id)
    return None


def _make_old(spec: Any, kwargs: dict[str, Any], spaces: dict[str, Any]) -> Any:
    """Without gym's own wrappers, which each suit only the style of their own release."""
    entry_point = spec.entry_point if callable(spec.entry_point) else load(spec.entry_point)
    defaults = spec.kwargs if hasattr(spec, "kwargs") else spec._kwargs  # As it is named up to gym 0.21.

    @functools.wraps(entry_point)
    def factory(**given: Any) -> Any:
        env = entry_point(**given)
        env.unwrapped.spec = spec
        return env

    return construct(factory, {"max_episode_steps": spec.max_episode_steps, **defaults, **kwargs}, spaces)


def _unknown(env_id: str, configured: list[str]) -> str:
    names = {name.lower(): name for name in [*getattr(gym, "registry", ()), *configured]}
    near = [names[name] for name in difflib.get_close_matches(env_id.lower(), names, n=3)]
    return (
        f"no env is named {env_id!r}, in the config or among the ids of {sys.executable}."
        + (f" Did you mean {' or '.join(near)}?" if near else "")
        + ' An id that a package registers is written "package:Id".'
    )
