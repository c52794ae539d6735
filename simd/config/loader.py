"""Reads a config file. Each error gives the file, the key and the cause."""

import codecs
import difflib
import json
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from simd.config.models import FORMAT_VERSION, Config, EnvConfig, Resources, Server
from simd.config.types import folded
from simd.errors import SetupError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EnvTypes = Mapping[str, type[EnvConfig]]
"""The model of each simulator's entries."""

_M = TypeVar("_M", bound=BaseModel)
_OWN_TABLE = "write each env as a table of its own, such as [envs.my-env]"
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
    try:
        return _parse(data, env_types, home)
    except SetupError as problems:
        raise SetupError(textwrap.indent(str(problems), f"{source}: ")) from None


def _parse(data: Any, env_types: EnvTypes, home: Path | None) -> Config:
    if not isinstance(data, dict):
        raise SetupError("the config must be a table")
    if data.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SetupError(f"version: this simd reads version {FORMAT_VERSION}, not {data['version']!r}")
    if not isinstance(entries := data.get("envs", {}), dict):
        raise SetupError(f"envs: {_OWN_TABLE}")
    folder, problems = home or Path.cwd(), []
    config = _validate(Config, {**data, "envs": {}}, folder)
    shared = {"cwd": home, **config.defaults.model_dump(exclude_unset=True)}
    for name, entry in entries.items():
        try:
            if not re.fullmatch(r"\w[\w.-]{0,99}", name):
                raise SetupError(f"envs.{name}: a name holds only letters, digits, '-', '_' and '.'")
            config.envs[name] = parse_table(entry, shared, env_types, folder, f"envs.{name}")
        except SetupError as problem:
            problems.append(str(problem))
    if problems:
        raise SetupError("\n".join(problems))
    return config


def parse_table(entry: Any, shared: dict[str, Any], env_types: EnvTypes, folder: Path, key: str = "table") -> EnvConfig:
    """One env's, from the config or a client. `shared` holds the defaults, and errors call the table `key`."""
    if not isinstance(entry, dict):
        raise SetupError(f"{key}: {_OWN_TABLE}")
    if not isinstance(simulator := folded(entry.get("simulator", "gym")), str) or simulator not in env_types:
        raise SetupError(f"{key}.simulator: {entry['simulator']!r} is not one of {', '.join(env_types)}")
    merged = {**shared, **entry, "simulator": simulator}
    if isinstance(entry.get("environment"), dict):
        merged["environment"] = {**shared.get("environment", {}), **entry["environment"]}
    return _validate(env_types[simulator], merged, folder, key)


def _validate(model: type[_M], data: Any, folder: Path, *where: str) -> _M:
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            location = [str(part) for part in detail["loc"]]
            cause = str(detail["ctx"]["error"] if detail["type"] == "value_error" else detail["msg"])
            if detail["type"] == "extra_forbidden":
                cause = _unknown_key(model, *location)
            elif detail["type"] == "missing":
                cause = "this key is required"
            problems.append(f"{'.'.join([*where, *location])}: {cause}")
        raise SetupError("\n".join(problems)) from None


def _unknown_key(model: type[BaseModel], *location: str) -> str:
    *tables, key = location
    for table in tables:
        if field := model.model_fields.get(table):  # Else it is an index in a list, or a key of a dict.
            model = _model_in(field.annotation) or model
    homes = [place for place, other in _PLACES.items() if key in other.model_fields and other is not model]
    if homes:
        return f"unknown key here; it belongs in {' or '.join(homes)}"
    near = difflib.get_close_matches(key.lower(), model.model_fields, n=1)
    return f"unknown key; did you mean {near[0]!r}?" if near else "unknown key"


def _model_in(annotation: Any) -> Any:
    if hasattr(annotation, "model_fields"):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
