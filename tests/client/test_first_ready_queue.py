"""What a queue of episodes needs of the first-ready API."""

import time

import numpy as np
import pytest
from chunked import Echo, Walk
from gymnasium import spaces

from tests.support.equality import assert_same


def test_some_envs_are_reset_each_in_its_own_way_before_the_others_ever_were(daemon, transport):
    with daemon.make_vec(Walk, 4, autoreset_mode="disabled", transport=transport) as envs:
        envs.async_reset(seed=[7, 9], options=[{"goal": 2.5}, None], ids=[3, 1])
        observations, rewards, _, _, infos, ids = envs.recv(batched=False)
        expected = {3: Walk().reset(seed=7, options={"goal": 2.5}), 1: Walk().reset(seed=9)}
        assert_same(list(zip(observations, infos)), [expected[id_] for id_ in ids])
        assert rewards == [0, 0]
        envs.send([[1.0]], [3])
        envs.async_reset(seed=10, ids=[2])
        observations, *_, ids = envs.recv()
        assert dict(zip(ids, observations.tolist())) == {3: [1, 2.5], 2: pytest.approx(Walk().reset(seed=12)[0])}
        with pytest.raises(ValueError, match="1 options were given for 2 envs"):
            envs.async_reset(options=[{}], ids=[0, 1])


def test_recv_returns_what_is_ready_at_its_timeout_and_keeps_the_rest(daemon, transport):
    with daemon.make_vec(Walk, kwargs=[{}, {"seconds": 1.5}], num_envs=2, transport=transport) as envs:
        envs.reset(seed=0)
        envs.send(np.ones((2, 1)))
        assert envs.recv(timeout=0.5)[-1].tolist() == [0]
        observations, rewards, _, _, infos, ids = envs.recv(timeout=0)
        assert (observations.shape, rewards.shape, infos) == ((0, 2), (0,), {})
        envs.send(np.ones((0, 1)), ids)
        assert envs.recv(timeout=60)[-1].tolist() == [1]


def test_an_empty_batch_of_a_nested_space_has_its_form(daemon):
    class Slow(Echo):
        def reset(self, **arguments):
            time.sleep(0.3)
            return super().reset(**arguments)

    with daemon.make_vec(lambda: Slow(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))])), 1) as envs:
        envs.async_reset()
        assert [part.shape for part in envs.recv(timeout=0)[0]] == [(0,), (0, 3)]


def test_unbatched_results_hold_the_end_of_an_episode_that_was_reset_in_the_same_step(daemon):
    with daemon.make_vec(Walk, 1, autoreset_mode="same_step", max_episode_steps=1) as envs:
        envs.reset(options={"goal": 1})
        envs.send([[1.0]])
        (observation,), (reward,), _, (truncated,), (info,), _ = envs.recv(batched=False)
    assert (observation[0], reward, truncated) == (0, 1 / 7, True)
    assert (info["final_obs"][0], info["final_info"]) == (1, {"success": 1.0})


@pytest.mark.parametrize("odd", [np.zeros(3), "text", {"a": 1}], ids=["shape", "type", "dict"])
def test_infos_that_cannot_be_batched_name_the_key_and_lose_nothing(daemon, odd):
    class Telling(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"fine": seed, "task": options}

    with daemon.make_vec(Telling, 2) as envs:
        options = [{"goal": np.zeros(2)}, {"goal": odd}]
        with pytest.raises(
            ValueError, match=r"info\['task'\]\['goal'\] cannot be batched: .*\(2,\) in env 0"
        ) as caught:
            envs.reset(seed=0, options=options)
        assert sorted(info["fine"] for info in caught.value.results[4]) == [0, 1]
        envs.step(np.ones((2, 1)))
