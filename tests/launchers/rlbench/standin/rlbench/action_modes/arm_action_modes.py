import enum
from dataclasses import dataclass

import numpy as np

from rlbench.backend.exceptions import InvalidActionError

RelativeFrame = enum.Enum("RelativeFrame", ["WORLD", "EE"])


class _ArmMode:
    needs_position_control = True

    def size(self, robot):
        return len(robot.joints)

    def set_control_mode(self, robot):
        robot.position_control = self.needs_position_control

    def apply(self, robot, action):
        if action.shape != (self.size(robot),):
            raise InvalidActionError("wrong shape")
        if robot.position_control == self.needs_position_control:  # Otherwise the motors ignore it.
            self.move(robot, action)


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
class EndEffectorPoseViaPlanning(_ArmMode):
    absolute_mode: bool = True
    frame: RelativeFrame = RelativeFrame.WORLD
    collision_checking: bool = False

    def size(self, robot):
        return 7

    def move(self, robot, action):
        assert isinstance(self.frame, RelativeFrame)
        if not np.isclose(np.linalg.norm(action[3:7]), 1):
            raise InvalidActionError("non unit quaternion")
        position = action[:3] if self.absolute_mode else robot.pose[:3] + action[:3]
        if np.abs(position).max() > 2:
            raise InvalidActionError("the target is outside of the workspace")
        robot.pose = np.concatenate([position, action[3:7]])


class EndEffectorPoseViaIK(EndEffectorPoseViaPlanning):
    pass


@dataclass
class ERJointViaIK(EndEffectorPoseViaPlanning):
    commanded_joints: tuple = (0,)
    eps: float = 1e-3
    delta_angle: bool = False

    def size(self, robot):
        return 7 + len(self.commanded_joints)
