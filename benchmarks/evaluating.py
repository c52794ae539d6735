"""Chunks of actions, skipped frames and `evaluate`."""

import functools
import os
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers import AddRenderObservation

import simd_client
from benchmarks.bench import CHEETAH, makers
from benchmarks.measuring import compare, rate, stepper

ROBOSUITE_PYTHON = Path(__file__).parents[1] / ".venvs/robosuite/bin/python"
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


def _on_robosuite(work, bench):
    command = [ROBOSUITE_PYTHON, "-m", "benchmarks.on_robosuite", work, str(bench.rounds), str(bench.seconds)]
    subprocess.run(command, env={"MUJOCO_GL": "egl", **os.environ}, check=True)


def robosuite_chunk(bench):
    _on_robosuite("chunk", bench)


def robosuite_evaluate(bench):
    _on_robosuite("evaluate", bench)


def robosuite_lockstep(bench):
    _on_robosuite("lockstep", bench)


WORKS = (chunk_pixels, chunk_states, robosuite_chunk, robosuite_evaluate, robosuite_lockstep)
