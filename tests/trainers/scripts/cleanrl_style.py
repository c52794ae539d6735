"""A policy gradient in CleanRL's manner: closures, its stack of wrappers, one file. It knows nothing of simd."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np


def make_env(env_id, gamma):
    def thunk():
        env = gym.make(env_id)
        env = gym.wrappers.FlattenObservation(env)
        env = gym.wrappers.RecordEpisodeStatistics(env)
        env = gym.wrappers.ClipAction(env)
        env = gym.wrappers.NormalizeObservation(env)
        env = gym.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
        env = gym.wrappers.NormalizeReward(env, gamma=gamma)
        return gym.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))

    return thunk


def train(vector_class):
    envs = vector_class([make_env("Hopper-v5", 0.99) for _ in range(2)])
    assert isinstance(envs.single_action_space, gym.spaces.Box)
    random = np.random.default_rng(1)
    weights = np.zeros(envs.single_observation_space.shape + envs.single_action_space.shape)
    observations, _ = envs.reset(seed=1)
    episodes = []
    for _ in range(200):
        noise = random.normal(size=envs.action_space.shape)
        following, rewards, _, _, infos = envs.step(observations @ weights + noise)
        weights += 0.01 * observations.T @ (noise * rewards[:, None])
        observations = following
        if "episode" in infos:
            episodes.append((infos["episode"]["r"], infos["episode"]["l"], infos["_episode"]))
    assert len(episodes) > 3
    statistics = [(moments.mean, moments.var) for moments in envs.get_attr("obs_rms")]
    envs.close()
    return weights, episodes, statistics


if __name__ == "__main__":
    Path("results.pickle").write_bytes(pickle.dumps(train(gym.vector.SyncVectorEnv)))
