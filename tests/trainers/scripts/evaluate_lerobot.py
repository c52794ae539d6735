"""The actions of LeRobot's own `rollout`, or those of `simd_client.lerobot.evaluate`."""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.envs.configs import AlohaEnvConfig, PushtEnvConfig
from lerobot.scripts.lerobot_eval import rollout

import simd_client

sys.path.insert(0, str(Path(__file__).parents[3]))
from benchmarks.lerobot_policies import lerobots_arguments, small_policy, vector_env

PUSHT, ALOHA = PushtEnvConfig(episode_length=30), AlohaEnvConfig(episode_length=14)
CASES = {
    "act": (PUSHT, "act", {"chunk_size": 10, "n_action_steps": 8}),
    "ensembling": (PUSHT, "act", {"chunk_size": 10, "n_action_steps": 1, "temporal_ensemble_coeff": 0.01}),
    "diffusion": (PUSHT, "diffusion", {"n_action_steps": 8}),
    "per-episode": (PUSHT, "act", {"chunk_size": 10, "n_action_steps": 8}),
    "aloha": (ALOHA, "act", {"chunk_size": 6, "n_action_steps": 6}),
}
EPISODES, results = 3, {}
for name, (env_config, kind, settings) in CASES.items():
    policy, *processors = small_policy(kind, env_config, **settings)
    noise = torch.randn(16, 2) if kind == "diffusion" else None
    if sys.argv[1] == "local":
        if noise is not None:
            policy.select_action = functools.partial(policy.select_action, noise=noise[None])
        envs, arguments = vector_env(env_config, 1), lerobots_arguments(env_config, policy, *processors)
        played = [rollout(envs, *arguments, seeds=[seed]) for seed in range(EPISODES)]
        results[name] = [(one["action"][0].numpy(), one["reward"][0].numpy()) for one in played] * 2
        envs.close()
        continue
    if name == "per-episode":  # As for a kind of policy that simd does not know.
        simd_client.lerobot._BATCHED_TYPES, known = (), simd_client.lerobot._BATCHED_TYPES
    results[name] = []
    for parallel in (1, 3):
        job = {"noise": noise, "out": f"{name}-{parallel}", "parallel": parallel}
        report = simd_client.lerobot.evaluate(policy, env_config, *processors, EPISODES, **job)
        results[name] += [(np.array(one.actions), np.array(one.rewards, np.float32)) for one in report.rollouts()]
    if name == "per-episode":
        simd_client.lerobot._BATCHED_TYPES = known
    if name == "act":
        assert (
            simd_client.lerobot.evaluate(policy, env_config, *processors, EPISODES, **job).episodes == report.episodes
        )
Path("results.pickle").write_bytes(pickle.dumps(results))
