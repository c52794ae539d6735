"""The oracle: one env, one episode and one action at a time. The proofs run it in other virtualenvs."""

import types

import numpy as np

FIRST_TRY = {"attempts": 1, "metrics": {}}


def batch_of_one(observation):
    if isinstance(observation, dict):
        return {key: value[None] for key, value in observation.items()}
    return np.asarray(observation)[None]


def plain_loop(policy, makers, episodes, seed=0, chunked=False, max_steps=None, stop=False, options=None, success=None):
    records = []
    for task, make in makers.items():
        env = make()
        for index in range(episodes):
            observation, info = env.reset(seed=seed + index, options=options and options(index))
            episode = types.SimpleNamespace(task=task, index=index, seed=seed + index, step=0, info=info, state={})
            total, verdicts, over = 0.0, [], False
            while not over:
                (answer,) = policy(batch_of_one(observation), [episode])
                for action in answer if chunked else [answer]:
                    observation, reward, terminated, truncated, info = result = env.step(action)
                    episode.step, total = episode.step + 1, total + reward
                    verdicts.append(success(*result) if success else info.get("success", info.get("is_success")))
                    if over := terminated or truncated or episode.step == max_steps or (stop and verdicts[-1]):
                        break
            won = None if verdicts[-1] is None else any(verdicts)
            facts = {"task": task, "index": index, "seed": episode.seed, "success": won}
            records.append({**facts, "reward": total, "steps": episode.step, "error": None, **FIRST_TRY})
        env.close()
    return records
