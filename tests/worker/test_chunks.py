"""`action_chunk` and `skip_unseen_frames`, against the same env stepped one action at a time."""

import functools

import gymnasium
import numpy as np
import pytest
from chunked import Echo, OwnStack, Rolling, Walk, Witness
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TimeLimit

import simd_client
from simd.worker.skipping import blanks
from tests.support.daemon import venv_python
from tests.support.equality import assert_same

CONFIG = {"envs": {"walk": {"factory": "chunked:Walk", "kwargs": {"key": "is_success"}}}}
SKIPPING = {"action_chunk": 4, "skip_unseen_frames": True}
PUSHES = np.linspace(0.2, 1, 4, dtype=np.float32)[:, None]


def one_by_one(env, chunk):
    rewards = []
    for action in chunk:
        observation, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        if terminated or truncated:
            break
    return observation, sum(rewards), terminated, truncated, info, rewards


def play_both(env, local, chunks=2):
    """Returns the last info."""
    with env, local:
        assert_same(env.reset(seed=1)[0], local.reset(seed=1)[0])
        for _ in range(chunks):
            *results, info = env.step(PUSHES)
            assert_same(results, list(one_by_one(local, PUSHES)[:4]))
        return info


def test_chunks_of_any_length_equal_single_steps_through_episodes_and_kills(daemon, transport):
    local, generator = gymnasium.make("Hopper-v5"), np.random.default_rng(0)
    with daemon.make({"id": "Hopper-v5", "action_chunk": 5}, transport=transport, on_crash="replay") as env:
        assert env.action_space == spaces.Box(-1, 1, (5, 3))
        for seed in range(3):
            assert_same(env.reset(seed=seed), local.reset(seed=seed))
            for number in range(100):
                chunk = generator.uniform(-1, 1, (generator.integers(1, 6), 3))
                *expected, info, rewards = one_by_one(local, chunk)
                info.update(chunk_steps=len(rewards), chunk_rewards=np.pad(rewards, (0, 5 - len(rewards))))
                if (seed, number) == (1, 1):
                    daemon.signal_worker(env.instance_id)
                    with pytest.warns(simd_client.SimdWarning, match="replayed"):
                        assert_same(env.step(chunk), (*expected, info))
                else:
                    assert_same(env.step(chunk), (*expected, info))
                if expected[2]:
                    break
            assert expected[2]


def test_a_vector_of_a_named_env_takes_chunks_that_differ_in_length_in_one_process(daemon):
    with daemon.make_vec({"id": "walk", "action_chunk": 4}, 2, envs_per_process=2) as envs:
        envs.reset(seed=0, options={"goal": 2})
        observations, _, _, _, infos = envs.step([np.ones((4, 1)), np.ones((1, 1))])
    assert observations[:, 0].tolist() == infos["chunk_steps"].tolist() == [4, 1]
    assert infos["chunk_success"].tolist() == [[False, True, False, False], [False] * 4]
    assert infos["is_success"].tolist() == [0, 0]


def test_stable_baselines_learns_on_chunks(daemon):
    from stable_baselines3 import PPO

    venv = simd_client.sb3.make_vec_env({"id": "CartPole-v1", "action_chunk": 3}, 2, **daemon.keywords)
    model = PPO("MlpPolicy", venv, n_steps=32, batch_size=64, n_epochs=1).learn(64)
    venv.close()
    assert model.ep_info_buffer and all(2 * one["l"] < one["r"] <= 3 * one["l"] for one in model.ep_info_buffer)


@pytest.mark.parametrize("venv", ["old", "gym"])
def test_chunks_work_in_old_interpreters(daemon, venv):
    with daemon.make({"id": "CartPole-v1", "python": venv_python(venv), **SKIPPING}) as env:
        env.reset(seed=0)
        assert env.step([0, 1, 0])[1] == 3


def test_a_chunk_of_a_nested_space_is_a_list_or_a_batch(daemon):
    space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), rest=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))
    with daemon.make({"factory": lambda: Echo(space), "action_chunk": 3}) as env:
        env.reset()
        assert env.step(env.action_space.sample())[4]["chunk_success"].all()
        actions = [space.sample(), space.sample()]
        assert_same(env.step(actions)[:2], (actions[1], 2.0))


def test_a_wrong_chunk_is_refused_before_any_of_it_runs(daemon):
    with daemon.make({"factory": Walk, "action_chunk": 4}) as env:
        env.reset(seed=0)
        for chunk, cause in ((np.ones((5, 1)), "1 to 4 actions, not 5"), (np.ones(1), r"shape \(n, 1\), not shape")):
            with pytest.raises(ValueError, match=cause):
                env.step(chunk)
        assert env.steps == 0


def test_the_deadline_is_for_each_action(daemon):
    with daemon.make({"factory": Walk, "action_chunk": 5}, seconds=0.3, step_timeout=1) as env:
        env.reset(seed=0)
        assert env.step(np.ones((5, 1)))[4]["chunk_steps"] == 5
        env.reset(seed=0)
        env.seconds = 30
        with pytest.raises(simd_client.SimulatorTimeout):
            env.step(np.ones((5, 1)))


@pytest.mark.parametrize(("keys", "drawn"), [({}, [0, 0, 0, 1]), ({"draw_last": 2}, [0, 0, 1, 1])])
def test_only_the_last_frames_of_a_chunk_are_drawn(daemon, keys, drawn):
    with daemon.make({"factory": lambda: Witness(Rolling()), **SKIPPING, **keys}) as env:
        env.reset(seed=0)
        assert env.step(PUSHES)[4]["frame_drawn"] is True
        assert env.drawn == drawn


@pytest.mark.parametrize(
    "make",
    [
        lambda: Rolling(ends_at=6),
        lambda: TimeLimit(Rolling(shrinks=True), 6),
        lambda: FrameStackObservation(Rolling(), 3),
        lambda: FrameStackObservation(Rolling(ends_at=5), 2),
        lambda: TimeLimit(FrameStackObservation(Rolling(), 3), 7),
    ],
    ids=["an early end", "a time limit", "a stack", "a stack and an early end", "a stack and a time limit"],
)
def test_every_frame_that_is_returned_is_right(daemon, make):
    assert play_both(daemon.make({"factory": make, **SKIPPING}), make())["frame_drawn"] is True


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_repeated_action_skips_too(daemon, chunk):
    table = {"factory": lambda: Witness(Rolling(ends_at=8)), **SKIPPING, "action_repeat": 3, "action_chunk": chunk}
    with daemon.make(table) as env, Rolling(ends_at=8) as local:
        assert_same(env.reset(seed=0), local.reset(seed=0))
        for _ in range(2 if chunk else 3):
            *results, info = env.step(np.ones((chunk, 1) if chunk else 1))
            assert_same(results, list(one_by_one(local, np.ones((3 * (chunk or 1), 1)))[:4]))
        assert results[2] and info["frame_drawn"]
        assert env.drawn == [0, 0, not chunk, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    "make", [lambda: Rolling(ends_at=2, shrinks=True), lambda: FrameStackObservation(Rolling(ends_at=2), 2)]
)
def test_the_info_says_when_an_episodes_last_frame_could_not_be_drawn(daemon, make):
    with daemon.make({"factory": make, **SKIPPING}) as env:
        env.reset(seed=0)
        _, _, terminated, _, info = env.step(PUSHES)
        assert terminated and info["frame_drawn"] is False


def test_a_stack_of_the_users_own_is_noticed_and_can_have_its_frames(daemon):
    table = {"factory": lambda: OwnStack(Rolling()), **SKIPPING}
    with daemon.make(table) as env, pytest.raises(RuntimeError, match="Set draw_last"):
        env.reset()
        env.step(PUSHES)
    play_both(daemon.make({**table, "draw_last": 3}), OwnStack(Rolling()))


def test_a_wrapper_that_keeps_every_frame_gets_them(daemon):
    with daemon.make({"factory": lambda: gymnasium.wrappers.RenderCollection(Rolling()), **SKIPPING}) as env:
        with pytest.warns(simd_client.SimdWarning, match="RenderCollection uses every frame"):
            env.reset()
        env.step(PUSHES)
        frames = env.render()
        assert len(frames) == 5 and not blanks.has_blank(frames)


def test_envs_that_share_a_process_each_get_their_own_last_frame(daemon):
    makers = [functools.partial(Rolling, ends_at=step) for step in (2, 3)]
    with daemon.make_vec([{"factory": make, **SKIPPING} for make in makers], 2, envs_per_process=2) as envs:
        envs.reset(seed=0)
        observations = envs.step([PUSHES, PUSHES])[0]
    for seed, make in enumerate(makers):
        with make() as local:
            local.reset(seed=seed)
            assert_same(observations["top"][seed], one_by_one(local, PUSHES)[0]["top"])


def test_dm_controls_frames_are_skipped_and_its_last_is_drawn(daemon):
    def make():
        from dm_control import suite
        from dm_control.suite.wrappers import pixels

        env = suite.load("cartpole", "swingup", task_kwargs={"random": 0, "time_limit": 0.06})
        env = pixels.Wrapper(env, render_kwargs={"height": 24, "width": 32, "camera_id": 0})
        return pixels.Wrapper(env, False, {"height": 16, "width": 16, "segmentation": True}, "parts")

    with daemon.make({"factory": make, **SKIPPING}) as env, daemon.make(make) as plain:
        assert_same(env.reset(), plain.reset())
        for _ in range(2):
            *results, info = env.step(PUSHES)
            assert_same(results[0], one_by_one(plain, PUSHES)[0])
        assert (info["chunk_steps"], info["frame_drawn"]) == (2, True)


def test_a_blank_is_known_after_what_wrappers_do_to_frames_and_a_plain_frame_is_none():
    blank, real = (
        blanks.fill(np.empty((48, 64, 3), np.uint8), 7),
        np.arange(48 * 64 * 3, dtype=np.uint8).reshape(48, 64, 3),
    )
    gray = (blank @ [0.2125, 0.7154, 0.0721]).astype(np.uint8)
    for changed in (gray, blank[::2, ::2], np.dstack([real, blank]), blank / 127.5 - 1, np.maximum(blank, real)):
        assert blanks.has_blank({"frames": [changed]})
    for plain in (real, real * 0, real * 0 + 255, np.zeros((64, 64)), np.ones((64, 64)), np.full(500, 254)):
        assert not blanks.has_blank(plain)
    assert not blanks.replace(blank, 8, real)[1]
    assert_same(blanks.replace(np.rot90(blank).ravel() * 1.0, 7, real), (np.rot90(real).ravel() * 1.0, True))
