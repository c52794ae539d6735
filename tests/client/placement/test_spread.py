"""A list of hosts, as far as loopback can show it."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import batches
import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

import simd_client
from simd_client import DaemonUnavailable, NoCapacity, SimdWarning, SpawnFailed, Unauthorized
from tests.client.batched.support import assert_same_run, table
from tests.client.placement.checks import COUNTER, spread_of, step
from tests.client.test_replay import rollout
from tests.support.equality import assert_same
from tests.support.waiting import wait_until


def config(budget, **envs):
    sized = {"counter": {"id": COUNTER, "memory": "200MB"}, "small": {"id": COUNTER, "memory": "80MB"}}
    pairs = table("cartpoles", envs_per_process=2, memory="200MB")
    return {"resources": {"memory": budget}, "envs": {**sized, "pairs": pairs, **envs}}


CONFIGS = [
    config("200MB", odd={"id": COUNTER}, rare={"id": COUNTER}),
    config("400MB", odd={"id": "CartPole-v1"}),
    {**config("600MB", odd={"id": COUNTER}), "defaults": {"memory": "300MB"}},
]


def test_instances_are_spread_by_room_and_fill_every_host(fleet):
    with simd_client.make_vec("counter", 6, **fleet.keywords) as envs:
        assert spread_of(envs, fleet) == [1, 2, 3]
    assert not any(daemon.admin.instances() for daemon in fleet)


def test_a_batch_is_spread_over_hosts(fleet):
    with simd_client.make_vec("pairs", 4, **fleet.keywords) as envs:
        assert assert_same_run(envs, batches.cartpoles(4), 40)
        assert spread_of(envs, fleet) == [0, 1, 1]


def test_a_slow_host_does_not_hold_up_the_calls_to_the_others(fleet):
    with simd_client.make_vec("counter", 6, **fleet.keywords) as envs:
        envs.reset(seed=0)
        first = psutil.Process(fleet[0].pid)
        first.suspend()
        try:
            # The signal takes a moment to reach the gateway's threads.
            wait_until(lambda: all(psutil.Process(one.id).status() == "stopped" for one in first.threads()))
            envs.send(np.ones(6, int))
            assert sorted(envs.recv(5)[-1]) == [1, 2, 3, 4, 5]
        finally:
            first.resume()
        assert envs.recv()[-1].tolist() == [0]


def test_the_sb3_vector_env_spans_the_hosts_and_equals_dummy_vec_env(fleet):
    from stable_baselines3.common.vec_env import DummyVecEnv

    local = DummyVecEnv([lambda: gymnasium.make(COUNTER)] * 6)
    local.seed(3)
    with contextlib.closing(simd_client.sb3.make_vec_env("counter", 6, seed=3, **fleet.keywords)) as venv:
        assert [len(daemon.admin.instances()) for daemon in fleet] == [1, 2, 3]
        assert_same(venv.reset(), local.reset())
        for actions in np.random.default_rng(0).integers(2, size=(60, 6)):
            assert_same(venv.step(actions)[:3], local.step(actions)[:3])


def test_one_env_goes_to_the_host_with_most_room(fleet, monkeypatch):
    monkeypatch.setenv("SIMD_ADDRESS", " , ".join(fleet.keywords["address"]))
    monkeypatch.setenv("SIMD_TOKEN", fleet[0].token)
    with simd_client.make("counter", memory="300MB") as first, simd_client.make("counter") as second:
        assert fleet[2].admin.instance(first.instance_id)
        assert fleet[1].admin.instance(second.instance_id)


def test_a_request_that_cannot_fit_starts_nothing_and_says_what_each_host_has(fleet):
    before = [len(daemon.admin.instances(all=True)) for daemon in fleet]
    with pytest.raises(NoCapacity, match="would not fit on empty hosts") as caught:
        simd_client.make_vec("counter", 7, wait="1h", **fleet.keywords)
    for daemon, room in zip(fleet, (1, 2, 3)):
        assert f"{daemon.address}: room for {room} at 200 MB each" in str(caught.value)
    assert [len(daemon.admin.instances(all=True)) for daemon in fleet] == before


def test_what_one_host_refuses_goes_to_the_others(fleet):
    # The third has the most room, and only its refusal tells that it reserves 300 MB for any Gymnasium id.
    with simd_client.make_vec(COUNTER, 6, **fleet.keywords) as envs:
        spread = spread_of(envs, fleet)
        assert sum(spread) == 6 and spread[2] <= 2
        envs.reset(seed=0)
        assert step(envs)[1].tolist() == [1] * 6


def test_a_refusal_that_nobody_can_make_up_for_leaves_nothing(fleet):
    with pytest.raises(NoCapacity, match="no room for 40 x"):
        simd_client.make_vec(COUNTER, 40, **fleet.keywords)
    fleet.wait_until_empty()


def test_wait_waits_for_room_while_holding_none(fleet):
    def running():
        return sum(len(daemon.admin.instances()) for daemon in fleet)

    with ThreadPoolExecutor() as pool, simd_client.make_vec("counter", 4, **fleet.keywords) as holder:
        waiting = pool.submit(simd_client.make_vec, "counter", 3, wait=120, **fleet.keywords)
        with pytest.raises(NoCapacity, match="Pass `wait`"):
            simd_client.make_vec("counter", 3, wait=1, **fleet.keywords)
        assert running() == 4 and not waiting.done()
        holder.close()
        with waiting.result(120) as envs:
            assert sum(spread_of(envs, fleet)) == 3


def test_hosts_whose_spaces_differ_are_named(fleet):
    with pytest.raises(SpawnFailed, match="differ in their observation_space") as caught:
        simd_client.make_vec("odd", 3, **fleet.keywords)
    assert f"{fleet[1].address} and {fleet[2].address} disagree" in str(caught.value)
    fleet.wait_until_empty()


def test_a_host_that_cannot_build_the_env_is_named_and_nothing_stays(fleet):
    with pytest.raises(SpawnFailed, match=f"at {fleet[1].address}: .*rare"):
        simd_client.make_vec("rare", 3, **{**fleet.keywords, "address": fleet.keywords["address"][:2]})
    fleet.wait_until_empty()


def test_a_constructors_exception_keeps_its_builtin_type(fleet):
    with pytest.raises(TypeError, match=r"(?s)at http://127.*colour"):
        simd_client.make_vec("counter", 3, colour="red", **fleet.keywords)
    fleet.wait_until_empty()


def test_an_unreachable_host_is_skipped_with_one_warning(fleet, dead_address):
    with pytest.warns(SimdWarning, match=f"skipping the host {dead_address}") as caught:
        envs = simd_client.make_vec("counter", 2, address=[dead_address, fleet[1].address], token=fleet[1].token)
    with envs:
        assert spread_of(envs, fleet) == [0, 2, 0]
    assert len(caught) == 1


def test_it_is_an_error_if_no_host_answers(dead_address):
    with pytest.raises(DaemonUnavailable, match="none of the hosts answers"):
        simd_client.make_vec("counter", 2, address=[dead_address, f"http://{dead_address}"], token="any")


def test_a_wrong_token_is_an_error_and_no_outage(fleet):
    with pytest.raises(Unauthorized, match=fleet[0].address):
        simd_client.make_vec("counter", 2, **{**fleet.keywords, "token": "wrong"})


def test_two_names_for_one_daemon_count_once(fleet):
    names = [fleet[1].address, fleet[1].address.removeprefix("http://")]
    with pytest.raises(NoCapacity, match="listed twice"):
        simd_client.make_vec("counter", 3, address=names, token=fleet[1].token)


def test_a_killed_instance_is_placed_again(fleet):
    with simd_client.make_vec("counter", 6, on_crash="truncate", **fleet.keywords) as envs:
        envs.reset(seed=0)
        victim = envs.instance_ids[4]
        fleet[2].admin.kill(victim)
        with pytest.warns(SimdWarning, match="truncated"):
            assert step(envs)[3].tolist() == [False] * 4 + [True, False]
        assert step(envs)[0][:, 0].tolist() == [2, 2, 2, 2, 0, 2]
        assert victim not in envs.instance_ids and spread_of(envs, fleet) == [1, 2, 3]


def test_a_copy_is_spread_as_its_original_was(fleet):
    with simd_client.make_vec("counter", 3, **fleet.keywords) as envs, pickle.loads(pickle.dumps(envs)) as copy:
        assert (copy.reset(seed=1)[0] == envs.reset(seed=1)[0]).all()
        assert [a + b for a, b in zip(spread_of(envs, fleet), spread_of(copy, fleet))] == [1, 2, 3]


def test_dropping_the_env_frees_every_host(fleet):
    envs = simd_client.make_vec("counter", 3, **fleet.keywords)
    envs.reset()
    del envs
    wait_until(lambda: not any(daemon.admin.instances() for daemon in fleet))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transport": "local"}, "needs a single daemon"),
        ({"grpc_address": "127.0.0.1:1"}, "cannot go with several hosts"),
        ({"address": ["ray", "127.0.0.1:1"]}, "cannot be one of several"),
        ({"address": [("127.0.0.1", 1)]}, "address takes text"),
        ({"address": ["ftp://a", "ftp://b"]}, "not a daemon's address"),
        ({"address": []}, "empty"),
    ],
)
def test_bad_lists_are_refused_with_the_cause(fleet, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        simd_client.make_vec("counter", 2, **{**fleet.keywords, **keywords})


@pytest.mark.parametrize("envs_per_process", [1, 2])
def test_a_lost_hosts_envs_are_replayed_on_the_others(fleet, envs_per_process):
    def harm(step):
        if step == 7:
            assert spread_of(envs, fleet)[1]
            fleet[1].kill()

    keywords = {"on_crash": "replay", "envs_per_process": envs_per_process, **fleet.keywords}
    try:
        with simd_client.make_vec("small", 4, **keywords) as envs, pytest.warns(SimdWarning) as caught:
            record = rollout(envs, 20, harm)
            assert sum(spread_of(envs, [fleet[0], fleet[2]])) == 4
    finally:
        fleet[1].kill()
        fleet[1].start()
    assert_same(record, rollout(SyncVectorEnv([lambda: gymnasium.make(COUNTER)] * 4), 20))
    assert any("has replayed" in str(warning.message) for warning in caught)
