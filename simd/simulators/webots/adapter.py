"""A user's env as the extern controller of a Webots that is already waiting for it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from simd.simulators.gym import adapter as gym
from simd.simulators.webots import library, seeding


def prepare(options: dict[str, Any]) -> None:
    library.prepare(Path(options["home"], "lib/controller"))
    # Where a Webots project keeps its code, behind whatever the config lists under `path`.
    project = Path(options["world"]).parent.parent
    module = (options["factory"] or options["id"]).partition(":")[0].partition(".")[0]
    sys.path += [str(project / "controllers" / module), str(project / "controllers"), str(project)]


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    connection = library.prepare(Path(options["home"], "lib/controller"))
    env = gym.make(options, kwargs)
    seeding.seed_world_at_resets(env, lambda: connection.robot)
    if options["pid_to_pause"]:
        connection.pauser.start(options["pid_to_pause"])
    return env
