import numpy as np
from pyrep import library

from rlbench._version import FORK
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


class Scene:
    _workspace_minx = _workspace_miny = _workspace_minz = -2
    _workspace_maxx = _workspace_maxy = _workspace_maxz = 2

    def __init__(self, robot):
        self.robot, self.ignored_collisions = robot, None


class _BaseEnvironment:
    _shaped_rewards = False

    def __init__(
        self,
        action_mode,
        *,
        dataset_root="",
        obs_config=None,
        headless=False,
        static_positions=False,
        robot_setup="panda",
    ):
        self._action_mode, self._headless, self._scene = action_mode, headless, Scene(Robot(robot_setup))
        self._options = (obs_config or ObservationConfig(), static_positions, self._shaped_rewards, dataset_root)

    def launch(self):
        library.launch(__file__, self._headless)
        self._action_mode.arm_action_mode.set_control_mode(self._scene.robot)

    def get_task(self, task_class):
        library.call()
        robot = self._scene.robot
        robot.task = TaskEnvironment(task_class(library, robot), self._scene, self._action_mode, *self._options)
        return robot.task

    @property
    def action_shape(self):
        return (np.int64(self._action_mode.action_shape(self._scene)),)

    def shutdown(self):
        library.close()


class _MakersEnvironment(_BaseEnvironment):
    def __init__(
        self,
        action_mode,
        *,
        static_positions=False,
        shaped_rewards=False,
        arm_max_velocity=1.0,
        arm_max_acceleration=4.0,
        **others,
    ):
        self._shaped_rewards = shaped_rewards
        super().__init__(action_mode, static_positions=static_positions, **others)


Environment = _BaseEnvironment if FORK else _MakersEnvironment
