"""Chunks of actions, skipped frames and `evaluate`. The robosuite works run in .venvs/robosuite."""

import functools
import time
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
POLICY_SECONDS, EPISODES, PARALLEL = 0.05, 6, 2


def _chunked(title, bench, local, table):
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
    size = {"width": 128, "height": 128}
    local = AddRenderObservation(gymnasium.make(CHEETAH, render_mode="rgb_array", **size))
    _chunked(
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


def robosuite_chunk(bench):
    from benchmarks.robosuite_tasks import Task

    make = functools.partial(Task, "Lift")
    _chunked(f"robosuite Lift, two cameras at 256 x 256, chunks of {CHUNK}", bench, make(), {"factory": make})


def _policy(observations, episodes=None):
    from benchmarks.robosuite_tasks import plan_batch

    time.sleep(POLICY_SECONDS)
    return plan_batch(observations)


def _plain_loop(tasks):
    successes = 0
    for make in tasks.values():
        env = make()
        for seed in range(EPISODES):
            observation, over = env.reset(seed=seed)[0], False
            while not over:
                for action in _policy({key: value[None] for key, value in observation.items()})[0]:
                    observation, _, won, timed_out, _ = env.step(action)
                    if over := won or timed_out:
                        break
            successes += won
        env.close()
    return successes


def _lockstep(tasks):
    """A batch of episodes at a time, until its longest is over."""
    successes = 0
    for make in tasks.values():
        envs = AsyncVectorEnv([make] * PARALLEL, context="spawn")
        for first in range(0, EPISODES, PARALLEL):
            observations, over = envs.reset(seed=first)[0], np.zeros(PARALLEL, bool)
            while not over.all():
                for actions in _policy(observations).swapaxes(0, 1):
                    observations, _, won, timed_out, _ = envs.step(actions)
                    successes, over = successes + (won & ~over).sum(), over | won | timed_out
                    if over.all():
                        break
        envs.close()
    return successes


def robosuite_evaluate(bench):
    from benchmarks.robosuite_tasks import TASKS, Task

    tasks, outcomes = {name: functools.partial(Task, name) for name in TASKS}, set()

    def evaluate(skips):
        job = {"action_chunk": CHUNK, "skip_unseen_frames": skips, "address": bench.daemon.address, "quiet": True}
        return simd_client.evaluate(_policy, tasks, EPISODES, parallel=PARALLEL, **job).overall.successes

    def episodes_an_hour(work, argument):
        began = time.perf_counter()
        outcomes.add(int(work(argument)))
        assert len(outcomes) == 1, "the contenders disagree on how many episodes succeed"
        return len(tasks) * EPISODES * 3600 / (time.perf_counter() - began)

    works = {
        "a plain loop": (_plain_loop, tasks),
        "lockstep on AsyncVectorEnv": (_lockstep, tasks),
        "evaluate": (evaluate, False),
        "evaluate, skipping": (evaluate, True),
    }
    measures = {name: functools.partial(episodes_an_hour, *work) for name, work in works.items()}
    compare(f"{EPISODES} episodes each of robosuite's Lift and Stack, starts included", "episodes/h", measures, 1)


WORKS = (chunk_pixels, chunk_states, robosuite_chunk, robosuite_evaluate)
