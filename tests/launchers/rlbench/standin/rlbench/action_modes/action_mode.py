from rlbench.action_modes.arm_action_modes import JointPosition
from rlbench.action_modes.gripper_action_modes import GripperJointPosition
from rlbench.backend.exceptions import InvalidActionError


class MoveArmThenGripper:
    def __init__(self, arm_action_mode, gripper_action_mode):
        self.arm_action_mode, self.gripper_action_mode = arm_action_mode, gripper_action_mode

    def apply(self, robot, action):
        size = self.arm_action_mode.size(robot)
        self.arm_action_mode.apply(robot, action[:size])
        if len(action) != size + 1:  # The arm has moved by now.
            raise InvalidActionError("wrong shape")
        self.gripper_action_mode.apply(robot, action[size])


class JointPositionActionMode(MoveArmThenGripper):
    def __init__(self):
        super().__init__(JointPosition(absolute_mode=False), GripperJointPosition())
