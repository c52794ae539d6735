"""What the tests of a host list and of Ray both check."""

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from tests.support.equality import assert_same

COUNTER = "probes:Counter-v0"


def spread_of(envs, daemons):
    """How many of the envs each daemon has."""
    return [len({i["id"] for i in daemon.admin.instances()} & set(envs.instance_ids)) for daemon in daemons]


def assert_equals_sync_vector_env(envs, env_id, steps=40, **kwargs):
    local = SyncVectorEnv([lambda: gymnasium.make(env_id, **kwargs)] * envs.num_envs)
    assert_same(envs.reset(seed=7), local.reset(seed=7))
    local.action_space.seed(7)
    for _ in range(steps):
        actions = local.action_space.sample()
        assert_same(envs.step(actions), local.step(actions))
    local.close()


def step(envs):
    return envs.step(np.ones(envs.num_envs, int))
