from dataclasses import dataclass

from rlbench._version import FORK


@dataclass
class Discrete:
    attach_grasped_objects: bool = True
    detach_before_open: bool = True

    def action(self, scene, action):
        scene.robot.fingers = 0.04 * (action[0] > 0.5)


@dataclass
class GripperJointPosition(Discrete):
    absolute_mode: bool = True

    def action(self, scene, action):
        if self.absolute_mode:
            scene.robot.fingers = action[0]


if FORK:
    del GripperJointPosition
