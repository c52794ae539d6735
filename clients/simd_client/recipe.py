"""Everything needed to make an env again. It is plain data, so it can be pickled and forked."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

from simd_client.daemons import tokens
from simd_client.daemons.address import list_addresses, names_ray
from simd_client.daemons.host import Host
from simd_client.ray_options import RAY_KEYWORDS, parse_ray_options
from simd_client.units import parse_duration, parse_size
from simd_client.wire.packing import pack

_DURATIONS = ("wait", "start_timeout", "reset_timeout", "step_timeout")
_SIZES = ("memory", "memory_limit", "recycle_above", "vram", "vram_limit")
_LIMITS = (*_DURATIONS, *_SIZES, "gpu", "recycle_after_episodes")
_CHOICES = {"transport": ("auto", "grpc", "local"), "on_crash": ("raise", "truncate")}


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
        )
        for name, choices in _CHOICES.items():
            choice = rest.pop(name, choices[0])
            if choice not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {choice!r}")
            setattr(recipe, name, choice)
        for name in _LIMITS:
            value = rest.pop(name, None)
            if value is not None:
                recipe.limits[name] = _parse_limit(name, value)
        # Without Ray they do nothing, so that SIMD_ADDRESS alone can move a trainer on and off a cluster.
        recipe.ray_options = parse_ray_options({name: rest.pop(name, None) for name in RAY_KEYWORDS})
        shadowed = rest.pop("kwargs", None) or {}
        recipe.kwargs = {**rest, **shadowed}
        return recipe

    def keywords(self) -> dict[str, Any]:
        """The arguments with which `make` builds this recipe. They hold no usable token."""
        own = {
            "address": ",".join(self.addresses),
            "token": self.sealed_token,
            "ca_file": self.ca_file,
            "grpc_address": self.grpc_address,
            "transport": self.transport,
            "on_crash": self.on_crash,
        }
        reserved = {*own, *_LIMITS, *RAY_KEYWORDS, "kwargs"}
        own["kwargs"] = {name: value for name, value in self.kwargs.items() if name in reserved} or None  # type: ignore[assignment]
        plain = {name: value for name, value in self.kwargs.items() if name not in reserved}
        given = {name: value for name, value in own.items() if value is not None}
        return {**plain, **self.limits, **self.ray_options, **given}

    @property
    def uses_ray(self) -> bool:
        return names_ray(self.addresses[0])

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


def _parse_limit(name: str, value: Any) -> Any:
    try:
        return parse_duration(value) if name in _DURATIONS else parse_size(value) if name in _SIZES else value
    except ValueError as error:
        raise ValueError(f"{name}: {error}. If it is meant for the env, pass kwargs={{{name!r}: ...}}.") from None


def _survives_json(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind is list:
        return depth < 8 and all(_survives_json(item, depth + 1) for item in value)
    if kind is dict:
        return depth < 8 and all(type(k) is str and _survives_json(v, depth + 1) for k, v in value.items())
    if kind is float:
        return math.isfinite(value)
    return value is None or kind is bool or (kind is int and abs(value) < 2**53) or (kind is str and value.isascii())
