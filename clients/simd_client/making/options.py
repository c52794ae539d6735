"""simd's own keywords, declared once. All other keywords go to the env. docs/envs.md explains each."""

from __future__ import annotations

import difflib
from typing import Any, Callable

from simd_client.making.ray_options import RAY_KEYWORDS
from simd_client.text import parse_duration, parse_size


def _as_given(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value  # JSON takes no NumPy scalar.


CHOICES = {
    "transport": ("auto", "grpc", "local"),
    "on_crash": ("raise", "truncate", "replay", "replay_or_truncate"),
    "wire_compression": ("auto", "lz4", "none"),
    "env_output": ("auto", "show", "hide"),
}
"""The client acts on these. The first is the default."""

FOR_THE_DAEMON: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("wait", "start_timeout", "reset_timeout", "step_timeout"), parse_duration),
    **dict.fromkeys(("memory", "memory_limit", "recycle_above", "vram", "vram_limit"), parse_size),
    **dict.fromkeys(("gpu", "recycle_after_episodes", "envs_per_process"), _as_given),
}
"""These go in the spawn request, each through its parser."""

CONNECTION = ("address", "token", "ca_file", "grpc_address")
FOR_CALLABLES = ("trust_daemon", "send_variables")
ALL = frozenset({*CHOICES, *FOR_THE_DAEMON, *CONNECTION, *FOR_CALLABLES, *RAY_KEYWORDS, "kwargs"})


def refuse_unknown(keywords: dict[str, Any]) -> None:
    """For a drop-in class, whose original passes no keyword on to the envs."""
    for name in keywords.keys() - ALL - {"wrappers"}:
        near = "".join(f"; did you mean {one!r}?" for one in difflib.get_close_matches(name, ALL, n=1))
        raise TypeError(f"got an unexpected keyword argument {name!r}{near}")


def parse_choice(name: str, value: Any) -> str:
    if value not in CHOICES[name]:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, CHOICES[name]))}, not {value!r}")
    return str(value)


def is_observation_mode(value: Any) -> bool:
    """In Gymnasium's sense: one of its two words, or the batch's space and a single env's."""
    if isinstance(value, tuple):
        return len(value) == 2 and all(hasattr(space, "contains") for space in value)
    return isinstance(value, str) and value in ("same", "different")


def parse_trust(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"trust_daemon must be True or False, not {value!r}")
    return value


def parse_variables(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, (list, tuple, set)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"send_variables takes a list of the names of variables, not a {type(value).__name__}")
    return tuple(names)


def parse_for_the_daemon(name: str, value: Any) -> Any:
    try:
        return FOR_THE_DAEMON[name](value)
    except ValueError as error:
        raise BadKeyword(name, str(error)) from None


class BadKeyword(ValueError):
    """Its args are the keyword and what is wrong with its value."""

    @property
    def problem(self) -> str:
        return "{}: {}".format(*self.args)

    def __str__(self) -> str:
        return f"{self.problem}. If it is meant for the env, pass kwargs={{{self.args[0]!r}: ...}}."
