"""A robosuite env with no wrapper, and so with no spaces."""

import gc
import os
import pickle
import sys

import numpy as np
import robosuite

import simd_client


def lift():
    if not os.getenv("SIMD_INSTANCE_FOLDER"):
        gc.disable()  # Collecting the GL context that a reset has dropped spoils a local robosuite's frames.
    cameras = {"camera_names": "agentview", "camera_heights": 64, "camera_widths": 64}
    return robosuite.make("Lift", robots="Panda", seed=1, horizon=3, **cameras)


served = sys.argv[1] == "simd"
env, results = simd_client.make(lift) if served else lift(), []
for _ in range(2):
    results.append(dict(env.reset()[0] if served else env.reset()))
    results += [dict(env.step(np.full(7, 0.3))[0]) for _ in range(3)]
if served:
    assert env.observation_space.contains(results[-1]) and env.action_space.shape == (7,)
    assert np.array_equal(*(env.reset(seed=5)[0]["cube_pos"] for _ in range(2)))
    with simd_client.make({"factory": lift, "render_quality": "fast"}) as fast:
        frames = [fast.reset()[0]["agentview_image"] for _ in range(2)]
    assert not np.array_equal(frames[0], results[0]["agentview_image"])
    assert not np.array_equal(frames[1], results[4]["agentview_image"])
with open("results.pickle", "wb") as file:
    pickle.dump(results, file)
env.close()
