"""What every piece of work is given."""

import functools
import resource

import gymnasium
import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import simd_client
from benchmarks.measuring import race

OPEN_FILES = 1024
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


def makers(env_id, count, **kwargs):
    return [functools.partial(gymnasium.make, env_id, **kwargs)] * count


class Bench:
    def __init__(self, daemon, rounds, seconds):
        self.daemon, self.rounds, self.seconds = daemon, rounds, seconds
        self.race = functools.partial(race, rounds=rounds, seconds=seconds)

    def remote(self, env, count, transport="local", **keywords):
        return simd_client.make_vec(env, count, address=self.daemon.address, transport=transport, **keywords)

    def a_process_each(self, env_id, count, **kwargs):
        contenders = {"AsyncVectorEnv": AsyncVectorEnv(makers(env_id, count, **kwargs), context="fork")}
        limit_open_files(OPEN_FILES + psutil.Process().num_fds())  # The peer's own do not count against simd.
        contenders["simd, same host"] = self.remote(env_id, count, **kwargs)
        contenders["simd, gRPC"] = self.remote(env_id, count, "grpc", **kwargs)
        return contenders

    def sharing_processes(self, env_id, count):
        import envpool

        subprocesses = {"AsyncVectorEnv": AsyncVectorEnv(makers(env_id, count), context="fork")} if count <= 64 else {}
        return {
            "SyncVectorEnv": SyncVectorEnv(makers(env_id, count)),
            **subprocesses,
            "envpool": envpool.make_gymnasium(env_id, num_envs=count),
            "simd, same host": self.remote(env_id, count, envs_per_process="auto"),
            "simd, gRPC": self.remote(env_id, count, "grpc", envs_per_process="auto"),
        }
