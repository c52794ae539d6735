"""Everything needed to make an env again. It can be pickled and forked."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from simd_client.daemons import tokens
from simd_client.daemons.address import is_unset, list_addresses, names_ray
from simd_client.daemons.host import Host
from simd_client.making import callables, options, tables
from simd_client.making.batch_plan import BatchPlan
from simd_client.making.callables import Code, Context
from simd_client.making.settings.snapshot import Snapshot
from simd_client.making.tables import Table
from simd_client.wire.objects import Permission


class Member(NamedTuple):
    """One env's own part of a recipe."""

    env: str
    """Only a label, if there is a factory or a table."""
    kwargs: dict[str, Any]
    factory: Code | None = None
    """With its arguments."""
    table: Table | None = None
    """The env's settings, in place of the config's."""


@dataclass
class Recipe:
    env: str
    addresses: tuple[str, ...]
    members: tuple[Member, ...] = ()
    """One for each env, or one for all."""
    prefer_rgb_array: bool = False
    """The render mode, unless the kwargs or the config name one, or the env takes none."""
    limits: dict[str, Any] = field(default_factory=dict)
    taken: tuple[str, ...] = ()
    """The limits that the user gave as keywords. An env that has an argument of such a name refuses them."""
    sealed_token: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    grpc_address: str | None = None
    transport: str = "auto"
    on_crash: str = "raise"
    ray_options: dict[str, Any] = field(default_factory=dict)
    wire_compression: str = "auto"
    unaddressed: bool = False
    """No daemon was named, so `addresses` holds the default one, and the program's own may stand in for it."""
    wrappers: Code | None = None
    observation_mode: Any = "same"
    trust_daemon: bool = False
    send_variables: tuple[str, ...] = ()
    env_output: str = "auto"
    earlier_files: str = "overwrite"
    """Instances that go on with a run "keep" its logs, and one that only tries a replay must "leave" them alone."""
    snapshot: Snapshot = field(default_factory=Snapshot, repr=False, compare=False)
    is_beside_named_envs: bool = False
    """It is a part of a vector env that also has named envs, so no objects cross whole."""
    batch: BatchPlan | None = None
    """For a batched simulator, whose instances each hold many envs."""

    def __post_init__(self) -> None:
        self.members = self.members or (Member(self.env, {}),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"snapshot": Snapshot(state.pop("settings", None)), **state})
        if "members" not in state:  # As releases pickled it.
            kwargs, factory, each = (vars(self).pop(name, None) for name in ("kwargs", "factory", "each"))
            members = each or [Member(self.env, {}, factory)]
            self.members = tuple(one._replace(kwargs={**kwargs, **one.kwargs}) for one in members)
        self.drop_kwargs(vars(self).pop("optional_kwargs", ()))

    @classmethod
    def from_keywords(cls, env: Any, keywords: dict[str, Any], count: int | None = None) -> Recipe:
        """Takes simd's own keywords out; the rest are the env's. A vector env gives its `count`."""
        rest = dict(keywords)
        token, ca_file = rest.pop("token", None), rest.pop("ca_file", None)
        recipe = cls(
            "",
            list_addresses(rest.pop("address", None)),
            sealed_token=tokens.seal(token) if token else None,
            ca_file=os.fspath(ca_file) if ca_file else None,
            grpc_address=rest.pop("grpc_address", None),
            unaddressed=is_unset(keywords.get("address")) and not keywords.get("grpc_address"),
            **options.take(rest),
        )
        recipe._take_envs(env, rest, count)
        return recipe

    def _take_envs(self, env: Any, rest: dict[str, Any], count: int | None) -> None:
        given, context = rest.pop("kwargs", None) or {}, functools.lru_cache(Context.of_this_program)
        shadowed = {} if isinstance(given, (list, tuple)) else given
        each = [_take_table(one, own, {*rest, *shadowed}) for one, own in _members(env, given, count)]
        # Envs such as RLBench's take these two names too, so their values say whose they are.
        wrappers, mode = rest.get("wrappers"), rest.get("observation_mode")
        if callable(wrappers) and any(isinstance(one, str) for one, _, _ in each):
            raise TypeError("wrappers takes a list of callables, such as [lambda env: TimeLimit(env, 100)]")
        if wrappers is None or isinstance(wrappers, Code):
            self.wrappers = rest.pop("wrappers", None)
        elif isinstance(wrappers, (list, tuple)) and all(map(callable, wrappers)) and rest.pop("wrappers"):
            self.wrappers = Code.of_wrappers(wrappers, Context.of_this_program(with_specs=False))
        if count is not None and options.is_observation_mode(mode):
            self.observation_mode = rest.pop("observation_mode")
        pickled: dict[tuple[int, int], Code] = {}
        members = []
        for one, own, table in each:
            if isinstance(one, str):
                members.append(Member(one, {**rest, **shadowed, **own}, None, table))
            elif isinstance(one, Code):
                members.append(Member(callables.NAME, {**rest, **shadowed, **own}, one, table))
            else:
                if (key := (id(one), id(own))) not in pickled:
                    pickled[key] = Code.of_factory(one, {**rest, **shadowed, **own}, context())
                members.append(Member(callables.NAME, {}, pickled[key], table))
        self.env, self.members = ", ".join(dict.fromkeys(member.env for member in members)), tuple(members)

    @property
    def kwargs(self) -> dict[str, Any]:
        """Those that all its envs share."""
        return _shared_kwargs(self.members)

    @property
    def table(self) -> Table | None:
        """For a recipe of one name or table, as `by_name` gives."""
        return self.members[0].table

    def add_kwargs(self, kwargs: dict[str, Any]) -> None:
        self.members = tuple(one._replace(kwargs={**one.kwargs, **kwargs}) for one in self.members)

    def drop_kwargs(self, names: Sequence[str]) -> None:
        """Stored data may hold some of simd's own keywords among the env's, and then lists them."""
        self.members = tuple(
            one._replace(kwargs={k: v for k, v in one.kwargs.items() if k not in names}) for one in self.members
        )

    def keywords(self) -> dict[str, Any]:
        """The arguments with which `make` builds this recipe. They hold no usable token."""
        own = {
            "address": None if self.unaddressed else ",".join(self.addresses),
            "token": self.sealed_token,
            "ca_file": self.ca_file,
            "grpc_address": self.grpc_address,
            **{name: getattr(self, name) for name in options.CHOICES},
            **{name: getattr(self, name) or None for name in (*options.FOR_CALLABLES, "wrappers")},
        }
        taken = options.ALL | {"wrappers"}
        own["kwargs"] = {name: value for name, value in self.kwargs.items() if name in taken} or None
        plain = {name: value for name, value in self.kwargs.items() if name not in taken}
        given = {name: value for name, value in own.items() if value is not None}
        return {**plain, **self.limits, **self.ray_options, **given}

    @property
    def uses_ray(self) -> bool:
        return names_ray(self.addresses[0])

    @property
    def replays(self) -> bool:
        return self.on_crash in ("replay", "replay_or_truncate")

    @property
    def truncates(self) -> bool:
        return self.on_crash in ("truncate", "replay_or_truncate")

    @property
    def shows_output(self) -> bool:
        return self.env_output == "show" or (self.env_output == "auto" and self.is_callable)

    def host(self, address: str) -> Host:
        return Host(address, self.sealed_token, self.ca_file, self.grpc_address)

    @property
    def is_callable(self) -> bool:
        """Every env is given as one."""
        return all(member.factory for member in self.members) and not self.is_beside_named_envs

    @property
    def code(self) -> Code | None:
        """Any of the pickles that it holds, and a factory if there is one."""
        return next((member.factory for member in self.members if member.factory), self.wrappers)

    def note_specs(self, ids: list[str] | None) -> None:
        """A worker has used these of the registry that went with the callables. None if it does not say."""
        for code in {self.wrappers, *(member.factory for member in self.members)}:
            if code and ids is not None:
                code.context.note_used(ids)

    def of(self, row: int) -> Recipe:
        """That of one env alone."""
        member = self.members[row % len(self.members)]
        return replace(self, env=member.env, members=(member,))

    @property
    def source(self) -> Any:
        """What `make` takes for its first env."""
        env, _, factory, table = self.members[0]
        if table is None:
            return factory or env
        return Table.of({**table, **({"factory": factory} if factory else {})}, table.folder, table.path)

    def by_name(self, count: int) -> list[tuple[Recipe, list[int]]]:
        """For each name or table, since a daemon takes one at a time: a recipe, and the envs that have it."""
        names = [repr((member.env, member.table)) for member in self.members]
        if len(set(names)) == 1:
            return [(self, list(range(count)))]
        found = []
        for name in dict.fromkeys(names):
            first = self.members[names.index(name)]  # It holds the places of the others' envs.
            members = tuple(member if own == name else first for own, member in zip(names, self.members))
            rows = [row for row, own in enumerate(names) if own == name]
            found.append(
                (replace(self, env=first.env, members=members, is_beside_named_envs=not self.is_callable), rows)
            )
        return found

    def declared(self, limit: str) -> int:
        """The "memory" or "vram" that its keywords or its table ask for each instance."""
        try:
            return int(options.FOR_THE_DAEMON[limit]({**(self.table or {}), **self.limits}.get(limit, 0)))
        except ValueError:  # The daemon will say what is wrong with it.
            return 0

    def spawn_request(self, count: int, rows: Sequence[int] = ()) -> dict[str, Any]:
        """`rows` says which of the envs, if they differ. They must have one name."""
        members = [self.members[row] for row in rows if len(self.members) > 1] or self.members[:1]
        shared, permission = _shared_kwargs(members), Permission(dump=self.is_callable)
        request = {"env": self.env, "count": count, **tables.kwargs_for_request(shared, permission), **self.limits}
        if self.table is not None:
            request["table"] = self.table.request()
        if self.batch:
            request["batch"] = self.batch.request(rows or range(count))
        if self.taken and self.earlier_files == "overwrite":
            request["taken"] = list(self.taken)
        request.update(prefer_rgb_array=self.prefer_rgb_array, earlier_files=self.earlier_files)
        factories = {code: index for index, code in enumerate(dict.fromkeys(m.factory for m in members if m.factory))}
        own = [{name: value for name, value in member.kwargs.items() if name not in shared} for member in members]
        if any(own) or len(factories) > 1:
            request["each"] = [
                {**tables.kwargs_for_request(kwargs, permission), "factory": factories[factory] if factory else 0}
                for kwargs, (_, _, factory, _) in zip(own, members)
            ]
        if code := next(iter(factories), self.wrappers):
            wrappers = self.wrappers and self.wrappers.text
            request["code"] = {
                **code.context.request(with_specs=bool(factories)),
                "factories": [f.text for f in factories],
                "wrappers": wrappers,
            }
        return request


def _shared_kwargs(members: Sequence[Member]) -> dict[str, Any]:
    first, absent = members[0].kwargs, object()
    return {name: first[name] for name in first if all(m.kwargs.get(name, absent) is first[name] for m in members)}


def _members(env: Any, own_kwargs: Any, count: int | None) -> list[tuple[Any, dict[str, Any]]]:
    """Each env with the keywords that are its alone; only one pair, if all are alike."""
    lists = {name: value for name, value in (("envs", env), ("kwargs", own_kwargs)) if isinstance(value, (list, tuple))}
    for name, value in lists.items():
        if count is None:
            raise TypeError(f"only a vector env takes a list of {name}")
        if len(value) != count:
            raise ValueError(f"a list of {len(value)} {name} was given for {count} envs")
    size = len(next(iter(lists.values()), [env]))
    members = list(zip(lists.get("envs", [env] * size), lists.get("kwargs", [{}] * size)))
    for one, kwargs in members:
        if not (isinstance(one, (str, Code, Mapping)) or callable(one)):
            raise TypeError(
                "an env is named by a Gymnasium id or a name from the daemon's config, or is given as a table or as "
                f"a callable that returns it, such as `lambda: MyEnv()`; not as a {type(one)}"
            )
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"a list for kwargs holds a dict for each env, not a {type(kwargs).__name__}")
    return members


def _take_table(env: Any, own: dict[str, Any], shared: set[str]) -> tuple[Any, dict[str, Any], Table | None]:
    """An env's name or callable, its own keywords, and its table if it is given as one."""
    if not isinstance(env, Mapping):
        return env, own, None
    env, exact, table = tables.split(env, {*shared, *own})
    return env, {**exact, **own} if exact else own, table
