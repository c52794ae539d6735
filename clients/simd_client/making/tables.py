"""An env's kwargs, and the table that may stand in place of its name, as a spawn request holds them."""

from __future__ import annotations

import json
import math
import os
import pathlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from simd_client.daemons.trainer import own_folders, working_folder
from simd_client.making import callables
from simd_client.wire.encoding import to_base64
from simd_client.wire.limits import MAX_DEPTH
from simd_client.wire.objects import Permission

_NAMING_KEYS = ("id", "factory", "task", "world", "simulator")
# With a number or a flag, any key names nothing to run. With anything else these do not, beyond what an id does.
_PLAIN_KEYS = re.compile(
    r"id|kwargs|pixels|render_quality|gl|gpu|envs_per_process|autoreset_mode|memory|vram|recycle_above"
    r"|\w+_(space|limit|timeout)"
)


class Table(dict):  # type: ignore[type-arg]
    """What `[envs.NAME]` would hold. It is plain data, but for the `factory` of one that stands in a Gymnasium spec."""

    folder = ""
    """What its paths are relative to."""
    path: Sequence[str] = ()
    """The import folders of the program that gave it, for another that loads it."""

    @classmethod
    def of(cls, keys: Mapping[str, Any], folder: str, path: Sequence[str] = ()) -> Table:
        table = cls(keys)
        table.folder, table.path = folder, path
        return table

    @property
    def label(self) -> str:
        """What messages and operators call an env of it."""
        name = next((self[key] for key in _NAMING_KEYS if self.get(key) and isinstance(self[key], str)), "table")
        name = os.path.basename(name) if name == self.get("world") else name
        return "".join(filter(str.isprintable, name))[:200] or "table"

    @property
    def runs_code(self) -> bool:
        """Whether it may name a function, an interpreter, a command or a variable."""
        return not all(isinstance(value, (int, float)) or _PLAIN_KEYS.fullmatch(key) for key, value in self.items())

    def request(self) -> dict[str, Any]:
        given = self.path if self.runs_code else ()  # Any other is loaded without consent.
        return {"entry": dict(self), "folder": self.folder, "path": [*own_folders(), *given]}


def split(given: Mapping[str, Any], overridden: Collection[str]) -> tuple[Any, dict[str, Any], Table]:
    """Its callable or else its label, the kwargs that JSON would alter, and the rest.

    `overridden` names the kwargs that are also given as keywords, which win.
    """
    keys, factory, exact = dict(given), given.get("factory"), {}
    is_code = callable(factory) or isinstance(factory, callables.Code)
    if is_code:
        del keys["factory"]
    if isinstance(keys.get("kwargs"), Mapping):
        kwargs = {name: value for name, value in keys["kwargs"].items() if name not in overridden}
        exact = {
            name: value for name, value in kwargs.items() if not (_survives_json(value) or _has_placeholder(value))
        }
        keys["kwargs"] = {name: value for name, value in kwargs.items() if name not in exact}
    plain = {str(key): _as_json(key, value) for key, value in keys.items() if value is not None}
    table = Table.of(plain, getattr(given, "folder", "") or working_folder(), getattr(given, "path", own_folders()))
    return factory if is_code else table.label, exact, table


def _has_placeholder(value: Any, depth: int = 0) -> bool:
    """The daemon fills them in, so they go as JSON, even from a tuple."""
    if isinstance(value, (list, tuple, dict)):
        if depth >= MAX_DEPTH:
            raise ValueError(f"the table's kwargs hold themselves, or are nested more than {MAX_DEPTH} levels deep")
        return any(_has_placeholder(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and ("{port." in value or "{instance." in value)


def _as_json(key: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_as_plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        advice = " Pass callables as the keyword wrappers=[...]." if key == "wrappers" else ""
        raise TypeError(f"the table's {key} holds something that a config file cannot: {error}.{advice}") from None


def _as_plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "sample") and hasattr(value, "contains"):
        return {"encoded": to_base64(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def kwargs_for_request(kwargs: dict[str, Any], permission: Permission) -> dict[str, Any]:
    """As JSON where that keeps them as they are, and else encoded."""
    plain, packed = {}, {}
    for name, value in kwargs.items():
        if isinstance(value, os.PathLike) and not isinstance(value, pathlib.PurePath):
            value = os.fspath(value)
        if _survives_json(value):
            plain[name] = value
            continue
        try:
            packed[name] = to_base64(value, False, permission)
        except (TypeError, ValueError) as error:
            raise type(error)(f"keyword {name!r}: {error}") from None
    return {"kwargs": plain, "packed_kwargs": packed}


def _survives_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is list:
        return depth < 8 and all(_survives_json(item, depth + 1) for item in value)
    if kind is dict:
        return depth < 8 and all(type(k) is str and _survives_json(v, depth + 1) for k, v in value.items())
    if kind is float:
        return math.isfinite(value)
    return value is None or kind is bool or (kind is int and abs(value) < 2**53) or (kind is str and value.isascii())
