"""Collects transitions from whichever envs are ready first, so that a slow step or reset holds nobody up."""

import argparse

import numpy as np

import simd
import simd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
args = parser.parse_args()

with simd.local() as daemon, simd_client.make_vec("Hopper-v5", num_envs=8, address=daemon.address) as envs:
    transitions = []
    previous = {}  # By env: its last observation and action, or nothing at the start of an episode.
    envs.async_reset(seed=0)
    while len(transitions) < args.steps:
        observations, rewards, terminated, truncated, infos, ids = envs.recv(4)
        actions = np.stack([envs.single_action_space.sample() for _ in ids])  # Your policy goes here.
        for row, env in enumerate(ids):
            if env in previous:
                transitions.append((*previous.pop(env), rewards[row], observations[row], terminated[row]))
            if not (terminated[row] or truncated[row]):  # Otherwise this action is ignored, and the env resets.
                previous[env] = (observations[row], actions[row])
        envs.send(actions, ids)

del transitions[args.steps :]
print(f"{len(transitions)} transitions, with a mean reward of {np.mean([t[2] for t in transitions]):.2f}")
