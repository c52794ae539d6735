"""What simd knows of simulators' own state. A module here imports no simulator, and may define, by class name:

NATIVES   how to read and write a class that keeps its state natively
SKIPPED   a function that gives the attributes of an object that are caches, or that every reset builds anew
HANDLES   classes, or whole packages, that hold nothing from one episode to the next
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Callable

from simd.worker.carrying.native import Native
from simd.worker.carrying.simulators import ale, dm_control, mujoco, rlbench, robosuite

NATIVES: dict[str, Native] = {**ale.NATIVES, **mujoco.NATIVES}
SKIPPED: dict[str, Callable[[Any], Collection[str]]] = {**dm_control.SKIPPED, **rlbench.SKIPPED, **robosuite.SKIPPED}
HANDLES = {*mujoco.HANDLES, *dm_control.HANDLES, *robosuite.HANDLES}
