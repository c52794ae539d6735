"""Chunks of actions, skipped frames and `evaluate`."""

import functools
import os
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import AddRenderObservation

import simd_client
from benchmarks.bench import CHEETAH, makers
from benchmarks.measuring import compare, rate, stepper

CHUNK = 8


def compare_chunks(title, bench, local, table):
    """Against the same actions one by one, in this process."""
    local.action_space.seed(0)
    actions = np.array([local.action_space.sample() for _ in range(CHUNK)])

    def steps(env, calls):
        for call in calls:
            if any(env.step(call)[2:4]):
                env.reset()
        return CHUNK

    contenders = {"one by one": (local, actions)}
    for name, skips in (("simd, chunks", False), ("simd, chunks and skipping", True)):
        keys = {"action_chunk": CHUNK, "skip_unseen_frames": skips}
        contenders[name] = simd_client.make({**table, **keys}, address=bench.daemon.address), [actions]
    measures = {}
    for name, (env, calls) in contenders.items():
        env.reset(seed=0)
        steps(env, calls)
        measures[name] = functools.partial(rate, functools.partial(steps, env, calls), bench.seconds)
    compare(title, "steps/s", measures, bench.rounds)
    for env, _ in contenders.values():
        env.close()


def chunk_pixels(bench):
    os.environ.setdefault("MUJOCO_GL", "egl")
    size = {"width": 128, "height": 128}
    local = AddRenderObservation(gymnasium.make(CHEETAH, render_mode="rgb_array", **size))
    compare_chunks(
        f"{CHEETAH} at 128 x 128, chunks of {CHUNK}", bench, local, {"id": CHEETAH, "pixels": True, "kwargs": size}
    )


def chunk_states(bench):
    peer = AsyncVectorEnv(makers(CHEETAH, 8), context="fork")
    ours = bench.remote({"id": CHEETAH, "action_chunk": CHUNK}, 8)
    steps = {"AsyncVectorEnv, one by one": (stepper(peer), 1), "simd, chunks": (stepper(ours), CHUNK)}
    measures = {name: lambda s=step, n=actions: n * rate(s, bench.seconds) for name, (step, actions) in steps.items()}
    compare(f"8 x {CHEETAH}, a process each, chunks of {CHUNK}", "steps/s", measures, bench.rounds)
    peer.close()
    ours.close()


def policy_server(bench):
    """Episodes of four steps, against a server that takes 100 ms for each. `evaluate` pays for its starts."""
    connections, episodes, steps = 8, 240, 4

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.read(1):
                time.sleep(0.1)
                self.wfile.write(b".")

    def make_policy():
        connection = socket.create_connection(server.server_address)

        def act(observation, episode=None):
            connection.send(b".")
            connection.recv(1)
            return observation[:1]

        return act

    def loop(seeds):
        env, act = gymnasium.make("Pendulum-v1"), make_policy()
        for seed in seeds:
            observation = env.reset(seed=seed)[0]
            for _ in range(steps):
                observation = env.step(act(observation))[0]
        return len(seeds)

    def in_threads():
        with ThreadPoolExecutor(connections) as pool:
            return sum(pool.map(loop, [range(first, episodes, connections) for first in range(connections)]))

    def served():
        job = {"max_steps": steps, "quiet": True, "address": bench.daemon.address}
        policy = simd_client.per_episode(make_policy, connections)
        return len(simd_client.evaluate(policy, ["Pendulum-v1"], episodes, **job).episodes)

    simd_client.make("Pendulum-v1", address=bench.daemon.address).close()  # A daemon's very first start is slower.
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        plays = {"8 threads, a plain loop each": in_threads, "a plain loop": lambda: loop(range(8)), "evaluate": served}
        measures = {name: functools.partial(rate, play, 1e-3) for name, play in plays.items()}
        compare("A policy server that takes 100 ms", "episodes/s", measures, min(bench.rounds, 3))
        server.shutdown()


def counted_resets(bench):
    """The same env, with a seed that decides and with one that does not."""

    def play(counts):
        job = {"parallel": 8, "quiet": True, "address": bench.daemon.address}
        tasks = {"a": functools.partial(Waiting, counts)}
        return len(simd_client.evaluate(lambda rows, _: np.zeros((len(rows), 1)), tasks, 50, **job).episodes)

    names = {"the seed decides": False, "it counts its resets": True}
    measures = {name: functools.partial(rate, functools.partial(play, counts), 1e-3) for name, counts in names.items()}
    compare("50 episodes on 8 instances, where a reset takes a tenth of one", "episodes/s", measures, 1)


class Waiting(gymnasium.Env):
    """It sleeps, so that eight do not compete for cores."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, counts):
        self.counts, self.resets = counts, 0

    def reset(self, *, seed=None, options=None):
        time.sleep(0.1)
        self.resets += 1
        self.start = np.float32([np.sin(self.resets if self.counts else seed)])
        return self.start, {}

    def step(self, action):
        time.sleep(1.0)
        return self.start, 0.0, True, False, {}


def _in_its_venv(suite, work, bench):
    python = Path(__file__).parents[1] / f".venvs/{suite}/bin/python"
    command = [python, "-m", f"benchmarks.on_{suite}", work, str(bench.rounds), str(bench.seconds)]
    subprocess.run(command, env={"MUJOCO_GL": "egl", **os.environ}, check=True)


def robosuite_chunk(bench):
    _in_its_venv("robosuite", "chunk", bench)


def robosuite_evaluate(bench):
    _in_its_venv("robosuite", "evaluate", bench)


def robosuite_lockstep(bench):
    _in_its_venv("robosuite", "lockstep", bench)


def lerobot_pusht(bench):
    _in_its_venv("lerobot", "pusht", bench)


def lerobot_aloha(bench):
    _in_its_venv("lerobot", "aloha", bench)


WORKS = (
    *(chunk_pixels, chunk_states, policy_server, counted_resets),
    *(robosuite_chunk, robosuite_evaluate, robosuite_lockstep, lerobot_pusht, lerobot_aloha),
)
