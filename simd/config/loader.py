"""Reads a config file. Each error gives the file, the key and the cause."""

import codecs
import difflib
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from simd.config.models import (
    FORMAT_VERSION,
    Config,
    Defaults,
    EnvConfig,
    Resources,
    Server,
    SpaceConfig,
    WrapperConfig,
)
from simd.config.programs import ProgramConfig, Ready
from simd.config.types import folded
from simd.errors import SetupError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EnvTypes = Mapping[str, type[EnvConfig]]
"""The model of each simulator's entries."""

_M = TypeVar("_M", bound=BaseModel)
_NESTED: dict[str, type[BaseModel]] = {
    "server": Server,
    "resources": Resources,
    "defaults": Defaults,
    "wrappers": WrapperConfig,
    "processes": ProgramConfig,
    "ready": Ready,
    "observation_space": SpaceConfig,
    "action_space": SpaceConfig,
}
_PLACES: dict[str, type[BaseModel]] = {
    "the top of the file": Config,
    "[server]": Server,
    "[resources]": Resources,
    "[envs.NAME]": EnvConfig,
}


def load(path: Path, env_types: EnvTypes) -> Config:
    path = path.expanduser()
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        # JSON is how simd.local() passes on a dict, whose paths are relative to the working folder.
        data = json.loads(text) if path.suffix == ".json" else tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise SetupError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise SetupError(f"{path}: line {line} is not UTF-8; save the file in that encoding") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path}: {error}{_quote_line(text, str(error))}") from None
    if path.suffix == ".json":
        return parse(data, env_types, "the config", None)
    return parse(data, env_types, str(path), path.absolute().parent)


def _quote_line(text: str, message: str) -> str:
    match = re.search(r"at line (\d+)", message)
    lines = text.splitlines()
    if not match or int(match[1]) > len(lines):
        return ""
    return f': {lines[int(match[1]) - 1].strip()!r}. Text, sizes and times go in straight quotes, as in "2GB".'


def parse(data: Any, env_types: EnvTypes, source: str, home: Path | None) -> Config:
    """`home` is the config file's folder, if there is a file."""
    folder = home or Path.cwd()
    if not isinstance(data, dict):
        raise SetupError(f"{source}: the config must be a table")
    if data.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SetupError(f"{source}: version: this simd reads version {FORMAT_VERSION}, not {data['version']!r}")
    problems: list[str] = []
    config = _validate(Config, {**data, "envs": {}}, (), folder, problems)
    entries = data.get("envs", {})
    if not isinstance(entries, dict):
        problems.append("envs: write each env as a table of its own, such as [envs.my-env]")
    elif config:
        shared = {"cwd": home, **config.defaults.model_dump(exclude_unset=True)}
        for name, entry in entries.items():
            if not re.fullmatch(r"\w[\w.-]{0,99}", name):
                problems.append(f"envs.{name}: a name holds only letters, digits, '-', '_' and '.'")
            elif not isinstance(entry, dict):
                problems.append(f"envs.{name}: write each env as a table of its own, such as [envs.my-env]")
            elif env := _parse_env(("envs", name), entry, shared, env_types, folder, problems):
                config.envs[name] = env
    if problems or not config:
        raise SetupError("\n".join(f"{source}: {problem}" for problem in problems))
    return config


def parse_table(entry: dict[str, Any], shared: dict[str, Any], env_types: EnvTypes, folder: Path) -> EnvConfig:
    """One env's table that a client gave. `shared` holds the defaults."""
    problems: list[str] = []
    if env := _parse_env(("table",), entry, shared, env_types, folder, problems):
        return env
    raise SetupError("\n".join(problems))


def _parse_env(
    where: tuple[str, ...], entry: Any, shared: dict[str, Any], env_types: EnvTypes, folder: Path, problems: list[str]
) -> EnvConfig | None:
    if not isinstance(simulator := folded(entry.get("simulator", "gym")), str) or simulator not in env_types:
        problems.append(f"{'.'.join(where)}.simulator: {entry['simulator']!r} is not one of {', '.join(env_types)}")
        return None
    merged = {**shared, **entry, "simulator": simulator}
    if isinstance(entry.get("environment"), dict):
        merged["environment"] = {**shared.get("environment", {}), **entry["environment"]}
    return _validate(env_types[simulator], merged, where, folder, problems)


def _validate(model: type[_M], data: Any, where: tuple[str, ...], folder: Path, problems: list[str]) -> _M | None:
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        for detail in error.errors():
            location = [str(part) for part in detail["loc"]]
            cause = str(detail["ctx"]["error"] if detail["type"] == "value_error" else detail["msg"])
            if detail["type"] == "extra_forbidden":
                around = (_NESTED[name] for name in reversed(location[:-1]) if name in _NESTED)
                cause = _unknown_key(location[-1], next(around, model))
            elif detail["type"] == "missing":
                cause = "this key is required"
            problems.append(f"{'.'.join([*where, *location])}: {cause}")
    return None


def _unknown_key(key: str, model: type[BaseModel]) -> str:
    homes = [place for place, other in _PLACES.items() if key in other.model_fields and other is not model]
    if homes:
        return f"unknown key here; it belongs in {' or '.join(homes)}"
    near = difflib.get_close_matches(key.lower(), model.model_fields, n=1)
    return f"unknown key; did you mean {near[0]!r}?" if near else "unknown key"
