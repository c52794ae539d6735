"""A remote env is the same as a local one. Both transports must pass."""

import gc
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import probes
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import AddRenderObservation

import simd_client
from tests.support.daemon import TRANSPORTS
from tests.support.equality import assert_same

REACHER = {"id": "Reacher-v5", "kwargs": {"width": 48, "height": 48}}
CONFIG = {
    "server": {"max_message_size": "40MB"},
    "envs": {
        "pixels": {**REACHER, "pixels": True},
        "both": {**REACHER, "pixels": "with_state"},
        "ant": {**REACHER, "id": "Ant-v5", "pixels": True, "render_quality": "fast"},
        "repeat": {"id": "probes:Counter-v0", "action_repeat": 3, "pixels": True},
        "wrapped": {
            "id": "Pendulum-v1",
            "wrappers": [
                "gymnasium.wrappers:TimeAwareObservation",
                {"name": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 2}},
            ],
        },
    },
}


def local_renderer(env_id, **kwargs):
    gc.collect()  # Collecting an earlier MuJoCo env later would blacken this one's frames.
    return gymnasium.make(env_id, **kwargs)


def rollout(env, steps, render=False):
    env.action_space.seed(5)
    record = [env.reset(seed=3)]
    for _ in range(steps):
        record.append(result := env.step(env.action_space.sample()))
        if render:
            record.append(env.render())
        if result[2] or result[3]:
            record.append(env.reset())
    env.close()
    return record


@pytest.mark.parametrize(
    "env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "Taxi-v4", "HalfCheetah-v5", "Ant-v5"]
)
def test_a_seeded_run_equals_a_local_one(daemon, transport, env_id):
    remote, local = daemon.make(env_id, transport=transport), gymnasium.make(env_id)
    for name in ("observation_space", "action_space", "metadata", "render_mode"):
        assert getattr(remote, name) == getattr(local, name)
    assert_same(rollout(remote, 250), rollout(local, 250))
    assert remote.simd_transport == transport


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("Reacher-v5", {"render_mode": "rgb_array", "width": 96, "height": 96}),
        ("Reacher-v5", {"render_mode": "rgbd_tuple", "width": 32, "height": 32}),
        ("CartPole-v1", {"render_mode": "rgb_array_list"}),
        ("FrozenLake-v1", {"render_mode": "ansi"}),
    ],
)
def test_frames_equal_a_local_envs(daemon, transport, env_id, kwargs):
    remote = rollout(daemon.make(env_id, transport=transport, **kwargs), 4, render=True)
    assert_same(remote, rollout(local_renderer(env_id, **kwargs), 4, render=True))


@pytest.mark.parametrize("name", ["pixels", "both"])
def test_pixel_observations_equal_add_render_observation(daemon, name):
    local = local_renderer("Reacher-v5", render_mode="rgb_array", **REACHER["kwargs"])
    local.reset(seed=0)
    local.render()
    local = AddRenderObservation(local, render_only=name == "pixels")
    remote = daemon.make(name)
    assert remote.observation_space == local.observation_space
    assert_same(rollout(remote, 3), rollout(local, 3))


def test_pixel_instances_agree_when_seeded_and_differ_when_not(daemon):
    with daemon.make_vec("ant", 2) as envs:
        first, second = envs.reset()[0]
        assert not np.array_equal(first, second)
        assert_same(*envs.reset(seed=[4, 4])[0])


def test_wrappers_from_the_config_run_in_the_worker(daemon):
    local = gymnasium.wrappers.TimeAwareObservation(gymnasium.make("Pendulum-v1"))
    assert_same(rollout(daemon.make("wrapped"), 9), rollout(gymnasium.wrappers.FrameStackObservation(local, 2), 9))


def test_action_repeat_sums_rewards_and_renders_only_the_last_frame(daemon):
    with daemon.make("repeat") as env:
        env.reset()
        before = env.renders
        assert env.step(1)[1:3] == (3.0, False)
        assert env.step(1)[1:3] == (2.0, True)
        assert env.renders == before + 2


def verdict(env):
    with warnings.catch_warnings(), env:
        warnings.simplefilter("ignore")
        try:
            check_env(env.unwrapped, skip_render_check=True)
        except Exception as error:
            return type(error)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "passes"),
    [
        ("CartPole-v1", {}, True),
        ("FrozenLake-v1", {}, True),
        ("HalfCheetah-v5", {}, True),
        ("probes:Scripted-v0", {"script": "nan"}, False),
    ],
)
def test_check_env_gives_the_local_verdict(daemon, transport, env_id, kwargs, passes):
    expected = verdict(gymnasium.make(env_id, **kwargs))
    assert (expected is None) == passes
    assert verdict(daemon.make(env_id, transport=transport, **kwargs)) == expected


def test_check_env_passes_with_every_render_mode(daemon):
    with daemon.make("CartPole-v1", render_mode="rgb_array") as env, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert check_env(env) is None


def test_every_kind_of_space_carries_its_values(daemon, transport):
    box, discrete = partial(spaces.Box, -np.inf, np.inf, (2,)), partial(spaces.Discrete, 3, start=-1)
    parts = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Text(4), spaces.Sequence(box())]
    space = spaces.Dict(z=spaces.Tuple(parts), a=spaces.Graph(box(), discrete()), m=spaces.OneOf([box(), discrete()]))
    remote = daemon.make("probes:Echo-v0", space=space, transport=transport)
    assert remote.observation_space == space
    assert_same(rollout(remote, 5), rollout(gymnasium.make("probes:Echo-v0", space=space), 5))


@pytest.mark.parametrize("script", ["shifting", "nan", "misdeclared", "zam"])
def test_nothing_is_cast_checked_or_reordered(daemon, transport, script):
    remote, local = (
        daemon.make("probes:Scripted-v0", script=script, transport=transport),
        gymnasium.make("probes:Scripted-v0", script=script),
    )
    flat = [gymnasium.wrappers.FlattenObservation(env) if script == "zam" else env for env in (remote, local)]
    assert_same(rollout(flat[0], 60), rollout(flat[1], 60))
    json.loads(daemon.http("GET", "/v1/instances?all=true").text, parse_constant=pytest.fail)


def test_observations_are_never_aliased_and_can_be_edited(daemon, transport):
    with daemon.make("probes:Scripted-v0", script="reuse", transport=transport) as env:
        env.reset()
        kept = [env.step(0)[0]["outer"]["inner"] for _ in range(100)]
    assert [array[0] for array in kept] == list(range(100))
    kept[0] -= 1
    assert kept[0][0] == -1


def test_the_env_may_edit_its_action(daemon, transport):
    with daemon.make("probes:Echo-v0", transport=transport) as env:
        env.reset()
        assert [env.step(np.full(2, step))[0][0] for step in range(4)] == [0, 1, 2, 3]


def test_odd_info_values_keep_their_types_and_a_lock_becomes_a_placeholder(daemon, transport):
    with daemon.make("probes:Scripted-v0", script="odd_info", transport=transport) as env:
        env.reset()
        with pytest.warns(simd_client.SimdWarning, match="lock") as caught:
            info = [env.step(0)[4] for _ in range(3)][-1]
    assert len(caught) == 1
    values = {"f32": np.float32(1.5), "none": None, "raw": b"\0", "pair": (1, [2]), 7: "int key", "inf": float("inf")}
    assert_same(
        info,
        {**values, "zero_d": np.array(3), "phase": probes.Phase.MID, "lock": simd_client.Placeholder("_thread.lock")},
    )


def test_huge_messages_arrive_intact_and_one_over_the_cap_names_the_setting(daemon, transport):
    with daemon.make("probes:Scripted-v0", script="five_frames", transport=transport) as env:
        assert env.reset(options={"blob": bytes(8_000_000)})[1] == {"size": 8_000_000}
        first, second = env.step(0)[0], env.step(0)[0]
        assert [(frame.min(), frame.max()) for frame in first.values()] == [(n, n) for n in range(1, 6)]
        assert second["4"].min() == 6
        with pytest.raises(simd_client.MessageTooLarge, match=r"41 MB.*40 MB.*server.max_message_size"):
            env.reset(options={"blob": bytes(41_000_000)})
        assert env.step(0)[0]["0"].max() == 3


def test_a_result_over_the_cap_names_the_setting_and_spares_the_instance(start_daemon):
    daemon = start_daemon({"server": {"max_message_size": "1MB"}})
    for transport in TRANSPORTS:
        with daemon.make("probes:Scripted-v0", script="two_frames", transport=transport) as env:
            with pytest.raises(simd_client.RemoteError, match=r"12.4 MB.*1 MB.*server.max_message_size"):
                env.reset()
            assert env.steps == 0


def test_the_env_is_reset_as_often_as_a_local_one(daemon, transport):
    with daemon.make("probes:Counter-v0", length=1, transport=transport) as env:
        for _ in range(10):
            env.reset()
            env.step(0)
        assert env.resets == 10


def test_each_scene_keeps_its_own_colour_while_others_open_and_close(daemon, transport):
    def open_ball(channel):
        env = daemon.make("scenes:Ball-v0", colour=np.eye(3)[channel].tolist(), transport=transport)
        env.reset(seed=channel)
        return env

    def frame(env):
        env.step(np.ones(1) * 0.1)
        return env.render()

    frames, red, green = {0: [], 1: [], 2: []}, open_ball(0), open_ball(1)
    for _ in range(20):
        frames[0].append(frame(red))
        frames[1].append(frame(green))
    red.close()
    with green, open_ball(2) as blue:
        frames[1].append(frame(green))
        frames[2].append(frame(blue))
    for channel, seen in frames.items():
        assert all(picture.mean((0, 1)).argmax() == channel and picture.max() > 100 for picture in seen)
        with local_renderer("scenes:Ball-v0", colour=np.eye(3)[channel]) as solo:
            solo.reset(seed=channel)
            assert_same(seen, [frame(solo) for _ in seen])


def test_the_first_frame_after_a_reset_is_fresh(daemon):
    with daemon.make("scenes:Ball-v0", colour=[1, 1, 1]) as env:
        env.reset(seed=0)
        first = env.render()
        for _ in range(30):
            env.step(np.ones(1))
        assert not np.array_equal(env.render(), first)
        env.reset(seed=0)
        assert_same(env.render(), first)


def test_calls_from_many_client_threads_all_run_on_one_worker_thread(daemon, transport):
    def turn(env):
        return env.step(np.full(1, 0.001))[0], env.render()

    with daemon.make("scenes:Ball-v0", colour=[1, 0, 0], transport=transport) as env:
        env.reset(seed=0)
        threads, got = [ThreadPoolExecutor(1) for _ in range(4)], []
        for index in range(100):
            got.append(threads[index % 4].submit(turn, env))
            if index % 25 == 0:
                assert daemon.admin.status()["instances"] == {"attached": 1}
            got[-1] = got[-1].result()
    with local_renderer("scenes:Ball-v0", colour=[1, 0, 0]) as local:
        local.reset(seed=0)
        assert_same(got, [turn(local) for _ in got])


def test_threads_that_call_at_once_each_get_their_own_answer(daemon, transport):
    with daemon.make("probes:Counter-v0", transport=transport) as env, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: env.echo(n)[0][0], range(200))) == list(range(200))
        assert len(env.threads) == 1
