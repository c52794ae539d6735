"""Envs for chunks, skipped frames and evaluations."""

import os
import signal
import time
from collections import deque
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces
from scenes import Ball


class Walk(gymnasium.Env):
    """Walks along a line. It succeeds only while it is near its goal, and its episodes differ in length.

    A file in `faults` that is named "KIND.SEED.STEP" or "KIND.SEED.STEP.always" strikes there.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)  # It returns float64, as robosuite does.
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, key="success", faults=None, seconds=0.0, repeats=True):
        self.key, self.faults, self.seconds, self.repeats = key, faults, seconds, repeats

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps, self.place = seed, 0, 0.0
        self.goal = (options or {}).get("goal", self.np_random.uniform(1, 9))
        self.length = int(self.np_random.integers(5, 14))
        return np.array([self.place, self.goal]), {"prompt": f"go to {self.goal:.2f}", "pid": self._pid()}

    def _pid(self):
        return None if self.repeats else os.getpid()

    def step(self, action):
        self.steps += 1
        self._strike()
        time.sleep(self.seconds)
        self.place += float(action[0])
        info = {self.key: float(abs(self.place - self.goal) < 0.3)} if self.key else {}
        return np.array([self.place, self.goal]), self.place / 7, False, self.steps >= self.length, info

    def _strike(self):
        for fault in Path(self.faults).glob(f"*.{self.seed}.{self.steps}*") if self.faults else ():
            if fault.suffix != ".always":
                fault.unlink()
            if fault.name.startswith("raise"):
                raise ArithmeticError("<b>unstable</b>")
            os.kill(os.getpid(), signal.SIGSEGV)


class Echo(gymnasium.Env):
    """Observes its action, whatever the space."""

    def __init__(self, space):
        self.action_space = self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 1.0, False, False, {"success": action in self.action_space}


class Rolling(Ball):
    """Draws in its step, as robosuite does, with two cameras. It ends at step `ends_at`."""

    def __init__(self, ends_at=0, shrinks=False, draws_every=1, render_mode="rgb_array"):
        super().__init__((1, 0, 0), render_mode=render_mode)
        self.ends_at, self.shrinks, self.draws_every = ends_at, shrinks, draws_every
        side = 16 if shrinks else 32
        self.observation_space = spaces.Dict(
            top=spaces.Box(0, 255, (side, side, 3), np.uint8), free=spaces.Box(0, 255, (3, 32, 32), np.uint8)
        )

    def _observe(self):
        top = self.render()[:: 1 + self.shrinks, :: 1 + self.shrinks].copy()
        viewer = self.mujoco_renderer.viewer
        viewer.cam.lookat[:], viewer.cam.distance = (0.3, 0, 0.4), 5
        return {"top": top, "free": viewer.render("rgb_array", -1)[::-1, ::-1].transpose(2, 0, 1).copy()}

    def reset_model(self):
        self.steps = 0
        super().reset_model()
        self.seen = self._observe()
        return self.seen

    def step(self, action):
        super().step(action / 20)
        self.steps += 1
        self.seen = self.seen if self.steps % self.draws_every else self._observe()
        return self.seen, 1.0, self.steps == self.ends_at, False, {"success": self.steps == self.ends_at}


class OwnStack(gymnasium.Wrapper):
    """Stacks three frames along their channels and scales them, in a way that simd does not know."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 1, (9, 32, 32))
        self.frames = deque(maxlen=3)

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.frames.extend([observation["free"]] * 3)
        return np.concatenate(self.frames) / np.float32(255), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        self.frames.append(observation["free"])
        return np.concatenate(self.frames) / np.float32(255), *rest


class Counting(Rolling):
    """Counts the frames that MuJoCo has really drawn in its process."""

    drawn = []

    def __init__(self):
        if not self.drawn:
            render = mujoco.mjr_render
            mujoco.mjr_render = lambda *args, **kwargs: self.drawn.append(render(*args, **kwargs))
        super().__init__()

    def frames_drawn(self):
        return len(self.drawn)


class Collector(gymnasium.Wrapper):
    """From its episode `begins_at` on, it gives each frame to `keep`."""

    def __init__(self, env, keep, kept=None, begins_at=1):
        super().__init__(env)
        self.keep, self.kept, self.begins_at, self.resets = keep, kept or [], begins_at, 0

    def reset(self, **arguments):
        self.resets += 1
        return self.env.reset(**arguments)

    def step(self, action):
        result = self.env.step(action)
        if self.resets >= self.begins_at:
            self.keep(self.kept, result[0]["top"])
        return result

    def close(self):
        getattr(self.kept, "close", list)()
        super().close()


class Clocked(gymnasium.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        self.latest = time.perf_counter()
        return *results, {**info, "time": self.latest}


class Glaring(gymnasium.Wrapper):
    """Its reward depends on every frame."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(observation["top"].mean()), *rest
