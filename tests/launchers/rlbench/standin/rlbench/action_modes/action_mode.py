from rlbench._version import FORK
from rlbench.action_modes import arm_action_modes, gripper_action_modes
from rlbench.backend.exceptions import InvalidActionError


class MoveArmThenGripper:
    def __init__(self, arm_action_mode, gripper_action_mode):
        self.arm_action_mode, self.gripper_action_mode = arm_action_mode, gripper_action_mode

    def action_shape(self, scene):
        """The fork's leaves out the last number that it reads."""
        return self.arm_action_mode.action_shape(scene)[0] + 1

    def action(self, scene, action):
        (size,) = self.arm_action_mode.action_shape(scene)
        if FORK:  # Only the planning mode takes the third argument.
            self.arm_action_mode.action(scene, action[:size], bool(action[size + 1]))
        else:
            self.arm_action_mode.action(scene, action[:size])
            if len(action) != size + 1:  # The arm has moved by now.
                raise InvalidActionError("wrong shape")
        self.gripper_action_mode.action(scene, action[size : size + 1])


if not FORK:

    class JointPositionActionMode(MoveArmThenGripper):
        def __init__(self):
            super().__init__(arm_action_modes.JointPosition(False), gripper_action_modes.GripperJointPosition())
