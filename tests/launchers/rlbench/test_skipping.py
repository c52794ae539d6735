"""RLBench's cameras are off inside a chunk."""

import numpy as np

from tests.support.equality import assert_same

SETTINGS = {
    "cameras": {"front": {"depth": True, "point_cloud": True, "mask": True}},
    "camera_matrices": True,
    "on_invalid_action": "terminate",
}


def test_a_chunk_draws_once_and_gives_the_same_observation(daemon):
    chunk, table = np.zeros((4, 8), np.float32), {"id": "standin", "action_chunk": 4}
    with daemon.make({**table, "skip_unseen_frames": True}, **SETTINGS) as env, daemon.make(table, **SETTINGS) as plain:
        for third, steps in [(0.1, 4), (2.0, 3), (np.nan, 3)]:  # A whole chunk, a solved task, and an invalid action.
            chunk[:, 0] = 0.1, 0.1, third, 0.1
            assert_same(env.reset(seed=0), plain.reset(seed=0))
            before = env.task_env.frames_drawn
            *results, info = env.step(chunk)
            assert_same(tuple(results), plain.step(chunk)[:4])
            assert (info["chunk_steps"], info["frame_drawn"]) == (steps, True)
            assert env.task_env.frames_drawn - before == 2  # The camera, and that of its mask.
