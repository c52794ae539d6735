"""Turn an arm to a target angle, in a Gazebo that is paused between steps. It runs in Gazebo's own Python."""

import threading

import gymnasium
import numpy as np
from gymnasium import spaces
from gz.msgs.boolean_pb2 import Boolean
from gz.msgs.double_pb2 import Double
from gz.msgs.image_pb2 import Image
from gz.msgs.model_pb2 import Model
from gz.msgs.world_control_pb2 import WorldControl
from gz.transport import Node

TICKS, STEP_MS = 5, 50  # The world's tick is 10 ms, and its camera draws every 50.
TOP_SPEED = 4.0


class Pointer(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1000 // STEP_MS}
    render_mode = "rgb_array"

    def __init__(self, render_mode=None):
        self.action_space = spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))  # The angle, and how far the target is from it.
        self._link = Link()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._link.step(-self._link.angle / (STEP_MS / 1000))  # Back to 0.
        self._link.step(0.0)
        self.target = self.np_random.uniform(-2, 2)
        return self._observe(), {}

    def step(self, action):
        self._link.step(TOP_SPEED * float(np.clip(action[0], -1, 1)))
        observation = self._observe()
        return observation, -abs(float(observation[1])), False, False, {}

    def _observe(self):
        angle = round(self._link.angle, 6)  # The way back to 0 leaves a rounding error.
        return np.array([angle + 0.0, self.target - angle], np.float32)

    def render(self):
        return self._link.frame

    def clock_ms(self):
        return self._link.now


class Link:
    """Gazebo's topics and its one service. simd has started it, and ends this process if a wait here never does."""

    def __init__(self):
        self.now, self._node, self._latest, self._news = 0, Node(), {}, threading.Condition()
        self._speed = self._node.advertise("/speed", Double)
        while not (self._control(0, timeout_ms=100) and self._speed.has_connections()):
            pass
        self._node.subscribe(Model, "/joints", self._hear)
        self._node.subscribe(Image, "/camera", self._hear)
        while not self._step_within(0.0, seconds=1.0):  # The camera starts late, and misses the first steps.
            pass

    def simd_get_state(self):
        """Nothing here goes to a new process, whose Gazebo has a clock of its own."""

    def simd_set_state(self, state):
        pass

    def _control(self, ticks, timeout_ms):
        order = WorldControl(pause=True, multi_step=ticks)
        return self._node.request("/world/pointer/control", order, WorldControl, Boolean, timeout_ms)[0]

    def _hear(self, message):
        with self._news:
            self._latest[type(message)] = message
            self._news.notify()

    def _has_caught_up(self):
        stamps = [message.header.stamp for message in self._latest.values()]
        return [stamp.sec * 1000 + stamp.nsec // 10**6 for stamp in stamps] == [self.now] * 2

    def _step_within(self, speed, seconds):
        self._speed.publish(Double(data=speed))
        self.now += STEP_MS
        # A request holds the GIL, so its answer is stuck behind any callback. The clock says that it was obeyed.
        self._control(TICKS, timeout_ms=1)
        with self._news:
            return self._news.wait_for(self._has_caught_up, seconds)

    def step(self, speed):
        self._step_within(speed, seconds=None)

    @property
    def angle(self):
        return self._latest[Model].joint[0].axis1.position

    @property
    def frame(self):
        image = self._latest[Image]
        return np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
