"""A user's env as the extern controller of a Webots that is already waiting for it."""

from __future__ import annotations

import functools
import sys
import zlib
from pathlib import Path
from typing import Any

from simd.simulators.gym import adapter as gym
from simd.simulators.webots import library
from simd.worker.notices import warn_trainer


def prepare(options: dict[str, Any]) -> None:
    library.prepare(Path(options["home"], "lib/controller"))
    # Where a Webots project keeps its code, behind whatever the config lists under `path`.
    project = Path(options["world"]).parent.parent
    module = (options["factory"] or options["id"]).partition(":")[0].partition(".")[0]
    sys.path += [str(project / "controllers" / module), str(project / "controllers"), str(project)]


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    connection = library.prepare(Path(options["home"], "lib/controller"))
    env = gym.make(options, kwargs)
    _seed_world_at_resets(env, connection)
    if options["pid_to_pause"]:
        connection.pauser.start(options["pid_to_pause"])
    return env


_SEEDS = 2**31


def _seed_world_at_resets(env: Any, connection: library.ControllerLink) -> None:
    """Hands each reset's seed to WorldInfo.randomSeed, from which sensor noise and physics draw."""
    reset = env.reset

    @functools.wraps(reset)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        seed = kwargs.get("seed")
        number: Any = _following_seed(env) if seed is None else seed
        if hasattr(number, "__index__") and (field := _seed_field(connection.robot)) is not None:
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
