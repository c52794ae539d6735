"""Journals as bytes, for checkpoints and crash reports. docs/replay.md describes the format."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Callable

from simd_client.core import saved_file
from simd_client.core.call_log import BRIEF, CallLog, Entry, arguments_in, inflated_size
from simd_client.core.env_state import Envs, EnvState
from simd_client.core.journal import Journal, Route
from simd_client.errors import ReplayFailed, SimdError
from simd_client.making import options
from simd_client.making.callables import Code, Context
from simd_client.making.recipe import Member, Recipe
from simd_client.making.tables import Table
from simd_client.placement import own_ids
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import Malformed, plan_for

FORMAT_VERSION = 4
_ENTRY, _CHUNK = struct.Struct("<BBIIII"), struct.Struct("<QQI")
_SPECS = frozenset({"spec", "_cached_spec", "env_spec"})
_VIEW_FIELDS = {
    "env": {"kind"},
    "vector": {"autoreset_mode"},
    "async": {"autoreset_mode"},
    "sb3": {"reset_infos"},
    "subproc": {"reset_infos"},
}
_PLACEHOLDER = re.compile(r"\{(port|instance)\.\w+\}")
_tickets: dict[str, str] = {}
"""A random text for each value that this program has withheld, by which it finds the value when it loads the data."""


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
    run: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The call log with each env's routes in it, and what else the run has learned. Without it `journals` are all."""

    def tables(self) -> list[Table | None]:
        """One for each of `each`, or else one for all."""
        return [stored and Table.of(*stored) for stored in self.extras.get("tables", ())]

    def all_kwargs(self) -> list[tuple[str, dict[str, Any]]]:
        """Each dict of them, with the name of an env that gets it."""
        in_tables = [(str(table.get("id")), table["kwargs"]) for table in self.tables() if table and "kwargs" in table]
        each = [(env, kwargs) for env, kwargs, _ in self.extras.get("each", ())]
        return [(self.env, self.keywords["kwargs"]), *each, *in_tables]

    @classmethod
    def of(
        cls, recipe: Recipe, envs: Sequence[EnvState], view: dict[str, Any], calls: Iterable[Iterable[Entry]]
    ) -> Saved:
        if len(envs) == 1:
            recipe = recipe.of(envs[0].index)
        keywords = {**recipe.limits, "on_crash": recipe.on_crash, "kwargs": _storable(recipe.kwargs)}
        journals = list(map(_pack_entries, calls))
        states = [(env.over, env.seed, env.reseeds) for env in envs]
        return cls(recipe.env, keywords, recipe.prefer_rgb_array, journals, states, view, _extras(recipe))

    @classmethod
    def with_the_log(cls, recipe: Recipe, envs: Envs, view: dict[str, Any], with_history: bool) -> Saved:
        saved, routes = cls.of(recipe, envs, view, (env.journal.entries for env in envs)), []
        for journal in (env.journal if not env.loss else Journal(row=env.index) for env in envs):
            history = journal.history if with_history else None
            first, start = (_pack_entries(history.first), history.start) if history else (b"", None)
            why = "" if history else journal.why_no_history or "was not saved"
            routes.append(
                (journal.row, journal.episode_start, start, first, journal.states, journal.needs_history, why)
            )
        assert envs.log
        end = envs.log.end
        episodes = min((one[1] for one in routes if one[1] is not None), default=end)
        chunks = envs.log.to_store(min(episodes, *(end if one[2] is None else one[2] for one in routes)), episodes)
        log = b"".join([_CHUNK.pack(start, end, len(packed)) + packed for start, end, packed in chunks])
        saved.run = {"log": log, "end": envs.log.end, "routes": routes, "noise": sorted(envs.noise)}
        if recipe.truncates:  # A step that stands in for a lost one repeats the latest observation.
            latest = ((env.observed, env.index) for env in envs)
            saved.run["latest"] = [block and (block.layout, bytes(block.data_of(row))) for block, row in latest]
        return saved

    def complete(self, recipe: Recipe, environment: Mapping[str, str]) -> None:
        """Gives a recipe that was made of `env` and `keywords` the rest. What it has already stays."""
        extras = self.extras
        context = Context.from_stored(extras["context"]) if "context" in extras else None
        codes = [Code(pickled, context) for pickled in extras.get("pickles", ()) if context]
        recipe.wrappers = recipe.wrappers or (codes[extras["wrappers"]] if "wrappers" in extras else None)
        each = extras.get("each") or [(self.env, {}, extras.get("factory"))]
        tables = [None if table is None else filled_in(table, environment) for table in self.tables()]
        given = recipe.kwargs
        recipe.members = tuple(
            Member(env, {**self.keywords["kwargs"], **own}, None if at is None else codes[at], table)
            for (env, own, at), table in zip(each, tables or [None] * len(each))
        )
        recipe.drop_kwargs(extras.get("optional_kwargs", ()))
        recipe.add_kwargs(given)
        recipe.observation_mode, recipe.prefer_rgb_array = extras.get("observation_mode", "same"), self.prefer_rgb_array

    def only(self, index: int) -> Saved:
        """One env of a vector env, as if it had been saved alone."""
        view = self.view if self.view["kind"] == "env" else {"kind": "env"}
        one = dataclasses.replace(self, journals=[self.journals[index]], states=[self.states[index]], view=view)
        one.run = {**self.run, **{name: [self.run[name][index]] for name in self.run.keys() & {"routes", "latest"}}}
        if each := self.extras.get("each"):
            own = {name: [value[index]] for name, value in self.extras.items() if name in ("each", "tables")}
            one.env, one.extras = each[index][0], {**self.extras, **own}
        return one

    def open_journals(self, log: CallLog) -> list[Journal]:
        """They read that log, which must be empty."""
        with damaged():
            if "log" not in self.run:
                return [_flat_journal(_unpack_entries(raw), log, row) for row, raw in enumerate(self.journals)]
            log.load(self._chunks(), self.run["end"])
            journals = [Journal(_unpack_entries(raw), log) for raw in self.journals]
            for journal, route in zip(journals, self.run["routes"]):
                journal.row, journal.episode_start, start, first, journal.states, journal.needs_history, why = route
                journal.history = None if start is None else Route(list(_unpack_entries(first)), start)
                journal.why_no_history = why
            return journals

    def entries(self, index: int) -> Iterator[Entry]:
        """The calls that a load would try first."""
        with damaged():
            if "log" not in self.run:
                yield from _unpack_entries(self.journals[index])
                return
            journal = self.open_journals(CallLog())[index]
            for route in journal.routes()[:1]:
                yield from (entry for _, entry in journal.read(route))

    def _chunks(self) -> Iterator[tuple[int, int, bytes]]:
        raw, position = self.run.get("log", b""), 0
        while position < len(raw):
            start, end, size = _CHUNK.unpack_from(raw, position)
            position += _CHUNK.size + size
            saved_file.check_size(inflated_size(packed := raw[position - size : position]))
            yield start, end, packed

    def require_no_code(self) -> None:
        """Raises unless the data are safe without consent. Their Gymnasium specs then name only this program's code."""
        with damaged():
            what = next(self._code(), None)
        if what:
            raise ReplayFailed(
                f"the saved data {what}, so loading them runs code as you. If you trust where they came from, pass "
                "allow_pickle=True to load(), or --allow-pickle to `simd replay`."
            )

    def _code(self) -> Iterator[str]:
        if "context" in self.extras:
            yield "hold a pickled callable"
        if any(table and table.runs_code for table in self.tables()):
            yield "hold a table that may name a function or a program"
        for name, kwargs in self.all_kwargs():
            if own_ids.KEYWORD in kwargs and not _use_own_spec(name, kwargs):
                yield "name the entry point of an id that this program has not registered"
        packed = [*self.journals, *(route[3] for route in self.run.get("routes", ()))]
        asked = (block for *_, chunk in self._chunks() for block in arguments_in(chunk))
        changes = (block for block in asked if block.code in (ops.SET, ops.CALL))
        logged = (Entry(one.code, one.layout, bytes(one.data_of(row))) for one in changes for row in one.rows)
        for entry in itertools.chain(*map(_unpack_entries, packed), logged):
            if entry.op in (ops.SET, ops.CALL) and not _stays_in_the_env(entry):
                yield f"reach beyond the env, through {entry.path[:80]!r}"

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if value or name not in ("extras", "run")}
        return saved_file.pack(FORMAT_VERSION, fields)

    @classmethod
    def from_bytes(cls, raw: bytes) -> Saved:
        fields = saved_file.unpack(raw, FORMAT_VERSION)
        with contextlib.suppress(ValueError, TypeError, LookupError):
            saved = cls(**fields)
            if saved._is_well_formed():
                return saved
        raise ReplayFailed("the saved data is damaged: its fields are not those of a saved env")

    def _is_well_formed(self) -> bool:
        if list(map(type, vars(self).values())) != [str, dict, bool, list, list, dict, dict, dict]:
            return False
        kind = self.view.get("kind")
        return (
            type(self.keywords.get("kwargs")) is dict
            # An address here would have `load` send the token to a host that the file chose.
            and self.keywords.keys() <= {*options.FOR_THE_DAEMON, "on_crash", "kwargs"}
            and all(isinstance(value, (str, int, float)) for name, value in self.keywords.items() if name != "kwargs")
            and self.keywords.get("on_crash", "raise") in options.CHOICES["on_crash"]
            and type(self.view.get("spaces", "")) is str
            and self._run_is_well_formed()
            and type(kind) is str
            and kind in _VIEW_FIELDS
            and self.view.keys() >= _VIEW_FIELDS[kind]
            and ("returns" in self.view) == ("lengths" in self.view)
            and len(self.journals) == len(self.states) > 0
            and len(each := self.extras.get("each", ())) in (0, len(self.journals))
            and all(type(env) is str and type(kwargs) is dict for env, kwargs, _ in each)
            and len(tables := self.tables()) in (0, max(len(each), 1))
            and all(table is None or (isinstance(table, Table) and type(table.folder) is str) for table in tables)
            and bool(json.dumps(tables))
            and all(type(folder) is str for table in tables if table for folder in table.path)
            and all(type(kwargs) is dict for _, kwargs in self.all_kwargs())
            and all(type(journal) is bytes for journal in self.journals)
            and all(
                isinstance(over, Integral)
                and isinstance(seed, (Integral, type(None)))
                and isinstance(reseeds, Integral)
                for over, seed, reseeds in self.states
            )
        )

    def _run_is_well_formed(self) -> bool:
        run, count, position = self.run, len(self.journals), (int, type(None))
        forms: list[tuple[Any, Any]] = [((name, mark), (str, str)) for name, mark in dict(run.get("code", {})).items()]
        forms += [((path,), (str,)) for path in run.get("noise", ())]
        forms += [(latest, (bytes, bytes)) for latest in run.get("latest", ()) if latest is not None]
        if "log" in run:
            forms += [((run["log"], run["end"]), (bytes, int))]
            forms += [(route, (int, position, position, bytes, int, bool, str)) for route in run["routes"]]
        return all(len(run[name]) == count for name in run.keys() & {"routes", "latest"}) and all(
            len(values) == len(types) and all(map(isinstance, values, types)) for values, types in forms
        )


@contextlib.contextmanager
def damaged() -> Iterator[None]:
    """Around code that reads what a file holds."""
    try:
        yield
    except (struct.error, ValueError, TypeError, LookupError, AttributeError) as error:
        if isinstance(error, SimdError):
            raise
        raise ReplayFailed(f"the saved data is damaged: {error}") from None


def _flat_journal(entries: Iterable[Entry], log: CallLog, row: int) -> Journal:
    journal = Journal(log=log, row=row)
    journal.forget_history("was not saved")
    for entry in entries:
        if entry.status != ops.RAISED:
            journal.note(Entry(*entry[:3]))
        if entry.op == ops.RESTORE:
            journal.episode_start = log.end
        elif log.add_entry(row, entry):
            log.tidy()
    return journal


def _stays_in_the_env(entry: Entry) -> bool:
    """A call must be to a method of one of its layers. A write gives plain data, to anything but a spec's code."""
    owners = entry.path.split(".")[:-1]
    return {"env", "unwrapped"}.issuperset(owners) if entry.op == ops.CALL else _SPECS.isdisjoint(owners)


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


def _storable(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in kwargs.items()}


def _extras(recipe: Recipe) -> dict[str, Any]:
    members, shared = recipe.members, recipe.kwargs
    codes = filter(None, (*(member.factory for member in members), recipe.wrappers))
    index: dict[Code | None, int] = {code: place for place, code in enumerate(dict.fromkeys(codes))}
    tables = [None if one is None else (withheld(one), one.folder, list(one.path)) for *_, one in members]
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
    }
    mode = {} if recipe.observation_mode == "same" else {"observation_mode": recipe.observation_mode}
    return {**{name: value for name, value in extras.items() if value is not None}, **mode}


def crash_report(recipe: Recipe, env: EnvState, route: Route, fatal: Sequence[Block]) -> bytes:
    """One env's calls along that route, and after it the call that it could not get past."""
    last = [
        Entry(ops.RESET, b"", b"")
        if block.code in ops.AUTORESETTING and env.over
        else Entry(ops.STEP if block.code in ops.STEPPING else block.code, block.layout, bytes(block.data))
        for block in fatal
    ]
    calls = itertools.chain((entry for _, entry in env.journal.read(route)), last)
    return Saved.of(recipe, [env], {"kind": "env", "ends_in_fatal_call": bool(last)}, [calls]).to_bytes()


def _pack_entries(entries: Iterable[Entry]) -> bytes:
    packed = bytearray()
    for op, layout, data, status, result_layout, digest in entries:
        fields = (layout, data, result_layout, digest)
        packed += _ENTRY.pack(op, status, *map(len, fields)) + b"".join(fields)
    return bytes(packed)


def _unpack_entries(raw: bytes) -> Iterator[Entry]:
    position = 0
    while position < len(raw):
        op, status, *sizes = _ENTRY.unpack_from(raw, position)
        layout, data, result_layout, digest = struct.unpack_from(
            "{}s{}s{}s{}s".format(*sizes), raw, position + _ENTRY.size
        )
        position += _ENTRY.size + sum(sizes)
        plan_for(layout).check(data)
        plan_for(b"" if status & BRIEF else result_layout)
        if not 0 < op <= ops.RESTORE or not (status == 0 or ops.STEPPED <= status & ~BRIEF <= ops.RAISED):
            raise Malformed(f"a call has op {op} and status {status}")
        yield Entry(op, layout, data, status, result_layout, digest)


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
