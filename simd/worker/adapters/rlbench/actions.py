"""Action modes by name, their bounds, and the check that keeps a bad action from the scene."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from rlbench.action_modes import action_mode, arm_action_modes, gripper_action_modes
from rlbench.backend.exceptions import InvalidActionError

from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable
from simd.worker.rlbench_settings import Settings

_ARMS = {
    "joint_velocity": "JointVelocity",
    "joint_position": "JointPosition",
    "joint_torque": "JointTorque",
    "ee_pose_planning": "EndEffectorPoseViaPlanning",
    "ee_pose_ik": "EndEffectorPoseViaIK",
    "er_joint_ik": "ERJointViaIK",
}
_GRIPPERS = {"discrete": "Discrete", "joint_position": "GripperJointPosition"}

# RLBench bounds only its default mode, and enforces nothing. The others are nominal ranges.
_GRIPPER_HIGH = {"discrete": 1.0, "joint_position": 0.04}
_JOINT_LIMITS = {"joint_velocity": 1.0, "joint_torque": 87.0}
_DELTA, _ANGLE = 0.1, 2 * math.pi
_WORKSPACE = ([-0.3, -0.5, 0.6], [0.7, 0.5, 1.6])
_LARGEST = float(np.finfo(np.float32).max)


class Actions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # RLBench's default mode sets the Panda's finger positions, which mean nothing to other grippers.
        usual = settings.robot == "panda" and not (settings.arm_action_mode or settings.gripper_action_mode)
        self._arm = settings.arm_action_mode or {"name": "joint_position", "absolute_mode": False}
        self._gripper = settings.gripper_action_mode or {"name": "joint_position" if usual else "discrete"}
        self.mode = action_mode.JointPositionActionMode() if usual else self._pair()

    def _pair(self) -> Any:
        arm, gripper = dict(self._arm), dict(self._gripper)
        arm.pop("normalize_quaternion", None)
        if "frame" in arm:
            arm["frame"] = arm_action_modes.RelativeFrame[arm["frame"].upper()]
        return action_mode.MoveArmThenGripper(
            getattr(arm_action_modes, _ARMS[arm.pop("name")])(**arm),
            getattr(gripper_action_modes, _GRIPPERS[gripper.pop("name")])(**gripper),
        )

    def space(self, size: int) -> Any:
        low, high = self._arm_bounds(size - 1)
        low = self._settings.action_low or [*low, 0.0]
        high = self._settings.action_high or [*high, _GRIPPER_HIGH[self._gripper["name"]]]
        for name, bound in (("action_low", low), ("action_high", high)):
            if len(bound) != size:
                raise Unbuildable(f"{name} has {len(bound)} numbers, but this action mode takes {size}")
        if any(least > most for least, most in zip(low, high)):
            raise Unbuildable(f"action_low, {low}, is above action_high, {high}")
        return gym.spaces.Box(np.array(low, np.float32), np.array(high, np.float32), dtype=np.float32)

    def _arm_bounds(self, size: int) -> tuple[list[float], list[float]]:
        name, absolute = self._arm["name"], self._arm.get("absolute_mode", True)
        joint = _JOINT_LIMITS.get(name, _ANGLE if absolute else _DELTA)
        if name.startswith("joint_"):
            return [-joint] * size, [joint] * size
        in_world = absolute and self._arm.get("frame", "world") == "world"
        low, high = _WORKSPACE if in_world else ([-_DELTA] * 3, [_DELTA] * 3)
        rest = [1.0] * 4 + [joint] * (size - 7)
        return [*low, *(-limit for limit in rest)], [*high, *rest]

    def checked(self, action: Any, shape: tuple[int, ...]) -> Any:
        """RLBench would move the arm before it saw a wrong length, and a NaN spoils the scene until a reset."""
        try:
            values = np.array(action, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InvalidActionError(f"an action is an array of {shape[0]} numbers, not {action!r}") from None
        if values.shape != shape:
            raise InvalidActionError(f"the action's shape must be {shape}, not {values.shape}")
        if not (np.abs(values) <= _LARGEST).all():
            raise InvalidActionError(f"the action holds NaN or infinity, which would spoil the scene: {values}")
        if self._arm.get("normalize_quaternion"):
            values[3:7] /= np.linalg.norm(values[3:7]) or 1.0
        return values
