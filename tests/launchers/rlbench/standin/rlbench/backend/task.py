import re


class Task:
    """It is solved when the first joint is past 1, and lost when the second is below -1."""

    variations, state_size, has_shaped_reward = 1, 3, False

    def __init__(self, pyrep, robot):
        self.robot, self.name = robot, "_".join(re.findall("[A-Z][a-z]*", type(self).__name__)).lower()

    def success(self):
        solved, lost = self.robot.joints[0] > 1, self.robot.joints[1] < -1
        return solved and not lost, solved or lost
