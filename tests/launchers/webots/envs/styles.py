"""Envs in the styles that Webots users write, for the example's world."""

import contextlib
import os
import socket
import struct

import numpy as np
from controller import Supervisor

try:
    import gym
except ImportError:
    import gymnasium as gym


class OldStyle(Supervisor, gym.Env):
    """As in Webots' own sample: its `step` hides the robot's, it takes no seed, and it ignores a -1."""

    def __init__(self, length=3):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.period, self.length = int(self.getBasicTimeStep()), length

    def reset(self):
        self.simulationResetPhysics()
        self.simulationReset()
        super().step(self.period)
        self.steps = 0
        return np.array([self.getTime()], np.float32)

    def step(self, action):
        super().step(self.period)
        self.steps += 1
        return np.array([self.getTime()], np.float32), 1.0, self.steps >= self.length, {}


class DeepbotsStyle(OldStyle):
    """As in deepbots: a made-up first observation, lists for arrays, no info, and `exit()` on a -1."""

    def reset(self):
        super().reset()
        return [0.0]

    def step(self, action):
        if super(Supervisor, self).step(self.period) == -1:
            exit()
        return [self.getTime()], 1, False, None


def passing_on(**kwargs):
    """Its signature hides that the env takes no render_mode."""
    return OldStyle(**kwargs)


def probe():
    from beacon import BeaconEnv

    class Probe(BeaconEnv):
        def webots_pid(self):
            """The process at the other end of the controller library's socket."""
            for fd in map(int, os.listdir("/proc/self/fd")):
                with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM) as link:
                    if "webots" in os.fsdecode(link.getpeername()):
                        return struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

        def environ(self):
            return dict(os.environ)

        def robot_name(self):
            return self.supervisor.getName()

        def beacon_place(self):
            return self.beacon.getField("translation").getSFVec3f()[:2]

        def dismissed_in(self, method):
            self.supervisor.worldReload()
            if method == "Driver.step":
                from vehicle import Driver

                Driver.step(self.supervisor)
            else:
                getattr(self.supervisor, method)(*[self.period] * (method != "stepEnd"))

        def noise(self):
            return self.supervisor.getNoise()

        def state_in_a_call(self, pid):
            """Webots' state just after a call that is no step."""
            self.supervisor.getSelf()
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0]

        def vanish(self):
            os._exit(0)

    return Probe(render_mode="rgb_array")
