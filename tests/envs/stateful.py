"""Envs with the kinds of state that a new process has to get back. Their ids are "stateful:Name-v0"."""

import ctypes
import os
import signal
import threading
import time
import types

import gymnasium
import numpy as np
from gymnasium import spaces


class Workshop(gymnasium.Env):
    """Builds its robot in its first reset. Episodes end at random, and the info changes its form."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode="rgb_array", side=2, length=None):
        self.observation_space = spaces.Dict(
            state=spaces.Box(-np.inf, np.inf, (3,), np.float64), frame=spaces.Box(0, 255, (side, side), np.uint8)
        )
        self.action_space = spaces.Discrete(3)
        self.render_mode, self.side, self.length, self.gain = render_mode, side, length, 1.0

    def observe(self):
        state = np.array([self.position, self.np_random.random(), self.robot.mass * self.gain])
        return {"state": state, "frame": self.np_random.integers(256, size=(self.side, self.side), dtype=np.uint8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not hasattr(self, "robot"):
            self.robot = types.SimpleNamespace(mass=1.0)
        self.position, self.steps = (options or {}).get("start", 0.0), 0
        return self.observe(), {"start": self.position}

    def step(self, action):
        self.position, self.steps = self.position + int(action), self.steps + 1
        luck = self.np_random.random()
        info = {"luck": luck, **({"word": "x" * self.steps} if action == 2 else {})}
        over = self.steps >= self.length if self.length else luck < 0.25
        return self.observe(), self.gain * luck, over, False, info

    def render(self):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)

    def nudge(self, distance):
        self.position += distance
        return self.position

    def pid(self):
        return os.getpid()


class Treacherous(Workshop):
    """With a `fuse` file, its step `fatal_step` ends the process for as many times as the file says."""

    def __init__(self, fuse=None, fatal_step=3, diary=None, **kwargs):
        super().__init__(**{"length": 1000, **kwargs})
        self.fuse, self.fatal_step, self.diary = fuse, fatal_step, diary

    def write(self, line):
        if self.diary:
            with open(self.diary, "a") as diary:
                print(line, file=diary)

    def step(self, action):
        self.write(f"step {self.steps + 1}")
        if self.fuse and self.steps + 1 == self.fatal_step and (left := os.path.getsize(self.fuse)):
            os.truncate(self.fuse, left - 1)
            os.kill(os.getpid(), signal.SIGSEGV)
        if action == 60:
            ctypes.PyDLL(None).sleep(60)
        while action == 61 and not os.path.exists(f"{self.diary}.go"):
            time.sleep(0.01)
        return super().step(action)

    def poisoned_result(self):
        self.write("poisoned_result")
        return Poison()


class Poison:
    def __array__(self, dtype=None, copy=None):
        os.kill(os.getpid(), signal.SIGSEGV)


class Clocked(Workshop):
    """From its third step on, one value follows the clock."""

    def step(self, action):
        observation, *rest = super().step(action)
        observation["state"][1] += time.time() * (self.steps >= 3)
        return observation, *rest


class Curriculum(Workshop):
    """Each episode starts further on. Its level is outside Python's objects, where simd cannot find it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.level = 0

    level = property(
        lambda self: int(os.environ[f"LEVEL_{id(self)}"]),
        lambda self, level: os.environ.update({f"LEVEL_{id(self)}": str(level)}),
    )

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return super().reset(seed=seed, options={"start": float(self.level)})


class CurriculumWithHooks(Curriculum):
    def simd_get_state(self):
        return self.level

    def simd_set_state(self, state):
        self.level = state


class Shapeshifter(gymnasium.Env):
    """Changes its action space, and draws from it."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(10**6), spaces.Discrete(1000, seed=7)

    def reset(self, *, seed=None, options=None):
        if options:
            self.action_space = spaces.Discrete(options["task"], seed=1)
        return int(self.action_space.n), {}

    def step(self, action):
        if action == -1:
            self.action_space = spaces.Discrete(4, seed=2)
        return int(self.action_space.sample()), 0.0, False, False, {}

    def widen(self):
        self.action_space.n += 1


class Bare(spaces.Space):
    def __init__(self):
        pass


class Unusual(gymnasium.Env):
    """Has a space of its own, and may take its time to close, or end its process in its own way."""

    observation_space = action_space = Bare()

    def __init__(self, close_seconds=0.0, farewell=None):
        self.close_seconds, self.farewell = close_seconds, farewell

    def reset(self, *, seed=None, options=None):
        return "start", {}

    def step(self, action):
        threading.Thread(target=time.sleep, args=(600,), daemon=action in ("a", "b")).start()
        if action == "exec":
            os.execvp("sleep", ["sleep", "600"])
        if action in ("exit", "interrupt"):
            raise SystemExit(3) if action == "exit" else KeyboardInterrupt
        return action, 0.0, False, False, {}

    def close(self):
        time.sleep(self.close_seconds)
        if self.farewell:
            with open(self.farewell, "w") as file:
                file.write("written in close()")


for env_class in (Shapeshifter, Unusual, Workshop, Treacherous, Clocked, Curriculum, CurriculumWithHooks):
    gymnasium.register(f"{env_class.__name__}-v0", env_class, disable_env_checker=True)
