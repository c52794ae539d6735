"""Keeps the values of a table's `environment` out of saved data, since they may be secrets."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping
from typing import Any, Callable

from simd_client.errors import ReplayFailed
from simd_client.making.tables import Table

_PLACEHOLDER = re.compile(r"\{(port|instance)\.\w+\}")
_tickets: dict[str, str] = {}
"""A random text for each value that this program has withheld, by which it finds the value when it loads the data."""


def withheld(table: Table) -> dict[str, Any]:
    def withhold(_: str, value: Any) -> Any:
        is_public = _PLACEHOLDER.fullmatch(str(value))
        return value if is_public else {"withheld": _tickets.setdefault(str(value), secrets.token_hex(8))}

    return _with_values(table, withhold)


def filled_in(table: Table, given: Mapping[str, str]) -> Table:
    def fill_in(name: str, value: Any) -> Any:
        if name in given or not isinstance(value, dict):  # Formats up to 3 hold the value.
            return given.get(name, value)
        found = next((own for own, ticket in _tickets.items() if ticket == value["withheld"]), os.environ.get(name))
        if found is None:
            raise ReplayFailed(
                f"the saved env needs the variable {name}, whose value is not saved. Set it in this program's "
                f"environment, or pass environment={{{name!r}: ...}} to load()."
            )
        return found

    return Table.of(_with_values(table, fill_in), table.folder, table.path)


def _with_values(table: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Also in the table of each of its programs."""
    changed = dict(table)
    if isinstance(table.get("environment"), dict):
        changed["environment"] = {name: change(name, value) for name, value in table["environment"].items()}
    if isinstance(table.get("processes"), list):
        changed["processes"] = [_with_values(program, change) for program in table["processes"]]
    return changed
