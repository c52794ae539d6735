"""A MuJoCo ball of one colour, which falls."""

import os
import tempfile

import gymnasium
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

SCENE = """<mujoco><visual>
  <headlight ambient="1 1 1" specular="0 0 0"/><quality shadowsize="0"/><global offwidth="32" offheight="32"/>
</visual><worldbody>
  <camera name="track" pos="0 0 3"/>
  <body><joint name="x" type="slide" axis="1 0 0"/><geom size="1" rgba="{} {} {} 1"/></body>
</worldbody><actuator><motor joint="x" gear="50000" ctrlrange="-1 1"/></actuator></mujoco>"""


class Ball(MujocoEnv):
    metadata = {"render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"]}

    def __init__(self, colour, **kwargs):
        with tempfile.TemporaryDirectory() as folder:
            with open(os.path.join(folder, "ball.xml"), "w") as file:
                file.write(SCENE.format(*colour))
            space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
            super().__init__(file.name, 5, space, width=32, height=32, camera_name="track", **kwargs)

    def reset_model(self):
        self.set_state(self.np_random.uniform(-0.1, 0.1, 1), np.zeros(1))
        return self.data.qpos.copy()

    def step(self, action):
        self.do_simulation(action, self.frame_skip)
        return self.data.qpos.copy(), 0.0, False, False, {}


gymnasium.register("Ball-v0", Ball, kwargs={"render_mode": "rgb_array"})
