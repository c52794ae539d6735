"""With on_crash="replay", a lost process costs no transition. An env that does not repeat is never passed as exact."""

import contextlib
import os
import signal

import gymnasium
import homemade
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import simd_client
from simd_client import ReplayFailed, SimdWarning
from simd_client.core.saving import Saved
from simd_client.wire.ops import RESET, RESTORE, SET, STEP
from tests.support.daemon import ROOT, TRANSPORTS, wait_until_gone
from tests.support.equality import assert_same
from tests.support.proxy import Proxy

WORKSHOP, TREACHEROUS = "stateful:Workshop-v0", "stateful:Treacherous-v0"
CONFIG = {
    "envs": {
        "pixels": {"id": "Reacher-v5", "pixels": True, "kwargs": {"width": 64, "height": 64}},
        "timed": {"id": WORKSHOP, "wrappers": f"gymnasium.wrappers:{RecordEpisodeStatistics.__name__}"},
    }
}

pytestmark = pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")


def rollout(env, steps, harm=lambda step: None, seed=3):
    env.action_space.seed(0)
    record = [env.reset(seed=seed)]
    for step in range(steps):
        harm(step)
        record.append(env.step(env.action_space.sample()))
        if isinstance(env, gymnasium.Env) and any(record[-1][2:4]):
            record.append(env.reset())
    return record


def fuse(tmp_path, times):
    (tmp_path / "fuse").write_bytes(bytes(times))
    return tmp_path / "fuse"


@pytest.mark.parametrize("fault", ["crash", "timeout", "restart"])
def test_a_run_with_faults_equals_one_without(daemon, transport, fault):
    def harm(step):
        if step in (7, 90):
            if fault == "restart":
                daemon.admin.restart(env.instance_id)
            else:
                daemon.signal_worker(env.instance_id, signal.SIGKILL if fault == "crash" else signal.SIGSTOP)

    with daemon.make("Hopper-v5", on_crash="replay", step_timeout=0.5, transport=transport) as env:
        with pytest.warns(SimdWarning, match="replayed env 0 exactly"):
            assert_same(rollout(env, 150, harm), rollout(gymnasium.make("Hopper-v5"), 150))
        instance = daemon.admin.instance(env.instance_id)
        assert (instance["generation"], instance["steps"]) == (3, 150)
    assert 'simd_replays_total{env="Hopper-v5"}' in daemon.http("GET", "/metrics").text


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("envs_per_process", [1, 2])
def test_a_vector_env_with_faults_equals_sync_vector_env(daemon, transport, mode, envs_per_process):
    keywords = {"autoreset_mode": mode, "envs_per_process": envs_per_process, "transport": transport}
    with daemon.make_vec("CartPole-v1", 4, on_crash="replay", **keywords) as envs:
        record = rollout(envs, 100, lambda step: step % 17 == 5 and daemon.signal_worker(envs.instance_ids[step % 4]))
    assert_same(record, rollout(SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, autoreset_mode=mode), 100))


def test_an_unseeded_episode_and_its_frames_are_replayed(daemon):
    with daemon.make("pixels", on_crash="replay") as env:
        rollout(env, 3, seed=None)
        with simd_client.load(simd_client.save(env), **daemon.keywords) as twin:
            daemon.signal_worker(env.instance_id)
            assert_same(env.step(np.ones(2)), twin.step(np.ones(2)))


def test_a_call_that_kills_the_new_process_too_is_not_tried_a_third_time(daemon, transport, tmp_path):
    keywords = {"fuse": fuse(tmp_path, 5), "diary": tmp_path / "diary", "transport": transport}
    with daemon.make(TREACHEROUS, on_crash="replay", **keywords) as env:
        with pytest.raises(simd_client.SimulatorCrashed, match="ended two processes") as caught:
            rollout(env, 3)
        assert (tmp_path / "diary").read_text().count("step 3") == 2 and env.reset()
    entries = Saved.from_bytes(caught.value.journal).entries(0)
    assert [entry.op for entry in entries if entry.op != SET] == [RESTORE, RESET, STEP, STEP, STEP]


def test_a_neighbour_of_the_env_that_keeps_crashing_loses_nothing(daemon, tmp_path):
    with daemon.make_vec(TREACHEROUS, 2, on_crash="replay_or_truncate", envs_per_process=2) as envs:
        envs.set_attr("fuse", [None, str(fuse(tmp_path, 2))])
        record = rollout(envs, 5)
    local = rollout(SyncVectorEnv([lambda: gymnasium.make(TREACHEROUS)] * 2), 5)
    assert_same(*([result[0]["state"][0] for result in run] for run in (record, local)))
    assert record[3][3].tolist() == [False, True]


def test_an_env_that_does_not_repeat_is_lost_with_the_first_difference(daemon, transport):
    difference = r"step 3 differed in observation\['state'\].*from its start, step 3 of episode 2"
    with daemon.make("stateful:Clocked-v0", length=99, side=100, on_crash="replay", transport=transport) as env:
        env.reset()
        rollout(env, 5)
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed, match=f"(?s)SIGKILL.*{difference}") as caught:
            env.step(0)
        assert caught.value.journal and env.reset()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_reset_that_follows_a_failed_replay_says_that_the_run_has_changed(daemon, transport, mode):
    keywords = {"length": 4, "autoreset_mode": mode, "transport": transport}
    with daemon.make_vec("stateful:Clocked-v0", 1, on_crash="replay", **keywords) as envs:
        rollout(envs, 4 if mode == "NextStep" else 3)
        daemon.signal_worker(envs.instance_ids[0])
        with pytest.warns(SimdWarning, match="step 3 differed") as caught:
            infos = (envs.step(np.zeros(1, int)) if mode == "NextStep" else envs.reset())[-1]
    assert len(caught) == 1 and infos["simd"]["reason"].tolist() == ["crashed"]


def test_a_loss_that_only_a_read_met_is_told_at_the_next_reset(daemon, transport):
    with daemon.make(WORKSHOP, transport=transport) as env:
        env.reset(seed=0)
        daemon.signal_worker(env.instance_id)
        daemon.wait_for(env.instance_id, generation=2)
        assert env.gain == 1.0
        with pytest.warns(SimdWarning, match="SIGKILL"):
            assert env.reset()[1]["simd"]["reason"] == "crashed"
        assert "simd" not in env.reset()[1]


def test_a_worker_that_stops_just_after_an_episodes_end_does_not_give_that_end_again(daemon, transport):
    keywords = {"autoreset_mode": "SameStep", "step_timeout": 0.5, "transport": transport}
    with daemon.make_vec(WORKSHOP, 1, length=2, on_crash="replay", **keywords) as envs:
        record = rollout(envs, 5, lambda step: step == 2 and daemon.signal_worker(envs.instance_ids[0], signal.SIGSTOP))
    local = SyncVectorEnv([lambda: gymnasium.make(WORKSHOP, length=2)], autoreset_mode="SameStep")
    assert_same(record, rollout(local, 5))


def test_truncation_can_be_the_fallback(daemon):
    with daemon.make("stateful:Clocked-v0", length=99, on_crash="replay_or_truncate") as env:
        last = rollout(env, 5)[-1][0]
        daemon.signal_worker(env.instance_id)
        assert_same(env.step(0)[:4], (last, 0.0, False, True))


def test_hooks_carry_state_across_episodes(daemon):
    with daemon.make("stateful:CurriculumWithHooks-v0", on_crash="replay") as env:
        record = rollout(env, 40, lambda step: step % 10 == 9 and daemon.signal_worker(env.instance_id))
    assert_same(record, rollout(gymnasium.make("stateful:CurriculumWithHooks-v0"), 40))


def test_a_methods_other_result_is_reported_and_the_wall_clock_in_statistics_is_not(daemon):
    with daemon.make("timed", length=2, on_crash="replay") as env:
        env.reset()
        env.step(0), env.step(0)
        os.kill(env.pid(), signal.SIGKILL)
        with pytest.warns(SimdWarning) as caught:
            assert "simd" not in env.reset()[1]
    assert ["pid gave another result" in str(warning.message) for warning in caught] == [True, False]


def test_a_restart_of_the_daemon_is_only_a_pause(start_daemon):
    daemon = start_daemon()
    keywords = {"on_crash": "replay", "envs_per_process": 2}
    vectors = [daemon.make_vec(WORKSHOP, 3, transport=transport, **keywords) for transport in TRANSPORTS]
    locals_ = [SyncVectorEnv([lambda: gymnasium.make(WORKSHOP)] * 3) for _ in vectors]
    for envs in (*vectors, *locals_):
        rollout(envs, 9)
    with vectors[0], vectors[1]:
        for end in (daemon.stop, daemon.kill):
            end()
            wait_until_gone(daemon.processes())
            daemon.start()
            for pair in zip(vectors, locals_):
                assert_same(*([one.step(np.ones(3, int)) for _ in range(9)] for one in pair))


def test_a_grpc_port_that_has_answered_before_gets_its_grace_on_a_new_connection_too(daemon, monkeypatch):
    def cut_once(host):
        monkeypatch.undo()
        raise simd_client.DaemonUnavailable("its gRPC port does not answer")

    with daemon.make(WORKSHOP, transport="grpc") as env:
        env.reset()
        daemon.admin.kill(env.instance_id)
        with pytest.raises(simd_client.InstanceLost):
            env.step(0)
        monkeypatch.setattr("simd_client.transport.grpc.find_gateway", cut_once)
        assert_same(rollout(env, 3), rollout(gymnasium.make(WORKSHOP), 3))


def test_closing_just_after_a_cut_frees_the_instances_at_once(daemon):
    with contextlib.closing(Proxy(daemon.port)) as tunnel:
        with daemon.make(WORKSHOP, address=tunnel.address):
            tunnel.cut()
        assert daemon.admin.instances() == []


def test_loading_twice_gives_two_envs_that_go_on_as_the_saved_one(daemon, transport):
    with daemon.make_vec("Hopper-v5", 2, on_crash="replay", autoreset_mode="same_step") as envs:
        rollout(envs, 70)
        data = simd_client.save(envs)
        twins = [simd_client.load(data, transport=transport, **daemon.keywords) for _ in range(2)]
        runs = [[one.step(np.ones((2, 3))) for _ in range(60)] for one in (envs, *twins)]
    assert_same(runs[1:], [runs[0]] * 2)
    assert not set(twins[0].instance_ids) & set(twins[1].instance_ids)


def test_an_sb3_env_is_replayed_and_saved_with_its_episode_statistics(daemon):
    def run(venv):
        results = [venv.step(np.ones(2, int)) for _ in range(20)]
        venv.close()
        return [(*result[:3], [info.get("episode", {}).get("l") for info in result[3]]) for result in results]

    venv = simd_client.sb3.make_vec_env("CartPole-v1", 2, seed=0, on_crash="replay", **daemon.keywords)
    venv.reset()
    venv.step(np.ones(2, int))
    twin = simd_client.load(simd_client.save(venv), **daemon.keywords)
    daemon.signal_worker(venv.instance_ids[0])
    assert_same(run(twin), run(venv))


def test_saved_data_of_format_1_opens(daemon):
    with simd_client.load((ROOT / "tests/client/saved/taxi-format-1.journal").read_bytes(), **daemon.keywords) as env:
        local = gymnasium.make("Taxi-v4")
        local.reset(seed=0)
        for action in (0, 2, 1):
            local.step(action)
        assert_same([env.step(3), env.reset()], [local.step(3), local.reset()])


def test_saved_data_of_format_2_opens_with_what_its_hooks_gave(daemon):
    local = SyncVectorEnv([lambda n=n: gymnasium.make("stateful:CurriculumWithHooks-v0", length=n) for n in (2, 3)])
    local.reset(seed=0)
    expected = [local.step(np.ones(2, int)) for _ in range(14)][7:]
    data = (ROOT / "tests/client/saved/curriculum-format-2.journal").read_bytes()
    with simd_client.load(data, **daemon.keywords) as envs:
        assert_same([envs.step(np.ones(2, int)) for _ in range(7)], expected)


def test_saved_data_of_format_3_opens_with_its_carried_state(daemon):
    local = homemade.Scenes()
    local.set_wrapper_attr("scene", 5)
    local.reset(seed=0), local.step(0), local.reset(), local.step(1)
    data = (ROOT / "tests/client/saved/scenes-format-3.journal").read_bytes()
    with simd_client.load(data, allow_pickle=True, **daemon.keywords) as env:
        assert_same(*([one.step(0), one.reset(), one.step(1)] for one in (env, local)))


def test_what_cannot_be_saved_or_loaded_says_why(daemon):
    with daemon.make(WORKSHOP) as env:
        with pytest.raises(ReplayFailed, match='on_crash="replay"'):
            simd_client.save(env)
        with pytest.raises(TypeError, match=r"env\.unwrapped"):
            simd_client.save(gymnasium.Wrapper(env))
    with daemon.make(WORKSHOP, length=9, on_crash="replay") as env:
        rollout(env, 5)
        data = simd_client.save(env)
    newer = data[:13] + b"\77" + data[14:]
    for damaged, cause in [(b"", "not data"), (data[:20], "truncated"), (data[:-1], "truncated"), (newer, "format 63")]:
        with pytest.raises(ReplayFailed, match=cause):
            simd_client.load(damaged, **daemon.keywords)
    with pytest.raises(ReplayFailed, match="damaged"):
        simd_client.load(data[:-9] + bytes(9), **daemon.keywords)
    for change, cause in [({"side": 3}, "has changed: its spaces"), ({"length": 2}, "step 2 differed in terminated")]:
        with pytest.raises(ReplayFailed, match=cause):
            simd_client.load(data, **change, **daemon.keywords)
    assert daemon.admin.instances() == [] and daemon.token not in repr(Saved.from_bytes(data))


def test_each_env_of_a_shared_process_has_its_own_two_tries_at_a_call(daemon, tmp_path):
    fuses = [tmp_path / "first", tmp_path / "second"]
    for file in fuses:
        file.write_bytes(bytes(1))
    with daemon.make_vec(TREACHEROUS, 2, on_crash="replay", envs_per_process=2) as envs:
        envs.set_attr("fuse", list(map(str, fuses)))
        assert_same(rollout(envs, 5), rollout(SyncVectorEnv([lambda: gymnasium.make(TREACHEROUS)] * 2), 5))
    assert [file.stat().st_size for file in fuses] == [0, 0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_first_ready_results_outlive_kills_and_recycling(daemon, transport, mode):
    locals_ = [SyncVectorEnv([lambda: gymnasium.make(WORKSHOP, side=100)], autoreset_mode=mode) for _ in range(3)]
    expected = [local.reset(seed=row)[0] for row, local in enumerate(locals_)]
    keywords = {"side": 100, "envs_per_process": 2, "recycle_after_episodes": 4, "transport": transport}
    with daemon.make_vec(WORKSHOP, 3, autoreset_mode=mode, on_crash="replay", **keywords) as envs:
        envs.async_reset(seed=0)
        for turn in range(40):
            observations, *_, ids = envs.recv(1 + turn % 3)
            for place, row in enumerate(ids):
                assert_same({key: batch[[place]] for key, batch in observations.items()}, expected[row])
                expected[row] = locals_[row].step(np.ones(1, int))[0]
            pid = envs.call("pid")[turn % 3] if turn in (4, 5) else None
            envs.send(np.ones(len(ids), int), ids)
            if pid:
                os.kill(pid, signal.SIGKILL)


def test_what_sb3s_set_attr_wrote_is_replayed_in_its_episode_and_in_later_ones(daemon):
    def run(fatal_steps):
        venv = simd_client.sb3.make_vec_env(WORKSHOP, 2, seed=0, length=4, on_crash="replay", **daemon.keywords)
        record = [venv.reset()]
        for step in range(12):
            if step == 1:
                venv.set_attr("robot.mass", 5.0, indices=1)
            if step in fatal_steps:
                daemon.signal_worker(venv.instance_ids[1])
            record.append(venv.step(np.ones(2, int))[:3])
        venv.close()
        return record

    record = run((2, 9))
    assert_same(record, run(()))
    assert record[-1][0]["state"][:, 2].tolist() == [1.0, 5.0]


def test_a_loaded_env_has_the_spaces_that_the_saved_one_had_come_to(daemon):
    with daemon.make("stateful:Shapeshifter-v0", on_crash="replay") as env:
        env.reset(options={"task": 500})
        env.step(0), env.action_space.sample()
        with simd_client.load(simd_client.save(env), **daemon.keywords) as twin:
            assert twin.action_space == env.action_space
            assert_same(*([(one.action_space.sample(), one.step(0)) for _ in range(3)] for one in (twin, env)))


def test_an_sb3_env_is_saved_with_the_seeds_and_options_of_its_next_reset(daemon):
    venv = simd_client.sb3.make_vec_env(WORKSHOP, 2, seed=5, on_crash="replay", **daemon.keywords)
    venv.set_options({"start": 3.0})
    twin = simd_client.load(simd_client.save(venv), **daemon.keywords)
    with contextlib.closing(venv), contextlib.closing(twin):
        assert_same(twin.reset(), venv.reset())


def test_a_variables_value_is_not_saved_and_comes_from_the_program_that_loads(daemon, monkeypatch):
    def reward(**keywords):
        with simd_client.load(data, allow_pickle=True, **keywords, **daemon.keywords) as twin:
            return twin.step(0)[1] - 1

    with daemon.make({"factory": "homemade:Tunable", "environment": {"TUNABLE_G": "1.625"}}, on_crash="replay") as env:
        env.reset()
        data = simd_client.save(env)
    assert "1.625" not in repr(Saved.from_bytes(data)) and reward() == 1.625
    monkeypatch.setattr("simd_client.core.saving._tickets", {})  # As in another program.
    with pytest.raises(ReplayFailed, match="needs the variable TUNABLE_G"):
        reward()
    monkeypatch.setenv("TUNABLE_G", "2")
    assert (reward(), reward(environment={"TUNABLE_G": "3"})) == (2, 3)
