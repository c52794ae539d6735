"""Trains PPO with RLlib, on simulators that Ray places and simd runs.

    pip install 'ray[rllib]' torch
    python examples/rllib_ppo.py                               # on a cluster of this machine alone
    RAY_ADDRESS=auto python examples/rllib_ppo.py --envs 100   # on a running cluster

Each env runner drives one vector env. Ray reserves room for its simulators beside the runners' own.
"""

import argparse
import os

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.registry import register_env

import simd_client


def make_envs(config):
    """RLlib adds `num_envs` to the env config. The rest are simd's keywords, and the env's."""
    return simd_client.make_vec(**config)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", default="InvertedPendulum-v5")
    parser.add_argument("--runners", type=int, default=1)
    parser.add_argument("--envs", type=int, default=4, help="for each runner")
    parser.add_argument("--cpus", type=float, default=0.25, help="to reserve for each simulator")
    parser.add_argument("--memory", default="300MB", help="to reserve for each simulator")
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--address", default=os.environ.get("SIMD_ADDRESS", "ray"), help='daemons, or "ray"')
    args = parser.parse_args()

    ray.init()
    register_env("simd", make_envs)
    env_config = {
        "env": args.env,
        "address": args.address,
        "memory": args.memory,
        "ray_resources": {"CPU": args.cpus},
        "on_crash": "truncate",
    }
    algorithm = (
        PPOConfig()
        .environment("simd", env_config=env_config)
        .env_runners(
            num_env_runners=args.runners,
            num_envs_per_env_runner=args.envs,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .training(train_batch_size_per_learner=2000, num_epochs=10, lr=3e-4)
        .build_algo()
    )
    try:
        for iteration in range(1, args.iterations + 1):
            results = algorithm.train()["env_runners"]
            steps, mean = results["num_env_steps_sampled_lifetime"], results.get("episode_return_mean", float("nan"))
            print(f"iteration {iteration}: {steps:,.0f} steps, mean return {mean:.1f}", flush=True)
    finally:
        algorithm.stop()


if __name__ == "__main__":
    main()
