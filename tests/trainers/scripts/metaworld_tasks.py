"""One Meta-World env, whose tasks go to the trainer and back."""

import pickle
import sys
from pathlib import Path

import metaworld

import simd_client

benchmark = metaworld.MT1("pick-place-v3", seed=1)


def make():
    env = benchmark.train_classes["pick-place-v3"]()
    env.tasks = benchmark.train_tasks
    return env


env = simd_client.make(make) if sys.argv[1] == "simd" else make()
env.action_space.seed(1)
results, goals = [], set()
for index in (3, 4):
    assert type(env.tasks[index]) is metaworld.Task
    env.set_task(env.tasks[index])
    results.append(env.reset())
    goals.add(tuple(results[-1][0][-3:]))
    results += [env.step(env.action_space.sample()) for _ in range(20)]
    results.append((env.observation_space.low, env.observation_space.high))
assert len(goals) == 2
env.close()
Path("results.pickle").write_bytes(pickle.dumps(results))
