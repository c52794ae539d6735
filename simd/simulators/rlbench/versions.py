"""The makers' RLBench, and the fork that PerAct and RVT use. Both say 1.2.0, so each is asked what it has."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import Any

from rlbench.action_modes import arm_action_modes, gripper_action_modes
from rlbench.demo import Demo
from rlbench.environment import Environment

from simd.simulators.rlbench.settings import Settings
from simd.worker.faults import Unbuildable


def _takes(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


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
PLANS_TAKE_IGNORE_COLLISIONS = _takes(ARMS["ee_pose_planning"].action, "ignore_collisions")
FORK = hasattr(Demo([]), "variation_number")
"""Its reader knows `all_variations`, and tells a demo which variation it is of."""


def require(settings: Settings) -> None:
    """Refuses what this version lacks, before the launch."""
    modes = {
        "arm_action_mode": (settings.arm_action_mode, ARMS),
        "gripper_action_mode": (settings.gripper_action_mode, GRIPPERS),
    }
    lacking = [f"{key} {mode['name']}" for key, (mode, known) in modes.items() if mode and mode["name"] not in known]
    lacking += [key for key in settings.scene if not _takes(Environment, key)]
    if "ignore_collisions" in settings.state and not PLANS_TAKE_IGNORE_COLLISIONS:
        lacking.append("state ignore_collisions")
    if lacking:
        version = "the fork of PerAct and RVT" if FORK else "its makers' version"
        raise Unbuildable(f"this RLBench is {version}, which has no {', no '.join(lacking)}")


def frame(name: str) -> Any:
    if hasattr(arm_action_modes, "RelativeFrame"):
        return arm_action_modes.RelativeFrame[name.upper()]
    return "end effector" if name == "ee" else name


def demo_to_start_from(variation: int, random_state: tuple[Any, ...], attempts: int | None) -> Any:
    """With what either version's reset_to_demo reads."""
    demo = Demo([SimpleNamespace(misc={"variation_index": variation})], random_state)
    demo.num_reset_attempts = attempts
    return demo
