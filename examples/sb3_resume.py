"""A PPO run that can be killed at any moment. Started again, it goes on with the very transitions it would have had.

python examples/sb3_resume.py run.pt      # kill it, and run the same command again
"""

import argparse
import io
import zlib
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO

import simd
import simd_client


def start(address):
    venv = simd_client.sb3.make_vec_env("CartPole-v1", n_envs=2, seed=0, on_crash="replay", address=address)
    return PPO("MlpPolicy", venv, n_steps=64, n_epochs=4, seed=0, device="cpu")


def save(model, path):
    model.save(weights := io.BytesIO())
    envs = simd_client.save(model.get_env())
    partial = path.with_name(f"{path.name}.partial")
    torch.save((weights.getvalue(), envs, torch.get_rng_state(), np.random.get_state()), partial)
    partial.replace(path)  # So that a kill leaves either the old checkpoint or the new one.


def resume(path, address):
    weights, envs, torch_state, numpy_state = torch.load(path, weights_only=False)
    venv = simd_client.load(envs, address=address)
    model = PPO.load(io.BytesIO(weights), venv, device="cpu", force_reset=False)  # The episodes go on.
    torch.set_rng_state(torch_state)  # For the actions.
    np.random.set_state(numpy_state)  # For the minibatches.
    return model


def train(path, steps, address):
    model = resume(path, address) if path.exists() else start(address)
    while model.num_timesteps < steps:
        model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False)
        save(model, path)
        seen = model.rollout_buffer
        checksum = zlib.crc32(seen.observations.tobytes() + seen.actions.tobytes() + seen.rewards.tobytes())
        print(f"step {model.num_timesteps}: transitions {checksum:08x}", flush=True)
    model.get_env().close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=50_000)
    args = parser.parse_args()
    with simd.local() as daemon:
        train(args.checkpoint, args.steps, daemon.address)
