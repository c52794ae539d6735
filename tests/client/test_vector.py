"""The vector env, with SyncVectorEnv as the oracle."""

import contextlib
import copy
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import simd_client
from tests.support.equality import assert_same
from tests.support.interrupts import interrupted_at


def pair(daemon, transport, env_id, mode=AutoresetMode.NEXT_STEP, count=3, **kwargs):
    remote = daemon.make_vec(env_id, count, autoreset_mode=mode, transport=transport, **kwargs)
    make = lambda: gymnasium.make(env_id, **copy.deepcopy(kwargs))  # noqa: E731
    return remote, SyncVectorEnv([make] * count, autoreset_mode=mode)


def rollout(envs, steps, seed=7):
    envs.action_space.seed(0)
    record = [envs.reset(seed=seed)]
    for _ in range(steps):
        record.append(result := envs.step(envs.action_space.sample()))
        ended = result[2] | result[3]
        if envs.autoreset_mode == AutoresetMode.DISABLED and ended.any():
            record.append(envs.reset(options={"reset_mask": ended}))
    envs.close()
    return record


@pytest.mark.parametrize(
    ("env_id", "mode", "kwargs"),
    [
        *[("CartPole-v1", mode, {}) for mode in AutoresetMode],
        ("HalfCheetah-v5", AutoresetMode.NEXT_STEP, {"max_episode_steps": 20}),
        ("HalfCheetah-v5", AutoresetMode.SAME_STEP, {"max_episode_steps": 20}),
        ("Blackjack-v1", AutoresetMode.SAME_STEP, {}),
        ("Blackjack-v1", AutoresetMode.DISABLED, {}),
        ("Taxi-v4", AutoresetMode.NEXT_STEP, {"max_episode_steps": 20}),
    ],
)
def test_output_equals_sync_vector_envs(daemon, transport, mode, env_id, kwargs):
    remote, local = pair(daemon, transport, env_id, mode, **kwargs)
    for name in ("observation_space", "action_space", "single_action_space", "metadata", "autoreset_mode"):
        assert getattr(remote, name) == getattr(local, name)
    assert_same(rollout(remote, 70), rollout(local, 70))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_last_observations_and_success_flags_survive_uneven_episodes(daemon, transport, mode):
    envs = pair(daemon, transport, "probes:Counter-v0", mode, count=2)
    for one in envs:
        one.set_attr("length", [3, 5])
    assert_same(*(rollout(one, 20, seed=[4, 9]) for one in envs))


@pytest.mark.parametrize("script", ["shifting", "nan", "zam", "reuse"])
def test_odd_results_are_batched_as_sync_vector_env_does(daemon, transport, script):
    remote, local = pair(daemon, transport, "probes:Scripted-v0", script=script)
    assert_same(rollout(remote, 35), rollout(local, 35))


def test_large_observations_are_fresh_copies(daemon, transport):
    remote, local = pair(daemon, transport, "probes:Scripted-v0", count=2, script="one_frame")
    assert_same(rollout(remote, 2), rollout(local, 2))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_camera_frames_keep_their_envs_and_their_order(daemon, transport, mode):
    envs = pair(daemon, transport, "probes:Noise-v0", mode)
    for one in envs:
        one.set_attr("length", [4, 7, 9])
    assert_same(*(rollout(one, 30) for one in envs))


def test_composite_actions_and_observations(daemon, transport):
    parts = [spaces.Discrete(3), spaces.Text(3), spaces.Sequence(spaces.Box(0, 1, (2,)))]
    space = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple(parts))
    assert_same(*(rollout(envs, 4) for envs in pair(daemon, transport, "probes:Echo-v0", space=space)))


def test_one_array_for_a_tuple_space_is_split_by_member(daemon, transport):
    space, actions = spaces.Tuple([spaces.Discrete(9)] * 2), np.array([[1, 2], [3, 4]])
    remote, local = pair(daemon, transport, "probes:Echo-v0", count=2, space=space)
    with remote:
        remote.reset()
        local.reset()
        assert_same(remote.step(actions), expected := local.step(actions))
        remote.send(actions)
        observations, *_, ids = remote.recv()
        assert_same(tuple(member[np.argsort(ids)] for member in observations), expected[0])


def test_a_wrong_dtype_is_cast_and_a_wrong_shape_names_its_key(daemon, transport):
    remote, local = pair(daemon, transport, "probes:Scripted-v0", script="misdeclared")
    with remote:
        assert_same(*([envs.reset()] + [envs.step(np.zeros(3, int)) for _ in range(3)] for envs in (remote, local)))
        with pytest.raises(
            ValueError, match=r"env 0: observation\['arm'\] has shape \(3,\), but its space says \(1,\)"
        ):
            remote.step(np.zeros(3, int))


def test_a_wrong_shape_names_its_env_in_first_ready_order_too(daemon):
    with daemon.make_vec("probes:Scripted-v0", 3, script="misdeclared") as envs:
        envs.reset()
        for _ in range(3):
            envs.step([0] * 3)
        envs.send([0], [2])
        with pytest.raises(simd_client.SimdError, match="env 2: observation") as caught:
            envs.recv(1)
        assert caught.value.indices == [2]


def test_call_get_attr_set_attr_and_render(daemon, transport):
    def use(envs):
        envs.reset(seed=0, options={"level": 2})
        envs.set_attr("gain", [1.0, 2.0, 3.0])
        with pytest.raises(AttributeError):
            envs.call("task_description")
        record = envs.call("echo", 1, key=(2,)), envs.get_attr("gain"), envs.render(), envs.step([1, 1, 1])
        envs.close()
        return record

    assert_same(*map(use, pair(daemon, transport, "probes:Counter-v0", render_mode="rgb_array")))


def test_wrong_arguments_are_refused_and_step_no_env(daemon):
    with daemon.make_vec("probes:Counter-v0", 2, length=1, autoreset_mode="disabled") as envs:
        envs.reset()
        for call in (
            lambda: envs.step(np.zeros(3, int)),
            lambda: envs.step([0]),
            lambda: envs.reset(seed=[1]),
            lambda: envs.reset(options={"reset_mask": np.zeros(2, bool)}),
            lambda: envs.send([0, 0], [1, 1]),
        ):
            with pytest.raises(ValueError, match=r"envs|reset_mask|distinct"):
                call()
        with pytest.raises(TypeError, match="flatnonzero"):
            envs.send([0, 0], np.array([True, False]))
        with pytest.raises(TypeError, match="number of envs must be a whole number, not '2'"):
            daemon.make_vec("probes:Counter-v0", "2")
        assert envs.get_attr("steps") == (0, 0)
        envs.step([0, 0])
        with pytest.raises(AssertionError, match="reset_mask"):
            envs.step([0, 0])


def test_one_envs_exception_loses_none_of_the_others_results(daemon, transport):
    with daemon.make_vec("probes:Arm-v0", 3, transport=transport) as envs:
        envs.reset()
        with pytest.raises(simd_client.RemoteError, match="no IK solution") as caught:
            envs.step(np.array([1, 9, 1]))
        assert caught.value.indices == [1] and list(caught.value.results[1]) == [1, 0, 1]
        assert list(envs.step(np.zeros(3, int))[0][:, 0]) == [2, 1, 2]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_first_ready_gives_each_env_its_lockstep_data(daemon, transport, mode):
    remote, local = pair(daemon, transport, "probes:Counter-v0", mode, count=4)
    expected = [local.reset(seed=0)[0], *(local.step([1] * 4)[0] for _ in range(200))]
    seen = [[] for _ in range(4)]
    with remote:
        remote.async_reset(seed=0)
        for _ in range(40):
            observations, rewards, _, _, _, ids = remote.recv(2)
            assert len(ids) == len(rewards) == 2
            for index, observation in zip(ids, observations):
                seen[index].append(observation)
            remote.send(np.ones(2, int), ids)
    for index, observations in enumerate(seen):
        assert_same(observations, [batch[index] for batch in expected[: len(observations)]])


def test_a_slow_env_holds_nobody_up(daemon, transport):
    with daemon.make_vec("probes:Counter-v0", 3, transport=transport, step_timeout=600) as envs:
        envs.set_attr("step_seconds", [0, 500, 0])
        envs.reset()
        envs.send([0, 0, 0])
        for _ in range(20):
            ids = envs.recv(2)[5]
            assert sorted(ids) == [0, 2]
            envs.send([0, 0], ids)
        with pytest.raises(gymnasium.error.AlreadyPendingCallError):
            envs.send([0], [1])
        with pytest.raises(gymnasium.error.NoAsyncCallError):
            envs.recv(4)
        daemon.signal_worker(envs.instance_ids[1])  # close() would wait for its step.


def test_a_reset_discards_results_that_are_on_their_way(daemon, transport):
    with daemon.make_vec("probes:Counter-v0", 2, transport=transport) as envs:
        first = envs.reset(seed=0)
        envs.send([0, 0])
        assert_same(envs.reset(seed=0), first)
        assert list(envs.step([0, 0])[0][:, 0]) == [1, 1]


def test_wherever_ctrl_c_lands_in_recv_the_next_one_neither_hangs_nor_invents_a_result(daemon):
    remote, local = pair(daemon, "local", "CartPole-v1", count=2)
    local.reset(seed=0)
    expected = local.step(np.ones(2, int))[0]
    with remote:
        for line in itertools.count(1, 3):
            remote.reset(seed=0)
            remote.send(np.ones(2, int))
            if interrupted_at(line, remote.recv) is not True:
                break
            with contextlib.suppress(NoAsyncCallError):
                while True:
                    try:
                        observations, *_, ids = remote.recv()
                    except simd_client.SimdError as error:
                        assert "interrupted" in str(error)
                    else:
                        assert_same(observations, expected[ids])
    assert line > 100
