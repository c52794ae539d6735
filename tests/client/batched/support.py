import numpy as np
from gymnasium.vector.utils import batch_space

from tests.support.equality import assert_same


def table(factory, **keys):
    return {"factory": f"batches:{factory}", "batched": True, **keys}


def assert_same_run(remote, local, steps, seed=3, without=()):
    """Returns how many episodes ended."""

    def kept(result):
        return (*result[:-1], {key: value for key, value in result[-1].items() if key not in without})

    space, ended = batch_space(remote.single_action_space, remote.num_envs), 0
    space.seed(0)
    assert_same(kept(remote.reset(seed=seed)), kept(local.reset(seed=seed)))
    for _ in range(steps):
        actions = space.sample()
        assert_same(kept(remote.step(actions)), kept(expected := local.step(actions)))
        ended += np.count_nonzero(expected[2] | expected[3])
    return ended
