"""What the installed RLBench has: its action modes, its arguments and its tasks.

It is the makers' version, or the fork that PerAct and RVT use. Both say 1.2.0, so each is asked what it has.
"""

from __future__ import annotations

import difflib
import importlib
import pkgutil
import sys
from typing import Any

from rlbench.action_modes import arm_action_modes, gripper_action_modes
from rlbench.backend.task import Task
from rlbench.demo import Demo
from rlbench.environment import Environment
from rlbench.utils import InvalidTaskName, name_to_task_class

from simd.simulators.rlbench.settings import Settings, parse_task
from simd.worker.building.compat import parameters_of
from simd.worker.faults import Unbuildable


def _found(module: Any, **classes: str) -> dict[str, Any]:
    return {mode: getattr(module, name) for mode, name in classes.items() if hasattr(module, name)}


ARMS = _found(
    arm_action_modes,
    joint_velocity="JointVelocity",
    joint_position="JointPosition",
    joint_torque="JointTorque",
    ee_pose_planning="EndEffectorPoseViaPlanning",
    ee_pose_ik="EndEffectorPoseViaIK",
    er_joint_ik="ERJointViaIK",
)
GRIPPERS = _found(gripper_action_modes, discrete="Discrete", joint_position="GripperJointPosition")
PLANS_TAKE_IGNORE_COLLISIONS = "ignore_collisions" in parameters_of(ARMS["ee_pose_planning"].action)
FORK = hasattr(Demo([]), "variation_number")
"""Its reader knows `all_variations`, and tells a demo which variation it is of."""


def require(settings: Settings) -> None:
    """Refuses what this version lacks, before the launch."""
    modes = {
        "arm_action_mode": (settings.arm_action_mode, ARMS),
        "gripper_action_mode": (settings.gripper_action_mode, GRIPPERS),
    }
    lacking = [f"{key} {mode['name']}" for key, (mode, known) in modes.items() if mode and mode["name"] not in known]
    lacking += [key for key in settings.scene if key not in parameters_of(Environment)]
    if "ignore_collisions" in settings.state and not PLANS_TAKE_IGNORE_COLLISIONS:
        lacking.append("state ignore_collisions")
    if lacking:
        version = "the fork of PerAct and RVT" if FORK else "its makers' version"
        raise Unbuildable(f"this RLBench is {version}, which has no {', no '.join(lacking)}")


def frame(name: str) -> Any:
    if hasattr(arm_action_modes, "RelativeFrame"):
        return arm_action_modes.RelativeFrame[name.upper()]
    return "end effector" if name == "ee" else name


def find_task(name: Any, may_import: bool = True) -> Any:
    """The class of one of RLBench's own, or `module:Class`."""
    module, colon, class_name = parse_task(name).partition(":")
    if not colon:
        return _built_in(name)
    if not (may_import or module in sys.modules):
        raise ValueError(f"a reset option imports nothing, so first give {name!r} as the env's `task`")
    try:
        found = getattr(importlib.import_module(module), class_name, None)
    except ImportError as error:
        raise ValueError(f"cannot import the task {name!r}: {error}. Is its folder in the entry's `path`?") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ValueError(f"{module} has no subclass of RLBench's Task named {class_name}")
    return found


def _built_in(name: str) -> Any:
    try:
        return name_to_task_class(name)
    except InvalidTaskName as error:
        known = [module.name for module in pkgutil.iter_modules(importlib.import_module("rlbench.tasks").__path__)]
        near = difflib.get_close_matches(name.lower(), known, n=3)
        offer = f"Did you mean {' or '.join(near)}?" if near and name not in known else str(error)
        raise ValueError(f"RLBench has no task {name!r}. {offer}") from None
