"""Meta-World's own MT10 vector env, with its wrappers. It knows nothing of simd."""

import pickle
from pathlib import Path

import gymnasium
import metaworld  # noqa: F401

if __name__ == "__main__":
    envs = gymnasium.make_vec(
        "Meta-World/MT10", vector_strategy="async", seed=1, use_one_hot=True, max_episode_steps=20
    )
    envs.action_space.seed(1)
    results = [envs.reset()]
    for _ in range(50):
        *step, infos = envs.step(envs.action_space.sample())
        infos.get("final_info", {}).get("episode", {}).pop("t", None)  # The time that it took.
        # Gymnasium's two vector envs put final_obs and final_info in different orders, and simd follows the sync one.
        results.append((*step, sorted(infos.items())))
    assert sum(result[3].sum() for result in results[1:]) == 20
    results.append([[tuple(task) for task in tasks] for tasks in envs.get_attr("tasks")])
    envs.close()
    Path("results.pickle").write_bytes(pickle.dumps(results))
