import logging

import numpy as np
from pyrep import hang, library, segfault, strikes
from pyrep.const import RenderMode
from pyrep.objects.vision_sensor import drawn_at_every_step

from rlbench._version import FORK
from rlbench.backend.exceptions import TaskEnvironmentError
from rlbench.backend.observation import Observation
from rlbench.demo import Demo
from rlbench.utils import CAMERAS, get_stored_demos


class TaskEnvironment:
    def __init__(self, task, scene, action_mode, obs_config, static_positions, shaped_rewards, dataset_root):
        self._task, self._scene, self._action_mode, self._obs_config = task, scene, action_mode, obs_config
        self._robot = scene.robot
        # The others are removed from the scene as it is launched.
        configs = {name: getattr(obs_config, f"{name}_camera") for name in CAMERAS}
        self._cameras = [name for name, own in configs.items() if own.rgb or own.depth or own.point_cloud]
        self._static, self._shaped, self._dataset_root = static_positions, shaped_rewards, dataset_root
        self._variation, self._placement, self._last_demo_action = 0, None, None

    @property
    def frames_drawn(self):
        """For tests only."""
        return library.frames_drawn

    def get_name(self):
        return self._task.name

    def variation_count(self):
        return self._task.variations

    def set_variation(self, v):
        if v >= self._task.variations:
            raise TaskEnvironmentError(f"there are only {self._task.variations} variations")
        self._variation = v

    def sample_variation(self):
        self._variation = np.random.randint(self._task.variations)
        return self._variation

    def reset(self, demo=None):
        self._use_scene()
        if strikes("no_placement"):
            raise TaskEnvironmentError("Could not place the task in the scene.")
        self._robot.go_home()
        # A placement takes a number of tries, which a replay must be told.
        self._tries = getattr(demo, "num_reset_attempts", None) or 1 + strikes("second_try")
        for _ in range(self._tries):
            self._placement = np.random.uniform(size=self._task.state_size) * (not self._static)
        return [f"{self._task.name} {self._variation}", f"go to {self._placement[0]:.4f}"], self._observe()

    def reset_to_demo(self, demo):
        np.random.set_state(demo.random_seed)
        if FORK:  # It leaves the variation to its caller.
            return self.reset()
        self.set_variation(demo[0].misc["variation_index"])
        return self.reset(demo)

    def get_observation(self):
        self._use_scene()
        return self._observe()

    def step(self, action):
        if self._placement is None:
            raise RuntimeError("Call 'reset' first.")
        self._use_scene()
        if strikes("hang_in_step"):
            hang("in step")
        if strikes("segfault_in_step"):
            segfault()
        self._action_mode.action(self._scene, action)
        for sensor in drawn_at_every_step:
            sensor.draw()
        solved, over = self._task.success()
        if self._shaped and not self._task.has_shaped_reward:
            raise RuntimeError("this task has no shaped reward")
        return self._observe(), self._robot.joints[0] - 1 if self._shaped else float(solved), over

    def get_demos(self, amount, live_demos=False, *, max_attempts=10, **stored):
        if not live_demos:
            return self._stored_demos(amount, **stored)
        before, self._robot.position_control = self._robot.position_control, True
        demos = [self._live_demo(max_attempts) for _ in range(amount)]
        self._robot.position_control = before  # Not after a failure.
        return demos

    def _stored_demos(self, amount, image_paths=False, random_selection=True, from_episode_number=0):
        if not self._dataset_root:
            raise RuntimeError("no dataset root")
        where = (self._dataset_root, self._variation, self._task.name)
        return get_stored_demos(amount, image_paths, *where, self._obs_config, random_selection, from_episode_number)

    def _live_demo(self, attempts):
        for _ in range(attempts):
            random_seed = np.random.get_state()
            self.reset()
            try:
                return Demo(self._follow_waypoints(), random_seed, *([] if FORK else [self._tries]))
            except Exception as error:
                logging.info(f"Bad demo. {error}" + " Attempts left: 0" * FORK)
        raise RuntimeError("Could not collect demos.")

    def _follow_waypoints(self):
        self._last_demo_action = None
        frames = [self._observe()]
        if strikes("bad_demo"):
            raise Exception("Could not get a path for waypoint 0.")
        if strikes("segfault_in_demo"):
            segfault()
        if strikes("hang_in_demo"):
            hang("in a demo")
        library.scene_is_gone |= strikes("lose_scene_in_demo")
        for reached in np.linspace(0.1, 1.1, np.random.randint(8, 16)):
            self._use_scene()
            self._robot.joints = np.full_like(self._robot.joints, reached)
            self._last_demo_action = np.append(self._robot.joints, 1.0)
            frames.append(self._observe())
        return frames

    def _use_scene(self):
        library.call()
        if self._robot.task is not self:
            raise RuntimeError("The call failed on the V-REP side. Return value: -1")

    def _observe(self):
        robot, config = self._robot, self._obs_config
        if config.gripper_touch_forces and robot.name != "panda":
            raise NotImplementedError("no touch sensors")
        state = {
            "joint_velocities": np.zeros_like(robot.joints),
            "joint_positions": robot.joints.copy(),
            "joint_forces": np.ones_like(robot.joints),
            "gripper_open": float(robot.fingers > 0.036),
            "gripper_pose": robot.pose.copy(),
            "gripper_matrix": np.eye(4),
            "gripper_joint_positions": np.full(2, robot.fingers),
            "gripper_touch_forces": np.zeros(6),
            "task_low_dim_state": self._placement.copy(),
        }
        fields = {name: value if getattr(config, name) else None for name, value in state.items()}
        misc = {"variation_index": self._variation, "joint_poses": [robot.pose.copy() for _ in robot.joints]}
        if self._last_demo_action is not None:
            misc["joint_position_action"] = self._last_demo_action
        if FORK:
            misc, fields["ignore_collisions"] = {}, np.array(0.0)
        for name in CAMERAS:
            camera = getattr(config, f"{name}_camera")
            fields.update({f"{name}_{channel}": image for channel, image in self._images(camera).items()})
            if name in self._cameras:
                optics = {
                    "extrinsics": np.eye(4),
                    "intrinsics": np.diag([*camera.image_size, 1.0]),
                    "near": 0.01,
                    "far": 4.5,
                }
                optics["extrinsics"][0, 3] = robot.joints[0] * (name == "wrist")
                misc.update({f"{name}_camera_{key}": value for key, value in optics.items()})
        return Observation(**fields, misc=misc)

    def _images(self, camera):
        images = dict.fromkeys(("rgb", "depth", "point_cloud", "mask"))
        shape = tuple(reversed(camera.image_size))
        if camera.rgb or camera.depth:  # A point cloud alone is not made.
            library.draw()
            shade = {RenderMode.OPENGL: 1, RenderMode.OPENGL3: 3}[camera.render_mode]
            colour = np.clip([self._placement[0] * 255, self._robot.joints[0] * 200, shade], 0, 255)
            images["rgb"] = np.full((*shape, 3), colour.astype(np.uint8)) if camera.rgb else None
            depth = np.full(shape, 2.25 if camera.depth_in_meters else 0.3, np.float32)
            images["depth"] = depth if camera.depth else None
            images["point_cloud"] = np.full((*shape, 3), self._robot.joints[0]) if camera.point_cloud else None
        if camera.mask:
            library.draw()
            images["mask"] = np.full(shape, 299.9999, np.float32)  # A handle, as floats give it.
        return images
