"""Envs with memory across episodes give the data of a run with no fault, through kills, loads and recycles."""

import contextlib
import signal
import threading

import gymnasium
import homemade
import numpy as np
import pytest
import stacks
from gymnasium.vector import SyncVectorEnv

import simd_client
from simd.diagnostics import experiments
from simd.diagnostics.experiments import Subject
from simd.worker.building.build import construct
from simd_client import ReplayFailed, SimdWarning
from tests.support.equality import assert_same, without_clock
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("error::simd_client.SimdWarning", "ignore:(?s).*replayed env.* exactly")


class Run:
    """A seeded run whose env may be killed, or saved and loaded, between any two calls."""

    def __init__(self, env, daemon=None, transport="auto"):
        self.env, self.daemon, self.transport = env, daemon, transport

    def kill(self):
        self.daemon.signal_worker(
            self.env.instance_id if isinstance(self.env, gymnasium.Env) else self.env.instance_ids[-1]
        )

    def load(self):
        data = simd_client.save(self.env)
        self.env.close()
        self.env = simd_client.load(data, allow_pickle=True, transport=self.transport, **self.daemon.keywords)

    def play(self, steps, faults=None, render=False, actions=None):
        space = self.env.action_space
        space.seed(0)
        actions = actions or [space.sample() for _ in range(steps)]
        record = [self.env.reset(seed=3)]
        for step, action in enumerate(actions):
            getattr(self, (faults or {}).get(step, ""), lambda: None)()
            record += [(render and self.env.render(),), self.env.step(action)]
            if isinstance(self.env, gymnasium.Env) and any(record[-1][2:4]):
                record.append(self.env.reset())
        self.env.close()
        return without_clock(record)


@pytest.mark.parametrize(
    ("factory", "steps", "transport"),
    [
        (stacks.cleanrl, 150, "local"),
        pytest.param(stacks.control, 30, "grpc", marks=pytest.mark.proof),
        (stacks.reacher, 20, "local"),
    ],
)
def test_a_real_stack_outlives_a_kill_a_load_and_recycles(daemon, factory, steps, transport):
    env = daemon.make(factory, on_crash="replay", recycle_after_episodes=2, transport=transport)
    faults, render = {steps // 2: "kill", steps - 9: "load"}, factory is stacks.reacher
    expected = Run(construct(factory, {})).play(steps, render=render)
    assert_same(Run(env, daemon, transport).play(steps, faults, render), expected)


@pytest.mark.parametrize(("mode", "transport"), [("NextStep", "grpc"), ("SameStep", "local")])
def test_so_do_envs_that_share_a_process(daemon, mode, transport):
    keywords = {"autoreset_mode": mode, "envs_per_process": 2, "recycle_after_episodes": 3, "transport": transport}
    envs = daemon.make_vec(stacks.cleanrl, 2, on_crash="replay", **keywords)
    expected = Run(SyncVectorEnv([stacks.cleanrl] * 2, autoreset_mode=mode)).play(150)
    first = envs.instance_ids[0]
    assert_same(Run(envs, daemon, transport).play(150, {120: "kill", 140: "load"}), expected)
    assert daemon.admin.instance(first)["generation"] > 2


def test_recycling_changes_no_data_without_replay_either(daemon, transport):
    env = daemon.make(homemade.Scenes, recycle_after_episodes=2, transport=transport)
    assert_same(Run(env).play(20), Run(homemade.Scenes()).play(20))
    assert daemon.admin.instance(env.instance_id)["generation"] == 3


def test_a_normaliser_with_sparse_rewards(daemon):
    with pytest.warns(SimdWarning, match="replayed env 0 exactly"):
        run = Run(daemon.make(stacks.sparse_rewards, on_crash="replay"), daemon)
        record = run.play(30, {20: "kill"}, actions=[1, 1, 2, 1, 2, 2] * 5)
    rewards = [round(float(result[1]), 3) for result in record if len(result) == 5 and result[2]]
    assert rewards == [2.683, 2.071, 2.283, 2.519, 2.746]


def test_an_atari_game_is_loaded_with_its_sticky_actions_and_its_frame_number(daemon):
    def begin(env):
        env.reset(seed=0), env.step(2), env.reset()
        return env

    with begin(daemon.make("ale_py:ALE/Pong-v5", on_crash="replay")) as env:
        data = simd_client.save(env)
    with simd_client.load(data, **daemon.keywords) as twin, begin(gymnasium.make("ale_py:ALE/Pong-v5")) as local:
        assert_same(*([one.step(step % 6) for step in range(200)] for one in (twin, local)))


def test_calls_with_different_arguments_are_different_calls(daemon):
    env = daemon.make(homemade.Tunable, on_crash="replay")
    for name, value in (("g", 3.0), ("g", 1.6), ("m", 2.0)):
        env.set_parameter(name, value)
    record = Run(env, daemon).play(12, {9: "kill"})
    assert {result[1] for result in record if len(result) == 5} == {1 + 1.6 * 2.0}


def test_a_new_process_has_its_own_pid_port_and_folder(daemon):
    env = daemon.make(homemade.Connected, on_crash="replay")
    rewards = [result[1] for result in Run(env, daemon).play(16, {6: "kill", 13: "load"}) if len(result) == 5]
    assert np.allclose(np.array(rewards) - rewards[0], np.repeat(range(4), 4))


def test_a_recycle_drops_a_leak_and_says_so_once(daemon):
    with daemon.make(homemade.Leaky, recycle_after_episodes=2) as env:
        with pytest.warns(SimdWarning, match=r"Leaky\.leak") as caught:
            for _ in range(5):
                env.reset()
        assert (len(caught), len(env.leak), env.scene) == (1, 1, 5)


def test_a_save_that_would_not_load_raises(daemon):
    with daemon.make("stateful:Clocked-v0", length=99, on_crash="replay") as env:
        for check in (True, None, None):
            env.reset()
            for _ in range(4):
                env.step(0)
            with pytest.raises(ReplayFailed, match=r"would not load.*step 3"):
                simd_client.save(env, check=check)
        assert simd_client.save(env, check=False) and len(daemon.admin.instances()) == 1


def test_with_no_room_a_save_is_not_tried(start_daemon):
    with start_daemon({"resources": {"max_instances": 1}}).make("stateful:Clocked-v0", on_crash="replay") as env:
        env.reset(), env.reset()
        assert simd_client.save(env)


def test_a_save_in_a_signal_handler_in_mid_step_is_refused_and_the_step_goes_on(daemon, tmp_path):
    refusals = []

    def handle(*_):
        with pytest.raises(ReplayFailed, match="in the middle of a call") as caught:
            simd_client.save(envs)
        refusals.append(caught.value)
        (tmp_path / "diary.go").touch()

    with daemon.make_vec("stateful:Treacherous-v0", 2, diary=tmp_path / "diary", on_crash="replay") as envs:
        envs.reset()
        before = signal.signal(signal.SIGUSR2, handle)
        try:
            with signalling_once(lambda: (tmp_path / "diary").exists()):
                assert envs.step(np.array([1, 61]))[0]["state"][:, 0].tolist() == [1, 61]
        finally:
            signal.signal(signal.SIGUSR2, before)
        assert refusals and simd_client.save(envs)


@contextlib.contextmanager
def signalling_once(condition):
    main = threading.get_ident()
    thread = threading.Thread(target=lambda: wait_until(condition) and signal.pthread_kill(main, signal.SIGUSR2))
    thread.start()
    yield
    thread.join()


def test_an_env_that_does_not_repeat_is_not_moved_in_mid_episode(daemon, transport):
    def endings(on_crash):
        keywords = {"envs_per_process": 2, "recycle_after_episodes": 2, "transport": transport}
        envs = daemon.make_vec("stateful:Clocked-v0", 2, on_crash=on_crash, **keywords)
        envs.set_attr("length", [4, 7])
        return [result[1:4] for result in Run(envs).play(40) if len(result) == 5]

    with pytest.warns(SimdWarning, match="recycled only when"):
        assert_same(endings("replay"), endings("raise"))


@pytest.mark.parametrize(
    ("name", "verdict", "detail"),
    [
        ("Scenes", "ok", "exact in a later episode"),
        ("Hidden", "warning", "cannot be carried: Hidden.drawn"),
    ],
)
def test_simd_check_judges_as_the_warning_does(daemon, name, verdict, detail):
    subject = Subject({"factory": f"homemade:{name}"}, daemon.keywords, [1, 0, 1])
    subject.load = lambda data: simd_client.load(data, allow_pickle=True, **daemon.keywords)
    with subject.make() as env:
        subject.play_a_little(env, 0)
        replay = experiments.Replay(subject, env)
    found = replay.judge()
    assert found.verdict == verdict and detail in found.detail
