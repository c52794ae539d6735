"""`action_chunk` and `skip_unseen_frames`, against the same env stepped one action at a time."""

import functools

import gymnasium
import numpy as np
import pytest
from chunked import Clocked, Collector, Counting, Echo, Glaring, OwnStack, Rolling, Walk
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics, TimeLimit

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


def play_both(env, local, chunks=3):
    """Returns the last info."""
    with env, local:
        assert_same(env.reset(seed=1)[0], local.reset(seed=1)[0])
        for _ in range(chunks):
            *results, info = env.step(PUSHES)
            assert_same(results, list(one_by_one(local, PUSHES)[:4]))
        return info


@pytest.mark.parametrize("table", [{"action_repeat": 2}, {"kwargs": {"max_episode_steps": 5}}])
def test_simds_own_wrappers_give_no_options_to_an_env_that_takes_none(daemon, table):
    class ForSb3(gymnasium.Wrapper):
        def reset(self, seed=None):
            return self.env.reset(seed=seed)

    with daemon.make({"factory": lambda: ForSb3(gymnasium.make("CartPole-v1")), **table}) as env:
        assert_same(env.reset(seed=1), gymnasium.make("CartPole-v1").reset(seed=1))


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


def drawn_in(env, action):
    """How many frames were drawn for each camera."""
    before = env.frames_drawn()
    return env.step(action), (env.frames_drawn() - before) // 2


@pytest.mark.parametrize(("keys", "drawn"), [({}, 1), ({"draw_last": 2}, 2)])
def test_only_the_last_frames_are_drawn_once_the_first_chunk_has_run(daemon, keys, drawn):
    with daemon.make({"factory": Counting, **SKIPPING, **keys}) as env:
        env.reset(seed=0)
        assert [drawn_in(env, PUSHES)[1] for _ in range(3)] == [4, drawn, drawn]


def test_frames_are_skipped_where_a_chunk_is_a_whole_episode(daemon):
    with daemon.make({"factory": lambda: TimeLimit(Counting(), 8), **SKIPPING, "action_chunk": 8}) as env:
        drawn = []
        for _ in range(3):
            env.reset(seed=0)
            drawn.append(drawn_in(env, np.tile(PUSHES, (2, 1)))[1])
    assert drawn == [8, 1, 1]


@pytest.mark.filterwarnings("error::simd_client.SimdWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Rolling(ends_at=10),
        lambda: TimeLimit(Rolling(shrinks=True), 10),
        lambda: FrameStackObservation(Rolling(), 3),
        lambda: RecordEpisodeStatistics(Clocked(Rolling())),
        lambda: TimeLimit(FrameStackObservation(Rolling(), 3), 11),
    ],
    ids=["an early end", "a time limit", "a stack", "a clock", "a stack and a time limit"],
)
def test_every_frame_that_is_returned_is_right(daemon, make):
    assert play_both(daemon.make({"factory": make, **SKIPPING}), make())["frame_drawn"] is True


@pytest.mark.parametrize(("chunk", "drawn"), [(None, [3, 1, 1, 1, 1, 1]), (2, [6, 1, 1])])
def test_a_repeated_action_skips_too(daemon, chunk, drawn):
    table = {"factory": Counting, **SKIPPING, "action_repeat": 3, "action_chunk": chunk}
    with daemon.make(table) as env, Rolling() as local:
        assert_same(env.reset(seed=0), local.reset(seed=0))
        for expected in drawn:
            results, count = drawn_in(env, np.ones((chunk, 1) if chunk else 1))
            assert_same((results[:4], count), (one_by_one(local, np.ones((3 * (chunk or 1), 1)))[:4], expected))


@pytest.mark.parametrize(
    "make", [lambda: Rolling(ends_at=10, shrinks=True), lambda: FrameStackObservation(Rolling(ends_at=10), 2)]
)
def test_the_info_says_when_an_episodes_last_frame_could_not_be_drawn(daemon, make):
    with daemon.make({"factory": make, **SKIPPING}) as env:
        env.reset(seed=0)
        _, _, terminated, _, info = [env.step(PUSHES) for _ in range(3)][-1]
        assert terminated and info["frame_drawn"] is False


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda _: OwnStack(Rolling()), "gives other results"),
        (lambda _: Glaring(Rolling()), "gives other results"),
        (lambda _: Collector(Rolling(), lambda frames, frame: frames.append((frame - 0.485) / 0.229)), "keeps frames"),
        (lambda _: Collector(Rolling(), lambda frames, frame: frames.append(float(frame.mean()))), "keeps frames"),
        (lambda _: gymnasium.wrappers.RenderCollection(Rolling()), "keeps frames"),
        (lambda path: Collector(Rolling(), lambda _, frame: np.save(path, frame)), "writes a file"),
        (lambda path: Collector(Rolling(), lambda file, frame: file.write(frame), open(path, "wb")), "keeps frames"),  # noqa: SIM115
        (lambda _: Rolling(draws_every=3), "does not draw in every step"),
    ],
    ids=["a stack", "a reward", "a scaled copy", "a mean", "a list", "a new file", "an open file", "a slow camera"],
)
def test_an_env_that_skipping_would_change_gets_every_frame_and_its_user_is_told_why(daemon, tmp_path, make, why):
    served, local = tmp_path / "served.npy", tmp_path / "local.npy"
    with pytest.warns(simd_client.SimdWarning, match=f"skips none.*{why}"):
        play_both(daemon.make({"factory": lambda: make(served), **SKIPPING}), make(local))
    assert not local.exists() or served.read_bytes() == local.read_bytes()


@pytest.mark.filterwarnings("error::simd_client.SimdWarning")
def test_a_stack_of_the_users_own_can_have_its_frames(daemon):
    play_both(daemon.make({"factory": lambda: OwnStack(Rolling()), **SKIPPING, "draw_last": 3}), OwnStack(Rolling()))


@pytest.mark.parametrize("start", [lambda env: env.reset(), lambda env: setattr(env, "resets", 2)])
def test_a_recorder_that_begins_later_gets_every_frame(daemon, start):
    with daemon.make({"factory": lambda: Collector(Rolling(), list.append, begins_at=2), **SKIPPING}) as env:
        env.reset(seed=0)
        env.step(PUSHES), env.step(PUSHES), start(env)
        with pytest.warns(simd_client.SimdWarning, match="keeps frames"):
            env.step(PUSHES)
        assert [frame.mean() < 200 for frame in env.kept] == [True] * 4


@pytest.mark.parametrize("since", ["later in the episode", "another episode"])
def test_blanks_that_are_kept_between_comparisons_are_an_error(daemon, since):
    def keep(frames, frame):
        frames.append(None if since == "later in the episode" and len(frames) < 12 else (frame.T - 0.485) / 0.229)

    episodes = 3 if since == "another episode" else 1
    table = {"factory": lambda: Collector(Rolling(), keep, begins_at=episodes), **SKIPPING}
    with pytest.raises(RuntimeError, match="holds blanks"), daemon.make(table) as env:
        for _ in range(episodes):
            env.reset(seed=0)
            for _ in range(4):
                env.step(PUSHES)


def test_a_blank_is_known_in_any_scale_or_stack_and_no_other_picture_is():
    blank, sizes = blanks.fill(np.empty((48, 64, 3), np.uint8), 7), {(48, 64)}
    real = np.random.default_rng(0).integers(0, 256, blank.shape)
    for kept in (
        blank,
        np.stack([real, blank[::-1]]) / 255,
        np.rot90(blank).T,
        blank.mean(2),
        np.dstack([real, blank]),
    ):
        assert blanks.holds_a_blank(kept, sizes)
    mask, marked = np.zeros((48, 64)), real.copy()
    mask[0, :2], marked[0, :3], marked[-1, -1] = 1, blank[0, :3], blank[-1, -1]
    assert not any(blanks.holds_a_blank(other, sizes) for other in (real, mask, marked, blank[:40], blank[:0], mask[0]))


def test_envs_that_share_a_process_each_get_their_own_last_frame(daemon):
    makers = [functools.partial(Rolling, ends_at=step) for step in (10, 11)]
    with daemon.make_vec([{"factory": make, **SKIPPING} for make in makers], 2, envs_per_process=2) as envs:
        envs.reset(seed=0)
        observations = [envs.step([PUSHES, PUSHES]) for _ in range(3)][-1][0]
    for seed, make in enumerate(makers):
        with make() as local:
            local.reset(seed=seed)
            assert_same(observations["top"][seed], one_by_one(local, np.tile(PUSHES, (3, 1)))[0]["top"])


@pytest.mark.filterwarnings("error::simd_client.SimdWarning")
def test_dm_controls_frames_are_skipped_and_its_last_is_drawn(daemon):
    def make():
        from dm_control import suite
        from dm_control.suite.wrappers import pixels

        env = suite.load("cartpole", "swingup", task_kwargs={"random": 0, "time_limit": 0.1})
        env.physics.model.vis.quality.shadowsize = 0  # Software rendering is slow with shadows.
        env = pixels.Wrapper(env, render_kwargs={"height": 24, "width": 32, "camera_id": 0})
        return pixels.Wrapper(env, False, {"height": 16, "width": 16, "segmentation": True}, "parts")

    with daemon.make({"factory": make, **SKIPPING}) as env, daemon.make(make) as plain:
        assert_same(env.reset(), plain.reset())
        for _ in range(3):
            *results, info = env.step(PUSHES)
            assert_same(results[0], one_by_one(plain, PUSHES)[0])
        assert (info["chunk_steps"], info["frame_drawn"]) == (2, True)


def test_a_late_frame_takes_the_place_of_its_own_blank_alone_turned_as_that_was():
    blank = blanks.fill(np.empty((48, 64, 3), np.uint8), 7)
    real = np.arange(48 * 64 * 3, dtype=np.uint8).reshape(48, 64, 3)
    assert not blanks.replace(blank, 8, real)[1]
    assert_same(blanks.replace(np.rot90(blank).ravel() * 1.0, 7, real), (np.rot90(real).ravel() * 1.0, True))
