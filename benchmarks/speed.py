"""simd beside its peers: python -m benchmarks.speed [WORK...]"""

import argparse
import contextlib
import functools
import importlib.util
import os
import resource
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import simd
import simd_client
from benchmarks.measuring import compare, describe_machine, race, rate, stepper

OPEN_FILES = 1024
WORKS = (
    *("cheetah8", "cheetah1", "sb3", "pixels", "quality", "cameras", "first_ready", "start"),
    *("cartpole25", "cartpole250", "gateway", "idle"),
)
CHEETAH = "HalfCheetah-v5"
PIXELS = {"kwargs": {"width": 84, "height": 84}, "pixels": True}
CONFIG = {
    "envs": {
        "reacher": {"id": "Reacher-v5", **PIXELS},
        "cheetah-full": {"id": CHEETAH, **PIXELS},
        "cheetah-fast": {"id": CHEETAH, **PIXELS, "render_quality": "fast"},
    }
}


def limit_open_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def make_reacher():
    env = gymnasium.make("Reacher-v5", render_mode="rgb_array", **PIXELS["kwargs"])
    return gymnasium.wrappers.AddRenderObservation(env)


class Works:
    def __init__(self, daemon, rounds, seconds):
        self.daemon, self.rounds, self.seconds = daemon, rounds, seconds
        self.race = functools.partial(race, rounds=rounds, seconds=seconds)

    def remote(self, env, count, transport="local", **kwargs):
        return simd_client.make_vec(env, count, address=self.daemon.address, transport=transport, **kwargs)

    def everyone(self, env_id, count, spawn=False):
        makers = [functools.partial(gymnasium.make, env_id)] * count
        contenders = {"AsyncVectorEnv (fork)": AsyncVectorEnv(makers, context="fork")}
        if spawn:
            contenders["AsyncVectorEnv (spawn)"] = AsyncVectorEnv(makers, context="spawn")
        contenders["SyncVectorEnv"] = SyncVectorEnv(makers)
        limit_open_files(OPEN_FILES + psutil.Process().num_fds())  # The peers' own do not count against simd.
        contenders["simd, same host"] = self.remote(env_id, count)
        contenders["simd, gRPC"] = self.remote(env_id, count, "grpc")
        return contenders

    def cheetah8(self):
        contenders = self.everyone(CHEETAH, 8, spawn=True)
        if importlib.util.find_spec("envpool"):
            import envpool

            contenders["envpool"] = envpool.make_gymnasium(CHEETAH, num_envs=8)
        self.race(f"8 x {CHEETAH}", contenders)

    def cheetah1(self):
        self.race(f"1 x {CHEETAH}", self.everyone(CHEETAH, 1))

    def sb3(self):
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import SubprocVecEnv

        contenders = {
            "SubprocVecEnv": make_vec_env(CHEETAH, 8, vec_env_cls=SubprocVecEnv),
            "DummyVecEnv": make_vec_env(CHEETAH, 8),
            "simd, same host": simd_client.sb3.make_vec_env(CHEETAH, 8, address=self.daemon.address),
        }
        self.race(f"SB3 VecEnv, 8 x {CHEETAH}", contenders)

    def pixels(self):
        with self.remote("reacher", 1) as probe:
            backend = probe.call("mujoco_renderer.viewer.backend")[0]
        os.environ.update(MUJOCO_GL=backend)
        contenders = {
            "AsyncVectorEnv (spawn)": AsyncVectorEnv([make_reacher] * 4, context="spawn"),
            "simd, same host": self.remote("reacher", 4),
        }
        self.race("4 x Reacher-v5, 84 x 84 pixels", contenders)

    def quality(self):
        contenders = {f'render_quality = "{name}"': self.remote(f"cheetah-{name}", 4) for name in ("full", "fast")}
        self.race(f"4 x {CHEETAH}, 84 x 84 pixels", contenders)

    def cameras(self):
        self.race("8 cheap envs with four 640 x 480 cameras", self.everyone("benchmarks.envs:Cameras-v0", 8))

    def first_ready(self):
        with (
            self.remote("benchmarks.envs:Uneven-v0", 8) as lockstep,
            self.remote("benchmarks.envs:Uneven-v0", 8) as eager,
        ):
            eager.async_reset(seed=0)

            def step_first_four():
                eager.send(np.zeros((4, 4), np.float32), eager.recv(4)[5])
                return 4

            steps = {"lockstep": stepper(lockstep), "first 4 ready": step_first_four}
            measures = {name: functools.partial(rate, step, self.seconds) for name, step in steps.items()}
            compare("8 envs with uneven step times", "steps/s", measures, self.rounds)

    def start(self):
        pss = {}

        def time_to_reset(name, make, pids):
            started = time.perf_counter()
            with contextlib.closing(make()) as envs:
                envs.reset()
                seconds = time.perf_counter() - started
                rate(stepper(envs), 0.2)
                pss.setdefault(name, []).append(sum(p.memory_full_info().pss for p in pids(envs)) / 8e6)
            return seconds

        makers = [functools.partial(gymnasium.make, CHEETAH)] * 8
        ways = {
            "AsyncVectorEnv (spawn)": (
                lambda: AsyncVectorEnv(makers, context="spawn"),
                lambda envs: [psutil.Process(process.pid) for process in envs.processes],
            ),
            # With the keepers and the template.
            "simd": (
                lambda: self.remote(CHEETAH, 8),
                lambda _: psutil.Process(self.daemon.pid).children(recursive=True),
            ),
        }
        self.remote(CHEETAH, 1).close()
        rounds = min(self.rounds, 5)
        timings = {name: functools.partial(time_to_reset, name, *way) for name, way in ways.items()}
        compare(f"Time until 8 more {CHEETAH} are reset", "seconds", timings, rounds)
        compare("Memory (PSS) per worker", "MB", {name: sizes.pop for name, sizes in pss.items()}, rounds)

    def cartpole25(self):
        self.race("25 x CartPole-v1", self.everyone("CartPole-v1", 25))

    def cartpole250(self):
        self.race("250 x CartPole-v1", self.everyone("CartPole-v1", 250))

    def gateway(self):
        for count, kwargs in ((25, {"cameras": 1, "width": 160, "height": 120}), (8, {})):
            with self.remote("benchmarks.envs:Cameras-v0", count, "grpc", **kwargs) as envs:
                size = sum(space.low.nbytes for space in envs.single_observation_space.values())
                step, admin = stepper(envs), simd_client.Admin(self.daemon.address)
                rates = [rate(step, self.seconds) for _ in range(self.rounds)]
                load = threading.Thread(target=rate, args=(step, 6))
                load.start()
                latencies = []
                while load.is_alive():
                    started = time.perf_counter()
                    admin.status()
                    latencies.append(time.perf_counter() - started)
                    time.sleep(0.005)
            steps = np.median(rates)
            print(f"\nOne gateway, {count} envs with {size / 1e3:,.0f} kB of pixels")
            print(f"  {steps:,.0f} steps/s ({steps / count:,.0f} each), {steps * size / 1e6:,.0f} MB/s")
            print(f"  GET /v1/status meanwhile: p99 {np.percentile(latencies, 99) * 1e3:.0f} ms of {len(latencies)}")

    def idle(self):
        with self.remote("CartPole-v1", 64, "grpc") as envs:
            envs.reset()
            daemon = psutil.Process(self.daemon.pid)
            daemon.cpu_percent(3)
            print(f"\nWith 64 idle instances the daemon uses {daemon.cpu_percent(30):.1f}% of one core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contender in each round")
    args = parser.parse_args()
    if set(args.works) - set(WORKS):
        parser.error(f"choose from {', '.join(WORKS)}")
    if len(args.works) == 1:
        limit_open_files(OPEN_FILES)
        with simd.local(CONFIG) as daemon:
            getattr(Works(daemon, args.rounds, args.seconds), args.works[0])()
        return
    describe_machine()
    # A process each, so that no peer forks after another work's GL context or threads.
    for name in args.works or WORKS:
        options = [f"--rounds={args.rounds}", f"--seconds={args.seconds}"]
        result = subprocess.run([sys.executable, "-m", "benchmarks.speed", name, *options], stderr=subprocess.PIPE)
        if result.returncode:
            sys.exit(result.stderr.decode())


if __name__ == "__main__":
    main()
