"""RLBench as a Gymnasium env.

The daemon imports `settings`. The other modules here import RLBench, so they load only once it is found.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from simd.worker.adapters.rlbench import settings as rlbench_settings
from simd.worker.faults import Unbuildable


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    try:
        settings = rlbench_settings.parse({**options["settings"], **kwargs})
    except ValueError as error:
        raise Unbuildable(str(error)) from error
    if settings.task is None:
        raise Unbuildable('no task is named. Set one, such as task = "reach_target", in the config or the kwargs')
    _import_rlbench(options["home"])
    from simd.worker.adapters.rlbench.env import RLBenchEnv
    from simd.worker.adapters.rlbench.tasks import find_task
    from simd.worker.building import wrappers

    try:
        find_task(settings.task)
    except ValueError as error:
        raise Unbuildable(str(error)) from error
    # After all imports, because cv2 points this at its own Qt, with which the launch aborts.
    os.environ["QT_QPA_PLATFORM_PLUGIN_PATH"] = options["root"]
    env = RLBenchEnv(settings, settings.task, options["dataset_root"])
    return wrappers.TimeLimit(env, settings.max_episode_steps) if settings.max_episode_steps else env


def _import_rlbench(home: str) -> None:
    install = (
        f"Run: COPPELIASIM_ROOT={home} {sys.executable} -m pip install git+https://github.com/stepjam/RLBench.git\n"
        "Or set `python` in the config to an interpreter that has it."
    )
    try:
        rlbench = importlib.import_module("rlbench")
        importlib.import_module("rlbench.action_modes.action_mode")
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        # The usual advice, to install a package by its name, would fetch strangers' projects of these names.
        if error.name == "rlbench":
            raise Unbuildable(f"RLBench is not installed. {install}") from None
        if package in ("rlbench", "pyrep"):
            raise Unbuildable(f"simd needs RLBench 1.2 and its makers' PyRep ({error}). {install}") from None
        raise
    if not str(rlbench.__file__).isascii():  # The scene lies beside it, and the launch would wait forever.
        raise Unbuildable(f"CoppeliaSim opens only ASCII paths; move RLBench out of {rlbench.__path__[0]}")
