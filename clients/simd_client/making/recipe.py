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
from simd_client.making import arguments, callables, options, tables
from simd_client.making.callables import Code, Context
from simd_client.making.ray_options import RAY_KEYWORDS, parse_ray_options
from simd_client.making.settings import script
from simd_client.making.settings.collect import collect
from simd_client.making.tables import Table


class Member(NamedTuple):
    env: str
    kwargs: dict[str, Any]
    factory: Code | None
    table: Table | None = None


@dataclass
class Recipe:
    env: str
    addresses: tuple[str, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    prefer_rgb_array: bool = False
    """The render mode, unless the kwargs or the config name one, or the env takes none."""
    limits: dict[str, Any] = field(default_factory=dict)
    sealed_token: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    grpc_address: str | None = None
    transport: str = "auto"
    on_crash: str = "raise"
    ray_options: dict[str, Any] = field(default_factory=dict)
    wire_compression: str = "auto"
    unaddressed: bool = False
    """No daemon was named, so `addresses` holds the default one, and the program's own may stand in for it."""
    factory: Code | None = None
    """With its arguments. `env` is then only a label."""
    wrappers: Code | None = None
    each: tuple[Member, ...] = ()
    """One for each env of a vector env, unless all are alike."""
    optional_kwargs: tuple[str, ...] = ()
    """Those that may be meant for simd or for the env, which gets them only if it takes them."""
    observation_mode: Any = "same"
    trust_daemon: bool = False
    send_variables: tuple[str, ...] = ()
    env_output: str = "auto"
    table: Table | None = None
    """The env's settings, in place of the config's. `env` is then only a label."""
    earlier_files: str = "overwrite"
    """Instances that go on with a run "keep" its logs, and one that only tries a replay must "leave" them alone."""
    settings: dict[str, Any] | None = field(default=None, repr=False)
    """What this program had set up in its own process, for the workers of its callables."""

    @classmethod
    def from_keywords(
        cls, env: Any, keywords: dict[str, Any], count: int | None = None, may_run_script: bool = False
    ) -> Recipe:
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
        )
        for name, choices in options.CHOICES.items():
            setattr(recipe, name, options.parse_choice(name, rest.pop(name, choices[0])))
        for name in options.FOR_THE_DAEMON:
            value = rest.pop(name, None)
            if value is not None:
                recipe.limits[name] = options.parse_for_the_daemon(name, value)
        # Without Ray they do nothing, so that SIMD_ADDRESS alone can move a trainer on and off a cluster.
        recipe.ray_options = parse_ray_options({name: rest.pop(name, None) for name in RAY_KEYWORDS})
        recipe.trust_daemon = options.parse_trust(rest.pop("trust_daemon", False))
        recipe.send_variables = options.parse_variables(rest.pop("send_variables", ()))
        recipe._take_envs(env, rest, count)
        script.note_env()
        if recipe.factory or any(member.factory for member in recipe.each):
            recipe.settings = collect(may_run_script)
        return recipe

    def _take_envs(self, env: Any, rest: dict[str, Any], count: int | None) -> None:
        given, context = rest.pop("kwargs", None) or {}, functools.lru_cache(Context.of_this_program)
        shadowed = {} if isinstance(given, (list, tuple)) else given
        each = [_take_table(one, own, {*rest, *shadowed}) for one, own in _members(env, given, count)]
        is_named = any(isinstance(one, str) for one, _, _ in each)
        # Envs could take these two names before simd did, so their values say whose they are.
        wrappers, mode = rest.get("wrappers"), rest.get("observation_mode")
        is_list = isinstance(wrappers, (list, tuple))
        if callable(wrappers) and is_named:
            raise TypeError("wrappers takes a list of callables, such as [lambda env: TimeLimit(env, 100)]")
        if isinstance(wrappers, Code):
            self.wrappers = rest.pop("wrappers")
        elif is_list and wrappers and all(map(callable, wrappers)):
            self.wrappers = Code.of_wrappers(rest.pop("wrappers"), context())
        doubtful = ["wrappers"] if "wrappers" in rest and (wrappers is None or (is_list and not wrappers)) else []
        if count is not None and options.is_observation_mode(mode):
            self.observation_mode = mode
            doubtful += ["observation_mode"] if isinstance(mode, str) else []
            rest = {name: value for name, value in rest.items() if name != "observation_mode" or name in doubtful}
        self.optional_kwargs = tuple(doubtful) if is_named else ()
        pickled: dict[tuple[int, int], Code] = {}
        members = []
        for one, own, table in each:
            if isinstance(one, str):
                members.append(Member(one, dict(own), None, table))
            elif isinstance(one, Code):
                members.append(Member(callables.NAME, dict(own), one, table))
            else:
                if (key := (id(one), id(own))) not in pickled:
                    kwargs = {name: value for name, value in rest.items() if name not in doubtful}
                    pickled[key] = Code.of_factory(one, {**kwargs, **shadowed, **own}, context())
                members.append(Member(callables.NAME, {}, pickled[key], table))
        if pickled and is_named:  # The callables have theirs inside.
            members = [m if m.factory else m._replace(kwargs={**rest, **shadowed, **m.kwargs}) for m in members]
        self.kwargs = {} if pickled else {**rest, **shadowed}
        self.env = ", ".join(dict.fromkeys(member.env for member in members))
        if len(members) == 1:
            _, own, self.factory, self.table = members[0]
            self.kwargs = {**self.kwargs, **own}
        else:
            self.each = tuple(members)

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
        taken = options.ALL | {"wrappers"} if self.wrappers else options.ALL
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
        return all(member.factory for member in self.each) if self.each else self.factory is not None

    @property
    def code(self) -> Code | None:
        """Any of the pickles that it holds."""
        return self.factory or self.wrappers or next((member.factory for member in self.each if member.factory), None)

    def of(self, row: int) -> Recipe:
        """That of one env alone."""
        if not self.each:
            return self
        env, kwargs, factory, table = self.each[row]
        return replace(self, env=env, kwargs={**self.kwargs, **kwargs}, factory=factory, table=table, each=())

    @property
    def source(self) -> Any:
        """What `make` takes for this env."""
        if self.table is None:
            return self.factory or self.env
        return Table.of({**self.table, **({"factory": self.factory} if self.factory else {})}, self.table.folder)

    def by_name(self, count: int) -> list[tuple[Recipe, list[int]]]:
        """For each name or table, since a daemon takes one at a time: a recipe, and the envs that have it."""
        rows: dict[str, list[int]] = {}
        for row, member in enumerate(self.each):
            rows.setdefault(repr((member.env, member.table)), []).append(row)
        if len(rows) <= 1 and not (self.each and self.each[0].table is not None):
            return [(self, list(range(count)))]
        firsts = ((self.each[own[0]], own) for own in rows.values())
        return [(replace(self, env=one.env, table=one.table, kwargs=dict(self.kwargs)), own) for one, own in firsts]

    def declared(self, limit: str) -> int:
        """The "memory" or "vram" that its keywords or its table ask for each instance."""
        try:
            return int(options.FOR_THE_DAEMON[limit]({**(self.table or {}), **self.limits}.get(limit, 0)))
        except ValueError:  # The daemon will say what is wrong with it.
            return 0

    def spawn_request(self, count: int, rows: Sequence[int] = ()) -> dict[str, Any]:
        """`rows` says which of the envs, if they differ. They must have one name."""
        members = [self.each[row] for row in rows if self.each]
        varying = {name for member in members for name in member.kwargs}
        shared = {name: value for name, value in self.kwargs.items() if name not in varying}
        request = {"env": self.env, "count": count, **arguments.for_request(shared), **self.limits}
        if self.table is not None:
            request["table"] = self.table.request()
        if self.prefer_rgb_array:
            request["prefer_rgb_array"] = True
        if self.earlier_files != "overwrite":
            request["earlier_files"] = self.earlier_files
        if self.optional_kwargs:
            request["optional_kwargs"] = list(self.optional_kwargs)
        given = [member.factory for member in members] or [self.factory]
        factories = {code: index for index, code in enumerate(dict.fromkeys(filter(None, given)))}
        if varying or len(factories) > 1:
            defaults = {name: value for name, value in self.kwargs.items() if name in varying}
            request["each"] = [
                {**arguments.for_request({**defaults, **kwargs}), "factory": factories[factory] if factory else 0}
                for _, kwargs, factory, _ in members
            ]
        if code := next(iter(factories), self.wrappers):
            wrappers = self.wrappers and self.wrappers.text
            request["code"] = {**code.context.request(), "factories": [f.text for f in factories], "wrappers": wrappers}
        return request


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
