"""TorchRL's checker, a rollout and its collector, on one env and on a vector env."""

import pickle
import sys
from pathlib import Path

import gymnasium
import torch
from torchrl import collectors
from torchrl.envs import GymWrapper, ObservationNorm, RewardSum, StepCounter, TransformedEnv, check_env_specs

import simd_client

ID, MODE = "Hopper-v5", gymnasium.vector.AutoresetMode.SAME_STEP
if sys.argv[1] == "simd":
    one, many = simd_client.make(ID), simd_client.make_vec(ID, 2, autoreset_mode=MODE)
else:
    one, many = gymnasium.make(ID), gymnasium.make_vec(ID, 2, "sync", {"autoreset_mode": MODE})

batches = []
for given in (one, many):
    env = TransformedEnv(GymWrapper(given))
    for transform in (ObservationNorm(0.5, 2, in_keys=["observation"]), RewardSum(), StepCounter()):
        env.append_transform(transform)
    check_env_specs(env)
    env.set_seed(1)
    torch.manual_seed(1)
    batches.append(env.rollout(60, break_when_any_done=False))
    collector = collectors.Collector(env, None, frames_per_batch=100, total_frames=200)
    batches += [batch.clone() for batch in collector]
    collector.shutdown()
assert all(batch["next", "done"].any() for batch in batches)
results = [{key: value.numpy() for key, value in sorted(batch.flatten_keys().items())} for batch in batches]
Path("results.pickle").write_bytes(pickle.dumps(results))
