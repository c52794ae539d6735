"""The works that need robosuite's virtualenv: python -m benchmarks.on_robosuite WORK ROUNDS SECONDS"""

import functools
import sys
import time

import numpy as np
from gymnasium.vector import AsyncVectorEnv

import simd
import simd_client
from benchmarks.bench import Bench
from benchmarks.evaluating import compare_chunks
from benchmarks.measuring import compare
from benchmarks.robosuite_tasks import CHUNK, TASKS, Task, plan_batch

POLICY_SECONDS, PARALLEL = 0.05, 2
SEEDS, TURNS = 4, 12
"""A peer plays each seed once, and the evaluator in several turns. Neither is timed with its starts."""


class Recurring(Task):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed and seed % SEEDS)


def chunk(bench):
    make = functools.partial(Task, "Lift")
    compare_chunks(f"robosuite Lift, two cameras at 256 x 256, chunks of {CHUNK}", bench, make(), {"factory": make})


def _policy(observations, episodes=None):
    time.sleep(POLICY_SECONDS)
    return plan_batch(observations)


def _plain_loop(make):
    """The successes, and the seconds."""
    env, successes = make(), 0
    env.reset()
    env.step(env.action_space.sample())  # This compiles its controller.
    began = time.perf_counter()
    for seed in range(SEEDS):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            for action in _policy({key: value[None] for key, value in observation.items()})[0]:
                observation, _, won, timed_out, _ = env.step(action)
                if over := won or timed_out:
                    break
        successes += won
    seconds = time.perf_counter() - began
    env.close()
    return successes, seconds


def _lockstep(make):
    """A batch of episodes at a time, until its longest is over."""
    envs, successes = AsyncVectorEnv([make] * PARALLEL, context="spawn"), 0
    envs.reset()
    envs.step(envs.action_space.sample())
    began = time.perf_counter()
    for first in range(0, SEEDS, PARALLEL):
        observations, over = envs.reset(seed=first)[0], np.zeros(PARALLEL, bool)
        while not over.all():
            for actions in _policy(observations).swapaxes(0, 1):
                observations, _, won, timed_out, _ = envs.step(actions)
                successes, over = successes + (won & ~over).sum(), over | won | timed_out
                if over.all():
                    break
    seconds = time.perf_counter() - began
    envs.close()
    return successes, seconds


def evaluate(bench, against_lockstep=False):
    tasks, rates = {name: functools.partial(Recurring, name) for name in TASKS}, set()

    def episodes_an_hour(episodes, successes, seconds):
        rates.add(successes / episodes)
        assert len(rates) == 1, "the contenders disagree on how many episodes succeed"
        return episodes * 3600 / seconds

    def peer(play):
        return episodes_an_hour(len(tasks) * SEEDS, *np.sum(list(map(play, tasks.values())), axis=0))

    def timed_run(evaluator, episodes):
        """Its report, and the seconds until the first action."""
        asked, began = [], time.perf_counter()
        report = evaluator.run(lambda *rows: asked.append(time.perf_counter()) or _policy(*rows), episodes, quiet=True)
        return report, asked[0] - began

    def served():
        job = {"action_chunk": CHUNK, "skip_unseen_frames": True, "env_output": "hide", "address": bench.daemon.address}
        with simd_client.Evaluator(tasks, parallel=PARALLEL, **job) as evaluator:
            (_, cold), (report, warm) = timed_run(evaluator, 2), timed_run(evaluator, SEEDS * TURNS)
        print(f"The first action came after {cold:.2f} s, and in the second run after {warm:.2f} s")
        return episodes_an_hour(len(report.episodes), report.overall.successes, report.timing.seconds)

    name, play = ("lockstep on AsyncVectorEnv", _lockstep) if against_lockstep else ("a plain loop", _plain_loop)
    measures = {name: lambda: peer(play), "a warm evaluator, skipping": served}
    compare(f"robosuite's Lift and Stack, against {name}", "episodes/h", measures, 1)


WORKS = {"chunk": chunk, "evaluate": evaluate, "lockstep": functools.partial(evaluate, against_lockstep=True)}

if __name__ == "__main__":
    work, rounds, seconds = sys.argv[1:]
    with simd.local() as daemon:
        WORKS[work](Bench(daemon, int(rounds), float(seconds)))
