"""What starting, holding and idling cost."""

import contextlib
import functools
import time

import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks.bench import CHEETAH, makers
from benchmarks.measuring import compare, rate, stepper


def megabytes(processes):
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def start(bench):
    pss = {}

    def time_to_reset(name, make, processes):
        started = time.perf_counter()
        with contextlib.closing(make()) as envs:
            envs.reset()
            seconds = time.perf_counter() - started
            rate(stepper(envs), 0.2)
            pss.setdefault(name, []).append(megabytes(processes(envs)) / 8)
        return seconds

    ways = {
        "AsyncVectorEnv (spawn)": (
            lambda: AsyncVectorEnv(makers(CHEETAH, 8), context="spawn"),
            lambda envs: [psutil.Process(process.pid) for process in envs.processes],
        ),
        # With the keepers and the template.
        "simd": (lambda: bench.remote(CHEETAH, 8), lambda _: psutil.Process(bench.daemon.pid).children(recursive=True)),
    }
    bench.remote(CHEETAH, 1).close()
    rounds = min(bench.rounds, 5)
    timings = {name: functools.partial(time_to_reset, name, *way) for name, way in ways.items()}
    compare(f"Time until 8 more {CHEETAH} are reset", "seconds", timings, rounds)
    compare("Memory (PSS) per worker", "MB", {name: sizes.pop for name, sizes in pss.items()}, rounds)


def halfcheetah1024(bench):
    own, daemon = psutil.Process(), psutil.Process(bench.daemon.pid)
    remote = bench.remote(CHEETAH, 1024, envs_per_process="auto")
    rate(stepper(remote), 1)
    of_simd = megabytes([own, daemon, *daemon.children(recursive=True)])
    local = SyncVectorEnv(makers(CHEETAH, 1024))
    rate(stepper(local), 1)
    sizes = {"SyncVectorEnv": megabytes([own]), "simd, with the trainer and the daemon": of_simd}
    bench.race(f"1,024 x {CHEETAH}", {"SyncVectorEnv": local, "simd, same host": remote})
    compare(f"Memory (PSS) of 1,024 x {CHEETAH}", "MB", {name: lambda s=size: s for name, size in sizes.items()}, 1)


def idle(bench):
    with bench.remote("CartPole-v1", 64, "grpc") as envs:
        envs.reset()
        daemon = psutil.Process(bench.daemon.pid)
        daemon.cpu_percent(3)
        print(f"\nWith 64 idle instances the daemon uses {daemon.cpu_percent(15):.1f}% of one core")


WORKS = (start, halfcheetah1024, idle)
