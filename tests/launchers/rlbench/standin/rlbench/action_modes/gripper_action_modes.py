from dataclasses import dataclass


@dataclass
class Discrete:
    attach_grasped_objects: bool = True
    detach_before_open: bool = True

    def apply(self, robot, amount):
        robot.fingers = 0.04 * (amount > 0.5)


@dataclass
class GripperJointPosition(Discrete):
    absolute_mode: bool = True

    def apply(self, robot, amount):
        if self.absolute_mode:
            robot.fingers = amount
