"""RLBench as a Gymnasium env.

The daemon imports `settings`. The other modules here import RLBench, so they load only once it is found.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from simd.simulators.rlbench import settings as rlbench_settings
from simd.worker.faults import Unbuildable


def make(options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    try:
        settings = rlbench_settings.parse({**options["settings"], **kwargs})
    except ValueError as error:
        raise Unbuildable(str(error)) from error
    if settings.task is None:
        raise Unbuildable('no task is named. Set one, such as task = "reach_target", in the config or the kwargs')
    _import_rlbench(options["home"])
    from simd.simulators.rlbench.env import RLBenchEnv
    from simd.simulators.rlbench.installed import find_task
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
    pip = f"COPPELIASIM_ROOT={home} {sys.executable} -m pip install"
    pyrep = "git+https://github.com/stepjam/PyRep.git"
    # A wheel of the fork lacks rlbench.action_modes, and declares no dependencies.
    fork = (
        "git clone -b peract https://github.com/MohitShridhar/RLBench.git && "
        f"{pip} {pyrep} -r RLBench/requirements.txt -e RLBench"
    )
    try:
        rlbench = importlib.import_module("rlbench")
        importlib.import_module("rlbench.action_modes.action_mode")
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        # The usual advice, to install a package by its name, would fetch unrelated projects of these names.
        if error.name == "rlbench":
            raise Unbuildable(
                f"RLBench is not installed. Run: {pip} git+https://github.com/stepjam/RLBench.git\n"
                f"For the fork of PerAct and RVT, run instead: {fork}\n"
                "Or set `python` in the config to an interpreter that has it."
            ) from None
        if package == "pyrep":
            raise Unbuildable(f"RLBench needs its makers' PyRep ({error}). Run: {pip} {pyrep}") from None
        if package == "rlbench":
            raise Unbuildable(
                f"this RLBench is incomplete, or older than 1.2 ({error}). A plain pip install of the fork of PerAct "
                f"and RVT gives that: it works only in place, from a clone. Run: {fork}"
            ) from None
        raise
    if not str(rlbench.__file__).isascii():  # The scene lies beside it, and the launch would wait forever.
        raise Unbuildable(f"CoppeliaSim opens only ASCII paths; move RLBench out of {rlbench.__path__[0]}")
