import numpy as np
from pyrep import library

from rlbench.observation_config import ObservationConfig
from rlbench.task_environment import TaskEnvironment

_JOINTS = {"panda": 7, "sawyer": 7, "ur5": 6, "jaco": 6, "mico": 6}


class Robot:
    def __init__(self, name):
        self.name, self.position_control, self.task = name, True, None
        self.go_home()

    def go_home(self):
        self.joints, self.fingers = np.zeros(_JOINTS[self.name]), 0.04
        self.pose = np.array([0.3, 0, 1.4, 0, 1, 0, 0])


class Environment:
    def __init__(
        self,
        action_mode,
        *,
        dataset_root="",
        obs_config=None,
        headless=False,
        static_positions=False,
        robot_setup="panda",
        shaped_rewards=False,
        arm_max_velocity=1.0,
        arm_max_acceleration=4.0,
    ):
        self._action_mode, self._headless, self._robot = action_mode, headless, Robot(robot_setup)
        self._options = (obs_config or ObservationConfig(), static_positions, shaped_rewards, dataset_root)

    def launch(self):
        library.launch(__file__, self._headless)
        self._action_mode.arm_action_mode.set_control_mode(self._robot)

    def get_task(self, task_class):
        library.call()
        self._robot.task = TaskEnvironment(task_class, self._robot, self._action_mode, *self._options)
        return self._robot.task

    @property
    def action_shape(self):
        return (np.int64(self._action_mode.arm_action_mode.size(self._robot) + 1),)

    def shutdown(self):
        library.close()
