"""Stable-Baselines3's PPO on Reacher, from 64 x 64 pixels."""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import simd
import simd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--envs", type=int, default=8)
args = parser.parse_args()

reacher = {"id": "Reacher-v5", "pixels": True, "render_quality": "fast", "kwargs": {"width": 64, "height": 64}}
with simd.local({"envs": {"reacher-pixels": reacher}}) as daemon:
    venv = simd_client.sb3.make_vec_env("reacher-pixels", n_envs=args.envs, seed=0, address=daemon.address)
    model = PPO("CnnPolicy", venv, n_steps=64, verbose=1).learn(args.steps)
    mean, spread = evaluate_policy(model, model.get_env(), n_eval_episodes=args.envs)
    print(f"mean return {mean:.1f} +- {spread:.1f}")
    venv.close()
