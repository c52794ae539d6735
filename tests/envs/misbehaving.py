"""An env that does whatever harm its action, its reset options or its constructor's `on_start` names."""

import ctypes
import os
import pathlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory

import gymnasium
import numpy as np
from gymnasium import spaces

FINE, SEGFAULT, EXIT, HOLD_GIL, STOP, SLOW, HOG, FLOOD, END, FORK = range(10)
MB = 10**6

# Takes 20 MB more for each line that it reads, below a shell, so that it is the worker's grandchild.
LEAKER = "import sys; kept = []\nfor _ in sys.stdin: kept.append(b'x' * 20_000_000); print(flush=True)"
STUBBORN = "trap '' TERM; setsid sh -c \"trap '' TERM; (sleep 600 &); sleep 600\" & sleep 600"


class Misbehaving(gymnasium.Env):
    def __init__(self, on_start=FINE, fuse=None, leak=False, stubborn_children=False, hold_mb=0, debris=False):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Discrete(10)
        self.gain, self.on_reset, self.held = 1.0, FINE, [b"x" * hold_mb * MB]
        print("the simulator is starting")
        if debris:
            markers = [pathlib.Path.home() / "simd-test.crashed", pathlib.Path(tempfile.gettempdir(), "crashed")]
            while any(marker.exists() for marker in markers):
                time.sleep(1)
            for marker in markers:
                marker.touch()
        if stubborn_children:
            subprocess.Popen(["sh", "-c", STUBBORN])
        command = ["sh", "-c", '"$0" -S -c "$1"; true', sys.executable, LEAKER]
        self.leaker = leak and subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        if fuse is None or os.path.exists(fuse):
            self.misbehave(on_start)

    def misbehave(self, how):
        if how == SEGFAULT:
            print("about to touch address 0")
            ctypes.string_at(0)
        elif how == EXIT:
            sys.exit(0)
        elif how == HOLD_GIL:
            print("stuck in the solver")
            ctypes.PyDLL(None).system(b"sleep 600")
        elif how == STOP:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif how == SLOW:
            print("taking my time")
            time.sleep(1.5)
        elif how == HOG:
            self.held.append(b"x" * 300 * MB)
            time.sleep(600)
        elif how == FORK and (child := os.fork()):
            os.waitpid(child, 0)  # The child returns to whoever called the env.
        elif how == FLOOD:
            for _ in range(2000):
                sys.stdout.write("x" * 9999 + "\n")

    def observe(self):
        return np.array([self.steps, self.np_random.random(), self.gain * (random.random() + np.random.random())])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        self.misbehave((options or {}).get("do", self.on_reset))
        if self.leaker:
            self.leaker.stdin.write(b"\n")
            self.leaker.stdout.readline()
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.misbehave(action)
        self.steps += 1
        return self.observe(), self.gain, bool(action == END), False, {}

    def share_memory(self):
        self.held.append(SharedMemory(create=True, size=MB))
        return self.held[-1].name

    def compute_reward(self, achieved, desired, infos):
        return self.gain * (achieved - desired)


gymnasium.register("Misbehaving-v0", Misbehaving, disable_env_checker=True)
