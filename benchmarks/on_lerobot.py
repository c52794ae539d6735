"""The works that need LeRobot's virtualenv: python -m benchmarks.on_lerobot WORK"""

import contextlib
import functools
import sys
import time

import numpy as np
from lerobot.envs.configs import AlohaEnvConfig, PushtEnvConfig
from lerobot.scripts.lerobot_eval import eval_policy

import simd
import simd_client.lerobot
from benchmarks.lerobot_policies import lerobots_arguments, small_policy, vector_env
from benchmarks.measuring import compare


def race(title, daemon, env_config, chunk, episodes, batches, parallel):
    """Both are timed warm. `batches` has each size for `eval_policy`, with whether its envs get processes."""
    policy, *processors = small_policy("act", env_config, chunk_size=chunk, n_action_steps=chunk)
    arguments, rewards = lerobots_arguments(env_config, policy, *processors), []

    def episodes_an_hour(play):
        began = time.perf_counter()
        rewards.append(play())
        assert np.isclose(rewards[-1], rewards[0], rtol=0.05), f"the contenders' rewards differ: {rewards}"
        return episodes * 3600 / (time.perf_counter() - began)

    def peer(size, in_processes):
        with contextlib.closing(vector_env(env_config, size, in_processes)) as envs:
            envs.reset(seed=0)
            return episodes_an_hour(
                lambda: eval_policy(envs, *arguments, episodes, start_seed=0)["aggregated"]["avg_sum_reward"]
            )

    def served():
        job = {"parallel": parallel, "address": daemon.address, "env_output": "hide"}
        with simd_client.lerobot.Evaluator(env_config, policy.config, **job) as evaluator:
            run = functools.partial(evaluator.run, policy, *processors, quiet=True)
            while len(simd_client.Admin(daemon.address).instances()) < parallel:
                run(2 * parallel, max_steps=chunk)
            return episodes_an_hour(lambda: run(episodes).overall.reward)

    measures = {
        f"eval_policy, {size} {'processes' if in_processes else 'envs'}": functools.partial(peer, size, in_processes)
        for size, in_processes in batches
    }
    compare(title, "episodes/h", {**measures, f"simd, {parallel} instances": served}, 1)


def pusht(daemon):
    batches = [(50, False), (10, False)]
    race("Push-T with a small ACT", daemon, PushtEnvConfig(episode_length=64), 8, 50, batches, parallel=8)


def aloha(daemon):
    batches = [(2, False)]
    race("ALOHA with ACT's chunks of 100", daemon, AlohaEnvConfig(episode_length=100), 100, 2, batches, parallel=2)


if __name__ == "__main__":
    with simd.local() as local_daemon:
        {"pusht": pusht, "aloha": aloha}[sys.argv[1]](local_daemon)
