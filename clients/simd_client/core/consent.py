"""Saved data run no code that they name, unless the user consents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from simd_client.core.saving import Saved
from simd_client.errors import ReplayFailed
from simd_client.placement import own_ids
from simd_client.wire import ops

# An env's own methods are its interface. Through these names a path leads on to any function, or to any file.
_WAYS_OUT = frozenset(
    {"spec", "_cached_spec", "env_spec", "entry_point", "gi_frame", "cr_frame", "tb_frame", "ctypes", "tofile", "dump"}
)


def require_plain(saved: Saved) -> None:
    """Raises unless the data are safe without consent. Their Gymnasium specs then name only this program's code."""
    for what in _code_in(saved):
        raise ReplayFailed(
            f"the saved data {what}, so loading them runs code as you. If you trust where they came from, pass "
            "allow_pickle=True to load(), or --allow-pickle to `simd replay`."
        )


def _code_in(saved: Saved) -> Iterator[str]:
    if "context" in saved.extras:
        yield "hold a pickled callable"
    if any(table and table.runs_code for table in saved.tables()):
        yield "hold a table that may name a function or a program"
    for name, kwargs in saved.all_kwargs():
        if own_ids.KEYWORD in kwargs and not _use_own_spec(name, kwargs):
            yield "name the entry point of an id that this program has not registered"
    for index in range(len(saved.journals)):
        for entry in saved.entries(index):
            if entry.op in (ops.SET, ops.CALL) and not _WAYS_OUT.isdisjoint(entry.path.split(".")[: _depth(entry.op)]):
                yield f"reach beyond the env, through {entry.path[:80]!r}"


def _depth(op: int) -> int | None:
    """A write's last name is only given a value."""
    return -1 if op == ops.SET else None


def _use_own_spec(name: str, kwargs: dict[str, Any]) -> bool:
    """Keeps the saved spec's settings, but takes where its code is from this program's registry."""
    told = kwargs[own_ids.KEYWORD]
    spec = own_ids.original(str(told.get("id"))) if isinstance(told, dict) else None
    own = ((spec and own_ids.keywords_for(spec)) or {}).get(own_ids.KEYWORD)
    if own and own["entry_point"] == told.get("entry_point") and told.keys() <= own.keys():
        told["folder"] = own["folder"]
        return True
    if ":" in name:  # Importing that module registers it.
        del kwargs[own_ids.KEYWORD]
        return True
    return False
