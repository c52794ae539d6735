"""What most users do with simd, against the local twin. It runs in interpreters that have no pytest."""

import os
import signal
import warnings

import gymnasium
import numpy as np

import simd_client
from tests.support.equality import assert_same


def make_env():
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    return gymnasium.wrappers.TransformReward(WithInfos(env), np.float32)


class WithInfos(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        info = {"x": float(observation[0]), "all": observation, "left": observation[0] < 0, "more": {"side": "a"}}
        return observation, reward, terminated, truncated, info if action else {}


def episodes(envs, midway=lambda: None):
    envs.action_space.seed(0)
    results = [envs.reset(seed=0)]
    for step in range(80):
        if step == 40:
            midway()
        results.append(envs.step(envs.action_space.sample()))
    return results


def readme_example(env_id, **consent):
    envs = simd_client.make_vec(env_id, num_envs=2, on_crash="replay", memory_limit="1GB", step_timeout="10s")
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    loaded, actions = simd_client.load(simd_client.save(envs), **consent), envs.action_space.sample()
    assert_same(loaded.step(actions), envs.step(actions))
    envs.close()
    loaded.close()


def drop_in(transport):
    local = gymnasium.vector.AsyncVectorEnv([make_env] * 2, context="fork")
    served = simd_client.AsyncVectorEnv([make_env] * 2, on_crash="replay", transport=transport)
    pid = simd_client.Admin().instance(served.instance_ids[0])["pid"]
    expected = episodes(local)
    if gymnasium.__version__ >= "1":  # There, SyncVectorEnv is the oracle for rewards' types.
        expected = episodes(gymnasium.vector.SyncVectorEnv([make_env] * 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", simd_client.SimdWarning)
        assert_same(episodes(served, lambda: os.kill(pid, signal.SIGKILL)), expected)
    assert any("replayed" in str(warning.message) for warning in caught)
    assert isinstance(served, gymnasium.vector.AsyncVectorEnv) and served.metadata == local.metadata
    local.close()
    served.close()


def large_control_messages():
    """Those over 32 KB travel in a memfd, to the worker and from it."""

    class Noisy(gymnasium.ObservationWrapper):
        observation_space = gymnasium.spaces.Box(0, 255, (480, 640, 3), np.uint8)

        def observation(self, _):
            return np.random.randint(256, size=(480, 640, 3), dtype=np.uint8)

    padding = os.urandom(10**5)
    with simd_client.make(lambda: padding and Noisy(make_env())) as env:
        env.reset(seed=0)
        assert len(simd_client.Admin().frame(env.instance_id)) > 2**15
        env.step(0)


if __name__ == "__main__":
    readme_example(os.environ.get("ENV_ID", "HalfCheetah-v5"))
    drop_in("local")
    drop_in("grpc")
    large_control_messages()
