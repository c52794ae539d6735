"""Hands each reset's seed to WorldInfo.randomSeed, from which sensor noise and physics draw."""

from __future__ import annotations

import functools
import zlib
from typing import Any, Callable

from simd.worker.notices import warn_trainer

_SEEDS = 2**31


def seed_world_at_resets(env: Any, robot: Callable[[], Any]) -> None:
    reset = env.reset

    @functools.wraps(reset)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        seed = kwargs.get("seed")
        number: Any = _following_seed(env) if seed is None else seed
        if hasattr(number, "__index__") and (field := _seed_field(robot())) is not None:
            field.setSFInt32(int(number) % _SEEDS)
        elif seed is not None:
            _warn_once()
        return reset(*args, **kwargs)

    vars(env)["reset"] = seeded  # A wrapper would show among the env's layers.


@functools.lru_cache(maxsize=None)
def _warn_once() -> None:
    warn_trainer("The seed does not reach Webots' sensor noise or physics, because the env has no Supervisor.")


def _following_seed(env: Any) -> int | None:
    """Webots starts its noise over at each reset. This follows the env's own generator, and draws nothing from it."""
    generator = getattr(getattr(env.unwrapped, "_np_random", None), "bit_generator", None)
    return zlib.crc32(repr(generator.state).encode()) if generator else None


def _seed_field(robot: Any) -> Any:
    if not (hasattr(robot, "getRoot") and robot.getSupervisor()):
        return None
    # Webots keeps WorldInfo first, and adds one to a world that lacks it.
    return robot.getRoot().getField("children").getMFNode(0).getField("randomSeed")
