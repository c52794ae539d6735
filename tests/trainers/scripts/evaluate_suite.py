"""A real suite's episodes from a plain loop, or from `evaluate` through a kill and a resume."""

import functools
import os
import pickle
import signal
import sys
from pathlib import Path

import simd_client

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.client.evaluation.plain_loop import plain_loop

suite, way = sys.argv[1:]
if suite == "metaworld":
    from examples import metaworld_evaluate

    names = ("reach-v3", "push-v3", "pick-place-v3")
    makers = {name: functools.partial(metaworld_evaluate.make, name) for name in names}
    policy, episodes, chunk, limit = functools.partial(metaworld_evaluate.policy, noise=0.6), 12, 4, None
elif suite == "pusht":
    import gymnasium
    import numpy as np

    makers = {"push": functools.partial(gymnasium.make, "gym_pusht:gym_pusht/PushT-v0", obs_type="state")}
    episodes, chunk, limit = 12, 4, None

    def policy(observations, _):
        """Nudges the block toward the middle."""
        return np.linspace(2 * observations[:, 2:4] - 256, observations[:, 2:4], chunk, axis=1).clip(0, 512)

else:
    from benchmarks import robosuite_tasks

    makers = {name: functools.partial(robosuite_tasks.Task, name, 64) for name in robosuite_tasks.TASKS}
    episodes, chunk, limit = 3, robosuite_tasks.CHUNK, 100

    def policy(observations, _):
        """One wrong pixel changes the actions, and with them the reward."""
        pixels = sum(observations[camera].sum(axis=(1, 2, 3), dtype=int) for camera in robosuite_tasks.CAMERAS)
        return robosuite_tasks.plan_batch(observations) * (1 - pixels % 97 / 970)[:, None, None]


def troubled(observations, rows, calls=[]):  # noqa: B006
    calls.append(None)
    if len(calls) == 3:
        os.kill(simd_client.Admin().instances()[0]["pid"], signal.SIGKILL)
    if any(row.index == 2 for row in rows):
        raise KeyboardInterrupt
    return policy(observations, rows)


if way == "local":
    results = plain_loop(policy, makers, episodes, chunked=True, max_steps=limit, stop=True)
else:
    job = {"action_chunk": chunk, "skip_unseen_frames": True, "max_steps": limit, "stop_on_success": True, "out": "run"}
    try:
        simd_client.evaluate(troubled, makers, episodes, parallel=2, **job)
    except KeyboardInterrupt:
        assert list(Path("run").glob("episodes/*/*.json"))
    results = simd_client.evaluate(policy, makers, episodes, parallel=3, **job).episodes
assert len({episode["reward"] for episode in results}) >= 3
assert suite == "pusht" or sum(episode["success"] for episode in results) >= 3
Path("results.pickle").write_bytes(
    pickle.dumps([{**episode, "reward": float(episode["reward"]), "attempts": 1} for episode in results])
)
