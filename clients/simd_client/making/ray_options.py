"""The keywords that say what to ask of Ray, and the config that its daemons get."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simd_client.errors import SpawnFailed
from simd_client.text import parse_size

RAY_KEYWORDS = ("ray_config", "ray_resources", "ray_strategy")
DEFAULT_MEMORY = 10**9

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


def parse_ray_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if value is not None}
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


def read_config(source: str | Mapping[str, Any] | None) -> tuple[dict[str, Any], str]:
    """The config's content, and the folder that its paths are relative to. The daemons check the rest."""
    if isinstance(source, str):
        return _read_file(Path(source)), os.path.dirname(source)
    try:
        return json.loads(json.dumps(dict(source or {}), default=os.fspath)), os.getcwd()
    except (TypeError, ValueError) as error:
        raise TypeError(f"ray_config holds something that a config file cannot: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        # Through JSON, as it will travel: TOML also has dates.
        return dict(json.loads(json.dumps(tomllib.loads(path.read_text("utf-8-sig")), default=str)))
    except OSError as error:
        raise SpawnFailed(f"cannot read ray_config {path}: {error.strerror}") from None
    except ValueError as error:
        raise SpawnFailed(f"{path}: {error}") from None


def section(config: Mapping[str, Any], *path: str) -> dict[str, Any]:
    """A table of the config; an empty one if it is missing."""
    table: Any = config
    for depth, name in enumerate(path, start=1):
        table = table.get(name, {})
        if not isinstance(table, dict):
            raise SpawnFailed(f"ray_config: {'.'.join(path[:depth])} must be a table")
    return dict(table)


def bundle_for(env: str, config: Mapping[str, Any], resources: Mapping[str, float], memory: int) -> dict[str, float]:
    """What Ray is to reserve for one instance."""
    declared = {**section(config, "defaults"), **section(config, "envs", env)}.get("memory", 0)
    try:
        memory = max(memory, parse_size(declared)) or DEFAULT_MEMORY
    except ValueError as error:
        raise SpawnFailed(f"ray_config: the memory of {env}: {error}") from None
    return {name: amount for name, amount in {"CPU": 1, **resources, "memory": memory}.items() if amount}
