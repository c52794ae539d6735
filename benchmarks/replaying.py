"""What keeping a journal costs, and what a recovery does."""

import functools
import os
import signal
import time
import warnings

import gymnasium
import psutil

import simd_client
from benchmarks.bench import CHEETAH
from benchmarks.measuring import compare, stepper
from tests.support.daemon import ENVS


def journal(bench):
    for work in ((CHEETAH, 8, 1), (CHEETAH, 8, "auto"), ("reacher", 4, 1)):
        _race(bench, *work)


def carrying(bench):
    """Envs that have state to carry, or many resets."""
    for name in ("stacks:cleanrl", "stacks:atari_of_sb3", "ale_py:ALE/Pong-v5"):
        _race(bench, name, 8, 1)
    _race(bench, "CartPole-v1", 64, "auto")


def _race(bench, name, count, per_process):
    env = {"factory": name, "path": str(ENVS)} if name.startswith("stacks:") else name
    make = functools.partial(bench.remote, env, count, envs_per_process=per_process)
    contenders = {f'on_crash="{mode}"': make(on_crash=mode) for mode in ("raise", "replay")}
    bench.race(f"The journal, {count} x {name}, envs_per_process={per_process}", contenders)


def journal_memory(bench):
    with bench.remote(CHEETAH, 50, envs_per_process="auto", on_crash="replay") as envs:
        step, sizes = stepper(envs), []
        for _ in range(20):
            for _ in range(1000):
                step()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
    print(
        f"\nWith journals the trainer holds {sizes[4]:.0f} MB after 250,000 steps, and {sizes[-1]:.0f} after a million"
    )
    for name, count in ((CHEETAH, 1), (CHEETAH, 8)):
        with bench.remote(name, count, envs_per_process="auto", on_crash="replay") as envs:
            envs.reset(seed=0)
            log, marks = envs._simd_session.envs.log, []
            for _ in range(2):  # The first fills what stays in memory.
                steps, before = 0, log.stored_bytes
                while log.stored_bytes < before + 300_000:
                    for _ in range(100):
                        envs.step(envs.action_space.sample())
                    steps += 100 * count
                marks.append((log.stored_bytes - before) / steps)
        print(f"The history of {count} x {name} grows by {marks[-1]:.0f} bytes for each step of an env")


def recovery(bench):
    warnings.simplefilter("ignore", simd_client.SimdWarning)
    local, admin = gymnasium.make(CHEETAH), simd_client.Admin(bench.daemon.address)
    actions = [local.action_space.sample() for _ in range(999)]

    def play(env):
        env.reset(seed=0)
        for action in actions:
            env.step(action)

    def timed(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def recover():
        with simd_client.make(CHEETAH, address=bench.daemon.address, on_crash="replay") as env:
            play(env)
            os.kill(admin.instance(env.instance_id)["pid"], signal.SIGKILL)
            return timed(lambda: env.step(actions[0]))

    def start():
        started = time.perf_counter()
        with simd_client.make(CHEETAH, address=bench.daemon.address) as env:
            env.reset()
            return time.perf_counter() - started

    measures = {"a local loop": lambda: timed(lambda: play(local)) * 1e3, "a start": lambda: start() * 1e3}
    compare(f"Recovery at step 999 of {CHEETAH}", "ms", {**measures, "the recovery": lambda: recover() * 1e3}, 5)


WORKS = (journal, carrying, journal_memory, recovery)
