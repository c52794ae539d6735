"""Action modes by name, their bounds, and the check that keeps a bad action from the scene."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from pyrep.errors import ConfigurationPathError, IKError
from rlbench.action_modes import action_mode
from rlbench.backend.exceptions import InvalidActionError

from simd.simulators.rlbench import installed
from simd.simulators.rlbench.settings import Settings, takes_world_poses
from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable

INVALID_ACTION = (InvalidActionError, IKError, ConfigurationPathError)

# RLBench bounds only its default mode, and enforces nothing. The others are nominal ranges.
_GRIPPER_HIGH = {"discrete": 1.0, "joint_position": 0.04}
_JOINT_LIMITS = {"joint_velocity": 1.0, "joint_torque": 87.0}
_DELTA, _ANGLE = 0.1, 2 * math.pi
_WORKSPACE = ([-0.3, -0.5, 0.6], [0.7, 0.5, 1.6])
_INSIDE = 1e-7  # The workspace's very edge is outside it.
_LARGEST = float(np.finfo(np.float32).max)


class _ArmThenGripper(action_mode.MoveArmThenGripper):  # type: ignore[misc]
    """The fork's own passes ignore_collisions to arm modes that do not take it, and leaves it out of its shape."""

    def __init__(self, arm: Any, gripper: Any, collision_flag: bool, clip: bool) -> None:
        super().__init__(arm, gripper)
        self._flags, self._clip = int(collision_flag), clip

    def action_shape(self, scene: Any) -> int:
        return int(np.prod(self.arm_action_mode.action_shape(scene))) + 1 + self._flags

    def action(self, scene: Any, action: Any) -> None:
        arm, gripper, flags = np.split(action, np.cumsum([len(action) - 1 - self._flags, 1]))
        if self._clip:
            low, high = (np.array([getattr(scene, f"_workspace_{end}{a}") for a in "xyz"]) for end in ("min", "max"))
            arm[:3] = arm[:3].clip(low + _INSIDE, high - _INSIDE)
        self.arm_action_mode.action(scene, arm, *map(bool, flags))
        self.gripper_action_mode.action(scene, gripper)


class Actions:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # RLBench's default mode sets the Panda's finger positions, which mean nothing to other grippers.
        usual = settings.robot == "panda" and not (settings.arm_action_mode or settings.gripper_action_mode)
        usual = usual and hasattr(action_mode, "JointPositionActionMode")
        self._arm = settings.arm_action_mode or {"name": "joint_position", "absolute_mode": False}
        self._gripper = settings.gripper_action_mode or {"name": "joint_position" if usual else "discrete"}
        self._collision_flag = self._arm["name"] == "ee_pose_planning" and installed.PLANS_TAKE_IGNORE_COLLISIONS
        self.mode = action_mode.JointPositionActionMode() if usual else self._pair()
        self._warn_of_unread_arguments()

    def _pair(self) -> Any:
        arm, gripper = dict(self._arm), dict(self._gripper)
        arm.pop("normalize_quaternion", None)
        clip = arm.pop("clip_to_workspace", False)
        if "frame" in arm:
            arm["frame"] = installed.frame(arm["frame"])
        arm_mode, gripper_mode = installed.ARMS[arm.pop("name")], installed.GRIPPERS[gripper.pop("name")]
        return _ArmThenGripper(arm_mode(**arm), gripper_mode(**gripper), self._collision_flag, clip)

    def _warn_of_unread_arguments(self) -> None:
        unread = []
        if self._arm["name"] != "ee_pose_planning" or self._collision_flag:
            unread += [key for key in self._arm if key == "collision_checking"]
        if self._gripper["name"] == "joint_position":
            unread += [key for key in self._gripper if key in ("attach_grasped_objects", "detach_before_open")]
        if unread:
            warnings.warn(f"this RLBench never reads {' or '.join(unread)} in this action mode", stacklevel=1)

    def space(self, size: int) -> Any:
        ends = [_GRIPPER_HIGH[self._gripper["name"]], *[1.0] * self._collision_flag]
        low, high = self._arm_bounds(size - len(ends))
        low = self._settings.action_low or [*low, *[0.0] * len(ends)]
        high = self._settings.action_high or [*high, *ends]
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
        low, high = _WORKSPACE if takes_world_poses(self._arm) else ([-_DELTA] * 3, [_DELTA] * 3)
        rest = [1.0] * 4 + [joint] * (size - 7)
        return [*low, *(-limit for limit in rest)], [*high, *rest]

    def shaped(self, action: Any, shape: tuple[int, ...]) -> Any:
        """RLBench would move the arm before it saw a wrong length."""
        try:
            values = np.array(action, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InvalidActionError(f"an action is an array of {shape[0]} numbers, not {action!r}") from None
        if values.shape != shape:
            hint = "; on this fork the last number is ignore_collisions" if self._collision_flag else ""
            raise InvalidActionError(f"the action's shape must be {shape}, not {values.shape}{hint}")
        return values

    def checked(self, values: Any) -> Any:
        """A NaN spoils the scene until a reset."""
        if not (np.abs(values) <= _LARGEST).all():
            raise InvalidActionError(f"the action holds NaN or infinity, which would spoil the scene: {values}")
        if self._arm.get("normalize_quaternion"):
            values[3:7] /= np.linalg.norm(values[3:7]) or 1.0
        return values
