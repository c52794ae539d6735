"""Chunks with skipped frames against chunks with every frame, for robosuite's sampling rates and delays."""

import functools
import warnings

import numpy as np
import robosuite
from robosuite.wrappers import GymWrapper

import simd_client

warnings.simplefilter("error", simd_client.SimdWarning)


def lift(control_freq=20, rate=None, delay=None):
    cameras = {"camera_names": "agentview", "camera_heights": 48, "camera_widths": 48}
    env = robosuite.make("Lift", robots="Panda", seed=1, control_freq=control_freq, hard_reset=False, **cameras)
    if rate:
        env.modify_observable("agentview_image", "sampling_rate", rate)
    if delay:
        env.modify_observable("agentview_image", "delayer", lambda: delay)
    return GymWrapper(env, keys=["object-state", "agentview_image"], flatten_obs=False)


for settings in ({}, {"rate": 10}, {"control_freq": 30}, {"rate": 7, "delay": 0.03}):
    tables = [
        {"factory": functools.partial(lift, **settings), "action_chunk": 5, "skip_unseen_frames": s}
        for s in (False, True)
    ]
    with simd_client.make_vec(tables, 2, env_output="hide") as envs:
        for episode in range(2):
            envs.reset()
            for chunk in np.random.default_rng(episode).uniform(-1, 1, (8, 5, 7)):
                drawn, skipped = envs.step([chunk, chunk])[0]["agentview_image"]
                assert np.array_equal(drawn, skipped), settings
