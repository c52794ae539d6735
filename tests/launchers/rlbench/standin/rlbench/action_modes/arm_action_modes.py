import enum
from dataclasses import dataclass

import numpy as np
from pyrep import strikes
from pyrep.errors import IKError

from rlbench._version import FORK
from rlbench.backend.exceptions import InvalidActionError

RelativeFrame = enum.Enum("RelativeFrame", ["WORLD", "EE"])
_FRAMES = ("world", "end effector") if FORK else tuple(RelativeFrame)


class _ArmMode:
    needs_position_control = True

    def action_shape(self, scene):
        return scene.robot.joints.shape

    def set_control_mode(self, robot):
        robot.position_control = self.needs_position_control

    def action(self, scene, action):
        if action.shape != self.action_shape(scene):
            raise InvalidActionError("wrong shape")
        if scene.robot.position_control == self.needs_position_control:  # Otherwise the motors ignore it.
            self.move(scene.robot, action)


class JointVelocity(_ArmMode):
    needs_position_control = False

    def move(self, robot, action):
        robot.joints = robot.joints + 0.05 * action


class JointTorque(JointVelocity):
    pass


@dataclass
class JointPosition(_ArmMode):
    absolute_mode: bool = True

    def move(self, robot, action):
        robot.joints = action if self.absolute_mode else robot.joints + action


@dataclass
class EndEffectorPoseViaIK(_ArmMode):
    absolute_mode: bool = True
    frame: object = _FRAMES[0]
    collision_checking: bool = False

    def action_shape(self, scene):
        return (7,)

    def move(self, robot, action):
        assert self.frame in _FRAMES
        if strikes("no_ik"):
            raise IKError("no solution")
        if not np.isclose(np.linalg.norm(action[3:7]), 1):
            raise InvalidActionError("non unit quaternion")
        position = action[:3] if self.absolute_mode else robot.pose[:3] + action[:3]
        if np.abs(position).max() >= 2:
            raise InvalidActionError("the target is outside of the workspace")
        robot.pose = np.concatenate([position, action[3:7]])
        robot.joints[0] = position[1] * 4  # So that a pose can solve a task.


class EndEffectorPoseViaPlanning(EndEffectorPoseViaIK):
    if FORK:

        def action(self, scene, action, ignore_collisions=True):
            super().action(scene, action)
            scene.ignored_collisions = ignore_collisions


@dataclass
class ERJointViaIK(EndEffectorPoseViaIK):
    commanded_joints: tuple = (0,)
    eps: float = 1e-3
    delta_angle: bool = False

    def action_shape(self, scene):
        return (7 + len(self.commanded_joints),)


if FORK:
    del RelativeFrame, ERJointViaIK
