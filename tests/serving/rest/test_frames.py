"""Looking at a frame must not change a run."""

import io
import threading

import numpy as np
import psutil
import pytest
from PIL import Image

import simd_client
from tests.support.daemon import venv_python
from tests.support.equality import assert_same
from tests.support.waiting import wait_until

SMALL = {"width": 64, "height": 48}
CONFIG = {
    "envs": {
        "osmesa": {"id": "Reacher-v5", "gl": "osmesa"},
        "hasty": {"factory": "sitters:reacher_with_a_hasty_camera", "kwargs": SMALL},
        "no-gl": {"id": "Reacher-v5", "gl": "none"},
        "pixels": {"id": "Reacher-v5", "pixels": "with_state", "kwargs": SMALL},
        "fetch": {"id": "gymnasium_robotics:FetchPush-v4", "python": venv_python("fetch")},
    }
}


def look(daemon, instance_id):
    return np.asarray(Image.open(io.BytesIO(daemon.admin.frame(instance_id))))


def run(env, between=lambda: None, seed=5):
    """The client renders first in mid-episode, since MuJoCo's free camera aims itself at that moment."""
    env.action_space.seed(0)
    between()
    record = [env.reset(seed=seed)]
    for step in range(6):
        between()
        record.append(env.step(env.action_space.sample()))
        if step in (2, 4) and env.render_mode:
            record.append(env.render())
    return [*record, env.reset()]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        pytest.param("Ant-v5", SMALL, marks=pytest.mark.proof),
        ("Ant-v5", {**SMALL, "render_mode": "rgb_array"}),
        ("Reacher-v5", {**SMALL, "render_mode": "depth_array"}),
        ("osmesa", {**SMALL, "render_mode": "rgb_array"}),
        pytest.param("fetch", {**SMALL, "render_mode": "rgb_array"}, marks=pytest.mark.proof),
    ],
)
def test_a_watched_mujoco_run_equals_an_unwatched_one(daemon, name, keywords):
    pictures = []
    with daemon.make(name, **keywords) as watched, daemon.make(name, **keywords) as alone:
        assert_same(run(watched, lambda: pictures.append(look(daemon, watched.instance_id))), run(alone))
    assert all(picture.shape == (48, 64, 3) and picture.std() > 5 for picture in pictures)
    assert not np.array_equal(pictures[1], pictures[-1])


def test_frames_drawn_while_the_client_steps_and_renders_change_neither(daemon):
    keywords, pictures = {**SMALL, "render_mode": "rgb_array"}, []
    with daemon.make("Reacher-v5", **keywords) as watched, daemon.make("Reacher-v5", **keywords) as alone:
        expected = run(alone)
        watcher = threading.Thread(target=lambda: pictures.extend(look(daemon, watched.instance_id) for _ in range(10)))
        watcher.start()
        while watcher.is_alive():
            assert_same(run(watched), expected)
    assert len(pictures) == 10


def test_the_camera_gives_its_memory_back_and_can_open_again(daemon):
    (instance,) = daemon.admin.spawn("hasty")
    worker, first = psutil.Process(instance["pid"]), look(daemon, instance["id"])
    while_open = worker.memory_info().rss
    wait_until(lambda: worker.memory_info().rss < while_open - 10**7)
    assert_same(look(daemon, instance["id"]), first)
    assert daemon.admin.kill(instance["id"])["last_exit"]["code"] == 0


def test_a_watched_classic_control_run_equals_an_unwatched_one(daemon):
    with daemon.make("Pendulum-v1") as watched, daemon.make("Pendulum-v1") as alone:
        watched.reset()
        assert_same(run(watched, lambda: look(daemon, watched.instance_id)), run(alone))


def test_an_env_whose_render_draws_random_numbers_is_never_rendered_for_a_watcher(daemon):
    keywords = {"private": True, "render_mode": "rgb_array"}
    with daemon.make("exhibits:Noisy-v0", **keywords) as watched, daemon.make("exhibits:Noisy-v0", **keywords) as alone:
        path = f"/v1/instances/{watched.instance_id}/frame"
        assert "its client has rendered none" in daemon.http("GET", path).json()["detail"]
        assert_same(run(watched, lambda: daemon.http("GET", path)), run(alone))
        assert (watched.renders, watched.resets) == (alone.renders, alone.resets)
        rendered = watched.render()
        assert_same(look(daemon, watched.instance_id), rendered)


def test_a_look_at_an_idle_instance_leaves_its_generators_for_the_client_to_come(daemon):
    ids = [instance["id"] for instance in daemon.admin.spawn("exhibits:Noisy-v0", 2)]
    assert look(daemon, ids[0]).shape == (16, 16, 3)
    with (
        simd_client.attach(ids[0], **daemon.keywords) as watched,
        simd_client.attach(ids[1], **daemon.keywords) as alone,
    ):
        assert_same(run(watched, seed=None), run(alone, seed=None))


def test_an_env_that_observes_pixels_shows_just_what_the_agent_sees(daemon):
    with daemon.make("pixels") as env:
        observation, _ = env.reset(seed=0)
        assert_same(look(daemon, env.instance_id), observation["pixels"])


@pytest.mark.parametrize(
    ("name", "limit"), [("Reacher-v5", {"memory_limit": "200MB"}), ("Pendulum-v1", {"step_timeout": 5})]
)
def test_nothing_is_drawn_that_could_take_a_run_over_its_limits(daemon, name, limit):
    with daemon.make(name, **limit) as env:
        env.reset()
        with pytest.raises(simd_client.SimdError, match="could take it over"):
            look(daemon, env.instance_id)
        env.step(env.action_space.sample())


@pytest.mark.parametrize(("name", "cause"), [("exhibits:Blind-v0", "no rgb_array"), ("no-gl", 'gl = "none"')])
def test_an_env_with_no_picture_says_why_and_lives_on(daemon, name, cause):
    (instance,) = daemon.admin.spawn(name)
    with pytest.raises(simd_client.SimdError, match=cause):
        look(daemon, instance["id"])
    assert daemon.admin.instance(instance["id"])["pid"] == instance["pid"]
