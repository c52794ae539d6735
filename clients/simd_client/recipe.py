"""Everything needed to make an env again. It is plain data, so it can be pickled and forked."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

from simd_client import options
from simd_client.daemons import tokens
from simd_client.daemons.address import is_unset, list_addresses, names_ray
from simd_client.daemons.host import Host
from simd_client.ray_options import RAY_KEYWORDS, parse_ray_options
from simd_client.wire.packing import pack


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

    @classmethod
    def from_keywords(cls, env: str, keywords: dict[str, Any]) -> Recipe:
        """Takes simd's own keywords out; the rest are the env's."""
        if not isinstance(env, str):
            raise TypeError(
                f"an env is named by a Gymnasium id or a name from the daemon's config, not by a {type(env)}"
            )
        rest = dict(keywords)
        token, ca_file = rest.pop("token", None), rest.pop("ca_file", None)
        recipe = cls(
            env,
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
        shadowed = rest.pop("kwargs", None) or {}
        recipe.kwargs = {**rest, **shadowed}
        return recipe

    def keywords(self) -> dict[str, Any]:
        """The arguments with which `make` builds this recipe. They hold no usable token."""
        own = {
            "address": None if self.unaddressed else ",".join(self.addresses),
            "token": self.sealed_token,
            "ca_file": self.ca_file,
            "grpc_address": self.grpc_address,
            **{name: getattr(self, name) for name in options.CHOICES},
        }
        own["kwargs"] = {name: value for name, value in self.kwargs.items() if name in options.ALL} or None
        plain = {name: value for name, value in self.kwargs.items() if name not in options.ALL}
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

    def host(self, address: str) -> Host:
        return Host(address, self.sealed_token, self.ca_file, self.grpc_address)

    def spawn_request(self, count: int) -> dict[str, Any]:
        request = {"env": self.env, "count": count, "kwargs": {}, "packed_kwargs": {}, **self.limits}
        if self.prefer_rgb_array:
            request["prefer_rgb_array"] = True
        for name, value in self.kwargs.items():
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            if _survives_json(value):
                request["kwargs"][name] = value
                continue
            try:
                request["packed_kwargs"][name] = pack(value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"keyword {name!r}: {error}") from None
        return request


def _survives_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is list:
        return depth < 8 and all(_survives_json(item, depth + 1) for item in value)
    if kind is dict:
        return depth < 8 and all(type(k) is str and _survives_json(v, depth + 1) for k, v in value.items())
    if kind is float:
        return math.isfinite(value)
    return value is None or kind is bool or (kind is int and abs(value) < 2**53) or (kind is str and value.isascii())
