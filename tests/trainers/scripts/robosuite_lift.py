"""robosuite's Lift, with a camera, across the end of an episode."""

import gc
import os
import pickle
import sys
from pathlib import Path

import robosuite
from robosuite.wrappers import GymWrapper

import simd_client


def make():
    if not os.getenv("SIMD_INSTANCE_FOLDER"):
        gc.disable()  # Collecting the GL context that a reset has dropped spoils a local robosuite's frames.
    env = robosuite.make("Lift", robots="Panda", camera_heights=64, camera_widths=64, horizon=5, seed=1)
    return GymWrapper(env, keys=["robot0_proprio-state", "object-state", "agentview_image"], flatten_obs=False)


env = simd_client.make(make) if sys.argv[1] == "simd" else make()
env.action_space.seed(1)
results = []
for seed in (1, 2):
    results.append(env.reset(seed=seed))
    results += [env.step(env.action_space.sample()) for _ in range(5)]
    assert results[-1][2] and results[-1][0]["agentview_image"].std() > 10
env.close()
Path("results.pickle").write_bytes(pickle.dumps(results))
