"""Drive to the red beacon, by camera. This is a plain Gymnasium env and Webots controller: it knows nothing of simd."""

import math

import gymnasium
import numpy as np
from controller import Supervisor
from gymnasium import spaces

LEFT, RIGHT, FORWARD = range(3)
TURN_RADIANS, STRIDE_METRES, GOAL_METRES = 0.1, 0.05, 0.4


class BeaconEnv(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 31}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.supervisor = Supervisor()
        self.period = int(self.supervisor.getBasicTimeStep())
        self.camera = self.supervisor.getDevice("camera")
        self.body, self.beacon = self.supervisor.getSelf(), self.supervisor.getFromDef("BEACON")
        self.observation_space = spaces.Box(0, 255, (self.camera.getHeight(), self.camera.getWidth(), 3), np.uint8)
        self.action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # The reset happens at the end of the next step, whose frame still shows the last episode.
        self.supervisor.simulationReset()
        self.supervisor.step(self.period)
        self.camera.enable(self.period)
        bearing = self.np_random.uniform(-0.5, 0.5)
        self.goal = (1.5 * math.cos(bearing), 1.5 * math.sin(bearing))
        self.beacon.getField("translation").setSFVec3f([*self.goal, 0.4])
        self.x = self.y = self.heading = 0.0
        self._advance()
        return self._frame(), {}

    def step(self, action):
        before = math.dist((self.x, self.y), self.goal)
        if action == FORWARD:
            self.x += STRIDE_METRES * math.cos(self.heading)
            self.y += STRIDE_METRES * math.sin(self.heading)
        else:
            self.heading += TURN_RADIANS if action == LEFT else -TURN_RADIANS
        self._advance()
        distance = math.dist((self.x, self.y), self.goal)
        arrived = distance < GOAL_METRES
        return self._frame(), before - distance, arrived, False, {"is_success": arrived}

    def render(self):
        return self._frame()

    def _advance(self):
        self.body.getField("translation").setSFVec3f([self.x, self.y, 0.1])
        self.body.getField("rotation").setSFRotation([0.0, 0.0, 1.0, self.heading])
        self.supervisor.step(self.period)

    def _frame(self):
        bgra = np.frombuffer(self.camera.getImage(), np.uint8).reshape(*self.observation_space.shape[:2], 4)
        return bgra[..., 2::-1].copy()
