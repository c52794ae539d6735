"""Journals as bytes, for checkpoints and crash reports. docs/replay.md describes the format."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from simd_client.core import saved_file, variables
from simd_client.core.env_state import EnvState
from simd_client.core.journal import MOST_ENTRIES, Entry
from simd_client.errors import ReplayFailed
from simd_client.making.callables import Code, Context
from simd_client.making.options import FOR_THE_DAEMON
from simd_client.making.recipe import Member, Recipe
from simd_client.making.tables import Table
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Malformed, plan_for

FORMAT_VERSION = 3
_ENTRY = struct.Struct("<BBIIII")
_VIEW_FIELDS = {
    "env": {"kind"},
    "vector": {"autoreset_mode"},
    "async": {"autoreset_mode"},
    "sb3": {"reset_infos"},
    "subproc": {"reset_infos"},
}


@dataclasses.dataclass
class Saved:
    env: str
    keywords: dict[str, Any]
    """Less those that say where the daemon is, and how to be let in."""
    prefer_rgb_array: bool
    journals: list[bytes]
    states: list[tuple[bool, int | None, int]]
    """Of each env: whether its episode is over, the user's last seed, and how many were derived from it."""
    view: dict[str, Any]
    """Which kind of env it was, and that kind's own state."""
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of the recipe: its pickles, and what differs between the envs."""

    def tables(self) -> list[Table | None]:
        """One for each of `each`, or else one for all."""
        return [stored and Table.of(*stored) for stored in self.extras.get("tables", ())]

    def all_kwargs(self) -> list[tuple[str, dict[str, Any]]]:
        """Each dict of them, with the name of an env that gets it."""
        in_tables = [(str(table.get("id")), table["kwargs"]) for table in self.tables() if table and "kwargs" in table]
        each = [(env, kwargs) for env, kwargs, _ in self.extras.get("each", ())]
        return [(self.env, self.keywords["kwargs"]), *each, *in_tables]

    @classmethod
    def of(cls, recipe: Recipe, envs: Sequence[EnvState], view: dict[str, Any], last: Iterable[Entry] = ()) -> Saved:
        if len(envs) == 1:
            recipe = recipe.of(envs[0].index)
        keywords = {**recipe.limits, "on_crash": recipe.on_crash, "kwargs": _storable(recipe.kwargs)}
        journals = [_pack_entries([*env.journal.entries, *last]) for env in envs]
        states = [(env.over, env.seed, env.reseeds) for env in envs]
        return cls(recipe.env, keywords, recipe.prefer_rgb_array, journals, states, view, _extras(recipe))

    def complete(self, recipe: Recipe, environment: Mapping[str, str]) -> None:
        """Gives a recipe that was made of `env` and `keywords` the rest. What it has already stays."""
        extras = self.extras
        context = Context.from_stored(extras["context"]) if "context" in extras else None
        codes = [Code(pickled, context) for pickled in extras.get("pickles", ()) if context]
        recipe.wrappers = recipe.wrappers or (codes[extras["wrappers"]] if "wrappers" in extras else None)
        each = extras.get("each") or [(self.env, {}, extras.get("factory"))]
        tables = [None if table is None else variables.filled_in(table, environment) for table in self.tables()]
        recipe.members = tuple(
            Member(env, {**self.keywords["kwargs"], **own, **recipe.kwargs}, None if at is None else codes[at], table)
            for (env, own, at), table in zip(each, tables or [None] * len(each))
        )
        recipe.optional_kwargs += tuple(extras.get("optional_kwargs", ()))
        recipe.observation_mode, recipe.prefer_rgb_array = extras.get("observation_mode", "same"), self.prefer_rgb_array

    def only(self, index: int) -> Saved:
        """One env of a vector env, as if it had been saved alone."""
        view = self.view if self.view["kind"] == "env" else {"kind": "env"}
        one = dataclasses.replace(self, journals=[self.journals[index]], states=[self.states[index]], view=view)
        if each := self.extras.get("each"):
            own = {name: [value[index]] for name, value in self.extras.items() if name in ("each", "tables")}
            one.env, one.extras = each[index][0], {**self.extras, **own}
        return one

    def entries(self, index: int) -> list[Entry]:
        try:
            return list(_unpack_entries(self.journals[index]))
        except struct.error:
            raise ReplayFailed("the saved data is damaged: a journal is cut short") from None
        except Malformed as error:
            raise ReplayFailed(f"the saved data is damaged: {error}") from None

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value or name != "extras"}
        return saved_file.pack(FORMAT_VERSION, fields)

    @classmethod
    def from_bytes(cls, raw: bytes) -> Saved:
        fields = saved_file.unpack(raw, FORMAT_VERSION)
        with contextlib.suppress(ValueError, TypeError):
            saved = cls(**fields)
            if saved._is_well_formed():
                return saved
        raise ReplayFailed("the saved data is damaged: its fields are not those of a saved env")

    def _is_well_formed(self) -> bool:
        if list(map(type, vars(self).values())) != [str, dict, bool, list, list, dict, dict]:
            return False
        kind = self.view.get("kind")
        return (
            type(self.keywords.get("kwargs")) is dict
            # An address here would have `load` send the token to a host that the file chose.
            and self.keywords.keys() <= {*FOR_THE_DAEMON, "on_crash", "kwargs"}
            and type(kind) is str
            and kind in _VIEW_FIELDS
            and self.view.keys() >= _VIEW_FIELDS[kind]
            and ("returns" in self.view) == ("lengths" in self.view)
            and len(self.journals) == len(self.states) > 0
            and len(each := self.extras.get("each", ())) in (0, len(self.journals))
            and all(type(env) is str and type(kwargs) is dict for env, kwargs, _ in each)
            and len(tables := self.tables()) in (0, max(len(each), 1))
            and all(table is None or (isinstance(table, Table) and type(table.folder) is str) for table in tables)
            and all(type(folder) is str for table in tables if table for folder in table.path)
            and all(type(kwargs) is dict for _, kwargs in self.all_kwargs())
            and all(type(journal) is bytes for journal in self.journals)
            and all(
                isinstance(seed, (Integral, type(None))) and isinstance(reseeds, Integral)
                for _, seed, reseeds in self.states
            )
        )


def _storable(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in kwargs.items()}


def _extras(recipe: Recipe) -> dict[str, Any]:
    members, shared = recipe.members, recipe.kwargs
    codes = filter(None, (*(member.factory for member in members), recipe.wrappers))
    index: dict[Code | None, int] = {code: place for place, code in enumerate(dict.fromkeys(codes))}
    tables = [None if one is None else (variables.withheld(one), one.folder, list(one.path)) for *_, one in members]
    each = [
        (env, _storable({name: kwargs[name] for name in kwargs if name not in shared}), index.get(factory))
        for env, kwargs, factory, _ in members
    ]
    extras = {
        "context": recipe.code and recipe.code.context.to_store(),
        "pickles": [code.pickled for code in index if code] or None,
        **({"each": each} if len(each) > 1 else {"factory": each[0][2]}),
        "wrappers": index.get(recipe.wrappers),
        "tables": tables if any(tables) else None,
        "optional_kwargs": recipe.optional_kwargs or None,
    }
    mode = {} if recipe.observation_mode == "same" else {"observation_mode": recipe.observation_mode}
    return {**{name: value for name, value in extras.items() if value is not None}, **mode}


def crash_report(recipe: Recipe, env: EnvState, fatal: Sequence[Block]) -> bytes:
    """One env's journal, and after it the call that it could not get past."""
    last = [
        Entry(ops.RESET, b"", b"")
        if block.code in ops.AUTORESETTING and env.over
        else Entry(ops.STEP if block.code in ops.STEPPING else block.code, block.layout, bytes(block.data))
        for block in fatal
    ]
    return Saved.of(recipe, [env], {"kind": "env", "ends_in_fatal_call": bool(last)}, last).to_bytes()


def _pack_entries(entries: Iterable[Entry]) -> bytes:
    parts = []
    for op, layout, data, status, result_layout, digest in entries:
        fields = (layout, data, result_layout, digest)
        parts += [_ENTRY.pack(op, status, *map(len, fields)), *fields]
    return b"".join(parts)


def _unpack_entries(raw: bytes) -> Iterator[Entry]:
    position = count = 0
    while position < len(raw):
        if (count := count + 1) > MOST_ENTRIES:
            raise Malformed("a journal holds more calls than one can")
        op, status, *sizes = _ENTRY.unpack_from(raw, position)
        layout, data, result_layout, digest = struct.unpack_from(
            "{}s{}s{}s{}s".format(*sizes), raw, position + _ENTRY.size
        )
        position += _ENTRY.size + sum(sizes)
        plan_for(layout).check(data)
        plan_for(result_layout)
        yield Entry(op, layout, data, status, result_layout, digest)
