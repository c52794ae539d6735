"""Looks through an env's wrappers, and through simd's adapters for other APIs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_INNER_NAMES = ("foreign_env", "env", "_env")


def layers(env: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and then the env itself."""
    while env is not getattr(env, "unwrapped", env) and "env" in vars(env):  # robosuite's core has none.
        yield env
        env = env.env
    yield env


def outermost(env: Any) -> Any:
    """Whose spaces the client sees. An old gym env's adapter has only copies of them."""
    return vars(env).get("legacy_env", env)


def unadapted(layer: Any) -> Any:
    """The old gym env that it stands for, if it is such an adapter."""
    return vars(layer).get("legacy_core", layer)


def nested_envs(env: Any) -> Iterator[Any]:
    """It, and each env that it holds, whatever they derive from. The nearest come first."""
    found = [env]
    for one in found:
        yield one
        for name, held in list(getattr(one, "__dict__", {}).items()):
            if (name in _INNER_NAMES or hasattr(type(held), "step")) and not any(held is known for known in found):
                found.append(held)


def name_of(env: Any) -> str:
    """What operators call an env that a callable made: its spec's id, or else its class."""
    core = env
    with contextlib.suppress(Exception):  # Outside Gymnasium, any of these may be missing, or be anything.
        *_, core = layers(env)
        core = vars(core).get("legacy_core", vars(core).get("foreign_env", core))
        if isinstance(core.spec.id, str) and core.spec.id:
            return str(core.spec.id)
    return type(core).__name__
