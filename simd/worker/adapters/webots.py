"""A user's env as the extern controller of a Webots that is already waiting for it."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from simd.worker.adapters import gym
from simd.worker.faults import Unbuildable


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    _prepare_library(Path(options["home"], "lib/controller"))
    # Where a Webots project keeps its code, behind whatever the config lists under `path`.
    project = Path(options["world"]).parent.parent
    module = (options["factory"] or options["id"]).partition(":")[0].partition(".")[0]
    sys.path += [str(project / "controllers" / module), str(project / "controllers"), str(project)]
    return gym.make(options, kwargs)


@functools.cache
def _prepare_library(library: Path) -> None:
    robot = _import_controller(library).Robot
    robot.step = _ending_with_webots(robot.step)
    # Dropping any Robot closes the process's one connection, even a Robot whose constructor refused its
    # arguments. The connection ends with the process anyway.
    if "__del__" in vars(robot):
        robot.__del__ = lambda self: None


def _import_controller(library: Path) -> Any:
    """Before R2023a the module is compiled for each Python version."""
    version = f"{sys.version_info.major}{sys.version_info.minor}"
    folder = next(filter(Path.is_dir, (library / "python", library / f"python{version}")), None)
    if folder:
        sys.path.insert(1, str(folder))
    try:
        return importlib.import_module("controller")
    except ModuleNotFoundError as error:
        if folder or error.name != "controller":
            raise
    minors = sorted(int(path.name[7:]) for path in library.glob("python3*") if path.name[7:].isdigit())
    usable = [f"3.{minor}" for minor in minors if minor >= 9]
    remedy = (
        f"Set `python` in the config to an interpreter of version {' or '.join(usable)}."
        if usable
        else "simd's workers need 3.9 or later: build the module for that, and list its folder under `path`."
    )
    raise Unbuildable(
        f"{library} has no controller module for {sys.executable}, which is Python 3.{sys.version_info.minor}. {remedy}"
    )


def _ending_with_webots(step: Any) -> Any:
    """Most envs ignore the -1, and would hand the trainer a step that never happened."""

    @functools.wraps(step)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        if result == -1:
            print(
                "Webots has dismissed its controller: it is quitting, or its world was reloaded. "
                "To start an episode, call simulationReset(), never worldReload() or worldLoad().",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)
        return result

    return checked
