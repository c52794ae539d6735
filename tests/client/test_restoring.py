"""Where two features meet: writes, recycling, copies, deadlines and interrupts."""

import copy

import gymnasium
import numpy as np
import probes
import pytest
from gymnasium.error import ResetNeeded

import simd_client
from tests.support.equality import assert_same
from tests.support.interrupts import interrupted_at
from tests.support.waiting import wait_until

WORKSHOP, TREACHEROUS = "stateful:Workshop-v0", "stateful:Treacherous-v0"

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


def test_a_draw_from_the_envs_generator_survives_a_recycle(daemon, transport):
    def run(env):
        with env:
            return [(env.reset(seed=seed)[0], env.np_random.random(), env.step(0)[0]) for seed in (0, None, None)]

    remote = daemon.make("CartPole-v1", recycle_after_episodes=1, transport=transport)
    assert_same(run(remote), run(gymnasium.make("CartPole-v1")))
    assert daemon.admin.instance(remote.instance_id)["generation"] == 3


def test_a_draw_just_before_a_crash_does_not_spoil_the_next_reset(daemon):
    with daemon.make("CartPole-v1") as env:
        env.reset(seed=0)
        env.np_random.random()
        daemon.admin.restart(env.instance_id)
        assert env.reset()[0].shape == (4,)


def test_an_instance_that_replaces_one_that_was_ended_draws_what_follows_from_the_programs_seed(daemon):
    class Drawing(probes.Counter):
        def shuffle(self):
            self.order = np.random.random()

    def order_in_the_next_instance():
        np.random.seed(0)
        with daemon.make(Drawing) as env:
            env.shuffle()
            daemon.admin.kill(env.instance_id)
            env.reset()
            return env.order

    assert order_in_the_next_instance() == order_in_the_next_instance()


@pytest.mark.parametrize("event", ["recycle", "crash", "copy"])
def test_a_write_to_what_a_reset_built_holds(daemon, transport, event):
    with daemon.make(WORKSHOP, recycle_after_episodes=1 if event == "recycle" else None, transport=transport) as env:
        env.reset()
        env.robot.mass = 5.0
        if event == "crash":
            daemon.tree(env.instance_id)[1].kill()
        with copy.deepcopy(env) if event == "copy" else env as same:
            assert [same.reset()[0]["state"][2] for _ in range(3)] == [5, 5, 5]


def test_a_write_that_fails_in_the_new_process_is_reported(daemon):
    with daemon.make("Reacher-v5", render_mode="rgb_array", width=8, height=8) as env:
        env.reset()
        env.render()
        env.mujoco_renderer.viewer.cam.distance = 3.0  # Only a render makes the viewer.
        daemon.admin.restart(env.instance_id)
        with pytest.warns(simd_client.SimdWarning, match="failed to set mujoco_renderer.viewer.cam.distance"):
            env.reset()


def test_a_copy_of_a_vector_env_keeps_what_was_set(daemon, transport):
    with daemon.make_vec(WORKSHOP, 2, transport=transport) as envs:
        envs.set_attr("gain", [2.0, 3.0])
        with copy.deepcopy(envs) as twin:
            with pytest.raises(ResetNeeded, match="starts afresh"):
                twin.step([0, 0])
            assert twin.reset()[0]["state"][:, 2].tolist() == [2, 3]


def test_a_method_that_dies_as_its_result_is_encoded_runs_once(daemon, transport, tmp_path):
    with daemon.make(TREACHEROUS, diary=tmp_path / "diary", transport=transport) as env:
        with pytest.raises(simd_client.SimulatorCrashed, match="SIGSEGV in call"):
            env.poisoned_result()
        env.reset()
    assert (tmp_path / "diary").read_text() == "poisoned_result\n"


def test_a_step_that_the_stack_dump_cuts_short_is_a_timeout_and_no_result(daemon, transport):
    with daemon.make(TREACHEROUS, step_timeout=0.5, transport=transport) as env:
        env.reset()
        with pytest.raises(simd_client.SimulatorTimeout, match="step 1 within"):
            env.step(60)
        assert env.reset()[0]["state"][0] == 0 and env.step(1)[0]["state"][0] == 1


def test_a_worker_that_hangs_between_send_and_recv_is_killed(daemon, transport):
    with daemon.make_vec(TREACHEROUS, 1, step_timeout=0.5, transport=transport) as envs:
        envs.reset()
        envs.send([60])
        assert wait_until(lambda: daemon.admin.instance(envs.instance_ids[0])["last_exit"])["reason"] == "timeout"
        with pytest.raises(simd_client.SimulatorTimeout):
            envs.recv()


@pytest.mark.parametrize("kind", ["vector", "sb3"])
def test_ctrl_c_at_any_line_of_a_step_skips_no_transition(daemon, kind):
    make = simd_client.make_vec if kind == "vector" else simd_client.sb3.make_vec_env
    envs, line, outcome = make("probes:Counter-v0", 1, length=10**6, **daemon.keywords), 0, True
    while outcome is True:
        envs.reset()
        line += 1
        outcome = interrupted_at(line, lambda: envs.step(np.zeros(1, int)))
        try:
            assert envs.step(np.zeros(1, int))[0][0, 0] == (1 if outcome is True else 2), line
        except ResetNeeded:
            assert outcome is True
    envs.close()
    assert line > 100
