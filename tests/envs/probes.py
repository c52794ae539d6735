"""Small envs that show what simd did to them. Their ids are "probes:Name-v0"."""

import collections
import copy
import enum
import os
import random
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step number and a random draw. An episode has `length` steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=5, render_mode=None, step_seconds=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.length, self.render_mode, self.step_seconds = length, render_mode, step_seconds
        self.gain, self.steps, self.resets, self.renders = 1.0, 0, 0, 0
        self.threads = {threading.get_ident()}

    def observe(self):
        self.threads.add(threading.get_ident())
        return np.array([self.steps, self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.resets = 0, self.resets + 1
        return self.observe(), {"options": options} if options else {}

    def step(self, action):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self.steps += 1
        over = self.steps >= self.length
        return self.observe(), self.gain * int(action), over, False, {"is_success": True} if over else {}

    def render(self):
        self.renders += 1
        return np.full((16, 16, 3), self.np_random.integers(256), np.uint8)

    def pid(self):
        return os.getpid()

    def environ(self):
        return dict(os.environ)

    def draw_globals(self):
        return random.random(), np.random.random(), self.np_random.random()

    def fill(self, array):
        array[:] = 7

    def echo(self, *args, **kwargs):
        return args, kwargs


class Echo(gymnasium.Env):
    """Observes its action, which it overwrites afterwards."""

    def __init__(self, space=None):
        self.observation_space = space or spaces.Box(-1, 1, (2,))
        self.action_space = copy.deepcopy(self.observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        if isinstance(action, np.ndarray):
            action[...] = action
        return action, 0.0, False, False, {}


class Scripted(gymnasium.Env):
    """Returns from each step whatever `make_result(step number)` gives."""

    def __init__(self, script):
        self.observation_space, self.make_result = SCRIPTS.get(script) or _frames(FRAME_COUNTS[script])
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        zeros = spaces.unflatten(self.observation_space, np.zeros(spaces.flatdim(self.observation_space), np.uint8))
        return zeros, {"size": len((options or {}).get("blob", b""))}

    def step(self, action):
        self.steps += 1
        observation, reward, info = self.make_result(self.steps)
        return observation, reward, False, False, info


class Phase(enum.IntEnum):
    MID = 1


class Mode(enum.Enum):
    EASY, HARD = 1, 2


Pose = collections.namedtuple("Pose", "x y")


class Moded(Counter):
    """It writes each reward into one array."""

    def __init__(self, mode=Mode.EASY, folder=None, wait=0):
        super().__init__(length=99)
        self.mode, self.folder, self.wait, self.reward = mode, folder, wait, np.zeros(())

    def reset(self, **arguments):
        info = {"is_hard": self.mode is Mode.HARD, "mode": self.mode, "pose": Pose(1, 2.0)}
        return super().reset(**arguments)[0], {**info, "file": self.folder and self.folder / "b"}

    def step(self, action):
        self.reward += 1
        return self.observe(), self.reward, False, False, {}


gymnasium.register("Moded-v0", Moded, disable_env_checker=True)


def _reuse(step, array=np.zeros(1)):  # noqa: B008
    array[0] = step - 1
    return {"outer": {"inner": array}}, 0.0, {}


def _odd_info(step):
    values = {"f32": np.float32(1.5), "none": None, "raw": b"\0", "pair": (1, [2]), 7: "int key", "inf": float("inf")}
    return np.zeros(1), 0.0, {**values, "zero_d": np.array(3), "phase": Phase.MID, "lock": threading.Lock()}


def _shifting(step):
    """The types change now and then, which no short cut may overlook."""
    kinds = [1.0, 1, True, np.float64(1), np.float32(1), np.int64(1), np.ones(1), np.ones(1, "f4"), np.ones(2), 2**70]
    value = kinds[step // 4 % len(kinds)]
    return np.full(1, step, "f4" if step % 7 else "f8"), step, {"ab"[step // 9 % 2]: value}


def _frames(count):
    frame = spaces.Box(0, 255, (1080, 1920, 3), np.uint8)
    make = lambda step: ({str(i): np.full(frame.shape, i + step, np.uint8) for i in range(count)}, 0.0, {})  # noqa: E731
    return spaces.Dict({str(i): frame for i in range(count)}), make


_ONE = spaces.Box(-np.inf, np.inf, (1,), np.float32)
SCRIPTS = {
    "reuse": (spaces.Dict(outer=spaces.Dict(inner=spaces.Box(0, 100, (1,), np.float64))), _reuse),
    "odd_info": (_ONE, _odd_info),
    "shifting": (_ONE, _shifting),
    "nan": (_ONE, lambda step: (np.array([np.nan], "f4"), -np.inf if step % 2 else np.nan, {})),
    "misdeclared": (spaces.Dict(arm=_ONE), lambda step: ({"arm": np.full(1 if step < 4 else 3, 0.1)}, 0.0, {})),
    "zam": (
        spaces.Dict([(key, _ONE) for key in "zam"]),
        lambda step: ({key: np.full(1, ord(key), "f4") for key in "maz"}, 0.0, {}),
    ),
}
FRAME_COUNTS = {"five_frames": 5, "two_frames": 2, "one_frame": 1}  # Their spaces are too slow to make at import.


class Noise(Counter):
    """Its frames are too large for a link's packet, and small enough to share one gRPC message."""

    def __init__(self, length=7):
        super().__init__(length)
        self.observation_space = spaces.Box(0, 255, (120, 160, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)


class Picky(gymnasium.Env):
    def __init__(self, colour):
        raise KeyError(f"no such colour: {colour}")


class OutOfReach(ValueError):
    pass


class Arm(Counter):
    def step(self, action):
        if action == 9:
            raise OutOfReach("no IK solution", 9)
        return super().step(action)

    def load(self, path):
        open(path).close()

    def fail_twice(self):
        raise ExceptionGroup("both joints jammed", [ValueError(1), KeyError(2)])  # noqa: F821

    def blas_threads(self):
        import threadpoolctl

        np.ones((64, 64)) @ np.ones((64, 64))
        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())


for env_class in (Counter, Echo, Scripted, Noise, Picky, Arm):
    gymnasium.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)
