"""simd's own keywords, declared once. All other keywords go to the env. docs/envs.md explains each."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Mapping
from typing import Any, Callable

from simd_client.text import parse_duration, parse_size


def _as_given(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value  # JSON takes no NumPy scalar.


CHOICES = {
    "transport": ("auto", "grpc", "local"),
    "on_crash": ("raise", "truncate", "replay", "replay_or_truncate"),
    "wire_compression": ("auto", "lz4", "none"),
    "env_output": ("auto", "show", "hide"),
}
"""The client acts on these. The first is the default."""

FOR_THE_DAEMON: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("wait", "start_timeout", "reset_timeout", "step_timeout"), parse_duration),
    **dict.fromkeys(("memory", "memory_limit", "recycle_above", "vram", "vram_limit"), parse_size),
    **dict.fromkeys(("gpu", "recycle_after_episodes", "envs_per_process"), _as_given),
}
"""These go in the spawn request, each through its parser."""

FOR_RAY = ("ray_config", "ray_resources", "ray_strategy")
"""Without Ray they do nothing, so that SIMD_ADDRESS alone can move a trainer on and off a cluster."""

FOR_CALLABLES = ("trust_daemon", "send_variables")
_CONNECTION = ("address", "token", "ca_file", "grpc_address")
ALL = frozenset({*CHOICES, *FOR_THE_DAEMON, *FOR_RAY, *FOR_CALLABLES, *_CONNECTION, "kwargs"})
_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


def refuse_unknown(keywords: dict[str, Any]) -> None:
    """For a drop-in class, whose original passes no keyword on to the envs."""
    for name in keywords.keys() - ALL - {"wrappers"}:
        near = "".join(f"; did you mean {one!r}?" for one in difflib.get_close_matches(name, ALL, n=1))
        raise TypeError(f"got an unexpected keyword argument {name!r}{near}")


def is_observation_mode(value: Any) -> bool:
    """In Gymnasium's sense: one of its two words, or the batch's space and a single env's."""
    if isinstance(value, tuple):
        return len(value) == 2 and all(hasattr(space, "contains") for space in value)
    return isinstance(value, str) and value in ("same", "different")


def take(keywords: dict[str, Any]) -> dict[str, Any]:
    """Takes out those that say how an env is to run, and gives them as a recipe's fields."""
    chosen = {name: keywords.pop(name, choices[0]) for name, choices in CHOICES.items()}
    for name, value in chosen.items():
        if value not in CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, not {value!r}")
    limits = {}
    for name, parse in FOR_THE_DAEMON.items():
        try:
            if (value := keywords.pop(name, None)) is not None:
                limits[name] = parse(value)
        except ValueError as error:
            raise BadKeyword(name, str(error)) from None
    if not isinstance(trust := keywords.pop("trust_daemon", False), bool):
        raise TypeError(f"trust_daemon must be True or False, not {trust!r}")
    names = keywords.pop("send_variables", ())
    names = names.split(",") if isinstance(names, str) else names
    if not isinstance(names, (list, tuple, set)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"send_variables takes a list of the names of variables, not a {type(names).__name__}")
    fields = {"limits": limits, "taken": tuple(limits), "trust_daemon": trust, "send_variables": tuple(names)}
    return {**{name: str(value) for name, value in chosen.items()}, **fields, "ray_options": _take_for_ray(keywords)}


def _take_for_ray(keywords: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name in FOR_RAY if (value := keywords.pop(name, None)) is not None}
    if options.get("ray_strategy", "PACK") not in _STRATEGIES:
        raise ValueError(f"ray_strategy must be one of {', '.join(_STRATEGIES)}, not {options['ray_strategy']!r}")
    _check_resources(options.get("ray_resources", {}))
    config = options.get("ray_config")
    if isinstance(config, (str, os.PathLike)):
        options["ray_config"] = os.path.abspath(os.path.expanduser(config))
    elif not (config is None or isinstance(config, Mapping)):
        raise TypeError(f"ray_config takes a config file's path, or the same content as a dict, not {config!r}")
    return options


def _check_resources(resources: Any) -> None:
    if not isinstance(resources, Mapping) or not all(
        isinstance(name, str) and isinstance(amount, (int, float)) and 0 <= amount < math.inf
        for name, amount in resources.items()
    ):
        raise ValueError(f'ray_resources takes amounts by name, as in {{"CPU": 1, "GPU": 0.1}}, not {resources!r}')
    for name in resources:
        if name.lower() == "memory":
            raise ValueError('ray_resources takes no memory; pass memory="2GB", which the daemon honours too')
        meant = re.sub("^NUM_|S$", "", name.upper())
        if meant in ("CPU", "GPU") and name != meant:  # Ray would queue for a custom resource of that name.
            raise ValueError(f"ray_resources: write {meant!r}, not {name!r}")
    if resources.get("GPU", 0) > 1:
        raise ValueError("ray_resources: an instance runs on one card, so its GPU share is at most 1")


class BadKeyword(ValueError):
    """Its args are the keyword and what is wrong with its value."""

    @property
    def problem(self) -> str:
        return "{}: {}".format(*self.args)

    def __str__(self) -> str:
        return f"{self.problem}. If it is meant for the env, pass kwargs={{{self.args[0]!r}: ...}}."
