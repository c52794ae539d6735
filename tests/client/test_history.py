"""Where the carried state is not enough, a new process runs every call since the env was built."""

import copy
import os
import signal
import warnings

import homemade
import numpy as np
import pytest

import simd_client
from simd_client import ReplayFailed, SimdWarning
from simd_client.checkpoints import save_episode
from simd_client.core import call_log, restoring
from simd_client.core.saving import Saved
from tests.client.test_carried_state import Run
from tests.support.equality import assert_same

pytestmark = pytest.mark.filterwarnings("error::simd_client.SimdWarning", "ignore:(?s).*replayed env.* exactly")


def table(name, **keys):
    return {"factory": f"homemade:{name}", **keys}


def rewards(record):
    return [result[1] for result in record if len(result) == 5]


@pytest.mark.parametrize("env", [table("OfTheClass"), table("in_a_set"), "stateful:Curriculum-v0"])
def test_state_that_cannot_be_carried_outlives_kills_and_a_load(daemon, transport, env, monkeypatch):
    monkeypatch.setattr(call_log, "_CHUNK_BYTES", 2000)  # So that most of it is read from the file.
    monkeypatch.setattr(call_log, "_MOST_MEMORY_BYTES", 4000)
    run = Run(daemon.make(env, on_crash="replay", transport=transport), daemon, transport)
    with pytest.warns(SimdWarning, match="exactly, from its first call"):
        record = run.play(40, {10: "kill", 22: "load", 31: "kill"})
    assert_same(record, Run(daemon.make(env)).play(40))


def test_envs_that_share_a_process_and_a_class_are_replayed_in_their_order(daemon):
    def play(faults):
        envs = daemon.make_vec(table("OfTheClass"), 2, on_crash="replay", envs_per_process=2)
        return Run(envs, daemon).play(24, faults)

    assert_same(play({12: "kill", 18: "load"}), play({}))


def test_a_collectors_frames_are_not_dropped_as_a_leak(daemon):
    with daemon.make(table("Collector"), on_crash="replay") as env:
        for _ in range(3):
            env.reset(), env.step(0), env.step(1)
        daemon.signal_worker(env.instance_id)
        assert len(env.frames) == 6
        assert len(save_episode(env)) < len(simd_client.save(env, check=False))


def test_past_its_limit_the_history_says_so_and_is_not_run(daemon):
    with daemon.make(table("Slow", replay_limit="0.2s"), on_crash="replay") as env:
        with pytest.warns(SimdWarning, match=r"replay_limit of 0.2 s.*lacks homemade.OfTheClass.level") as caught:
            for _ in range(8):
                env.reset(), env.step(0), env.step(1)
        with pytest.raises(ReplayFailed, match="replay_limit"):
            simd_client.save(env)
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed, match=r"lacks homemade.OfTheClass.level.*replay_limit"):
            env.step(0)
        assert len(caught) == 1


def test_an_endless_episode_meets_the_limit_too(daemon):
    with daemon.make({"id": "probes:Counter-v0", "replay_limit": "0.001s"}, length=10**6, on_crash="replay") as env:
        with pytest.warns(SimdWarning) as caught:
            Run(env).play(600)
        assert "cannot be replayed or saved" in str(caught[-1].message)


def test_with_no_history_a_native_object_is_no_reason_to_refuse_and_the_replay_is_not_called_exact(daemon):
    with pytest.warns(SimdWarning) as caught:
        env = daemon.make(table("Native", replay_limit="0.2s"), on_crash="replay")
        assert_same(Run(env, daemon).play(20, {18: "kill"}), Run(homemade.Scenes()).play(20))
    assert "Native.stream" in str(caught[-1].message) and "exactly" not in str(caught[-1].message)


def test_a_long_replay_shows_its_progress(daemon, monkeypatch, capsys):
    monkeypatch.setattr(restoring, "_QUIET_SECONDS", 0)
    Run(daemon.make(table("OfTheClass"), on_crash="replay"), daemon).play(90, {85: "kill"})
    assert "simd is replaying homemade:OfTheClass" in capsys.readouterr().err


def test_an_info_that_differs_between_replays_is_noise(daemon):
    with pytest.warns(SimdWarning, match=r"exactly, but for info\['sample'\]"):
        record = Run(env := daemon.make(table("Noisy"), on_crash="replay"), daemon).play(12, {6: "kill", 10: "kill"})
    assert rewards(record) == rewards(Run(homemade.Scenes()).play(12))
    assert daemon.admin.instance(env.instance_id)["generation"] == 4  # The second kill took no second try.


def test_an_info_that_is_the_same_in_every_replay_and_not_as_recorded_fails(daemon, tmp_path, monkeypatch):
    class Reading(homemade.Scenes):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"text": (tmp_path / "text").read_text()}

    monkeypatch.setattr(restoring, "_MOST_TRIES", 2)
    (tmp_path / "text").write_text("before")
    with daemon.make(Reading, on_crash="replay") as env:
        env.reset()
        (tmp_path / "text").write_text("after")
        daemon.signal_worker(env.instance_id)
        with pytest.raises(simd_client.SimulatorCrashed, match=r"the reset differed in info\['text'\]"):
            env.step(0)


@pytest.mark.parametrize(("on_crash", "scene"), [("raise", 2), ("truncate", 4), ("copy", 2)])
def test_calls_are_repeated_in_every_mode_and_truncation_keeps_the_state(daemon, on_crash, scene):
    with daemon.make(table("Tasks"), on_crash=on_crash.replace("copy", "raise")) as env:
        env.reset(), env.reset(), env.reset()
        env.set_task(7)
        daemon.signal_worker(env.instance_id)
        if on_crash == "truncate":
            with pytest.warns(SimdWarning, match="truncated"):
                assert env.step(0)[3]
        else:
            with pytest.raises(simd_client.SimulatorCrashed, match="starts afresh"):
                env.step(0)
        with copy.deepcopy(env) if on_crash == "copy" else env as same:
            same.reset()
            assert same.step(0)[1] == 1 + 700 + scene


@pytest.mark.parametrize("on_crash", ["raise", "replay"])
def test_an_exception_after_the_envs_own_child_was_killed_is_a_crash(daemon, on_crash):
    with daemon.make(table("Launching"), on_crash=on_crash) as env:
        env.reset(), env.reset()
        with pytest.raises(simd_client.RemoteError):
            env.step("no action")
        os.kill(env.child(), signal.SIGKILL)
        if on_crash == "raise":
            with pytest.raises(simd_client.SimulatorCrashed, match="lost its child cat, which was killed by SIGKILL"):
                env.step(0)
            env.reset()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*child gave another result")
            assert env.step(0)[1] == 1 + 2 + ord("x")


@pytest.mark.parametrize("fault", ["kill", "recycle"])
def test_an_id_of_the_old_program_is_not_carried_into_the_new_one(daemon, fault):
    env = daemon.make(table("Garage"), on_crash="replay", recycle_after_episodes=3 if fault == "recycle" else None)
    with pytest.warns(SimdWarning):
        assert set(rewards(Run(env, daemon).play(20, {10: fault}))) == {2}


def test_an_env_that_cannot_be_replayed_costs_a_checkpoint_only_its_episode(daemon):
    names = ["stateful:Workshop-v0", "stateful:Clocked-v0"]
    with daemon.make_vec(names, 2, length=99, on_crash="replay_or_truncate") as envs:
        envs.reset(seed=0)
        last = [envs.step(np.ones(2, int)) for _ in range(4)][-1]
        data, expected = simd_client.save(envs), envs.step(np.ones(2, int))
    with pytest.warns(SimdWarning, match="truncated"), simd_client.load(data, **daemon.keywords) as twin:
        result = twin.step(np.ones(2, int))
        assert twin.step(np.ones(2, int))[0]["state"][:, 0].tolist() == [6, 0]
    assert_same(result[0]["state"], np.stack([expected[0]["state"][0], last[0]["state"][1]]))
    assert result[3].tolist() == [False, True]


@pytest.mark.parametrize("fault", ["kill", "load"])
def test_code_that_was_edited_does_not_join_a_run_unnoticed(daemon, tmp_path, fault):
    (tmp_path / "edited.py").write_text("from homemade import Scenes as make\n")
    run = Run(daemon.make({"factory": "edited:make", "path": str(tmp_path)}, on_crash="replay"), daemon)
    (tmp_path / "edited.py").write_text("from homemade import Scenes as make  # Edited.\n")
    with pytest.warns(SimdWarning) as caught:
        run.play(8, {6: fault})
    texts = " ".join(str(warning.message) for warning in caught)
    assert "edited.py has changed" in texts and "exactly" not in texts


def test_a_save_with_an_array_in_any_field_is_called_damaged(daemon):
    def variants(value):
        yield np.zeros(3)
        for key in value if type(value) is dict else range(len(value)) if type(value) in (list, tuple) else ():
            for other in variants(value[key]) if key not in ("kwargs", "code") else [np.zeros(3)]:
                yield (
                    {**value, key: other}
                    if type(value) is dict
                    else type(value)([*value[:key], other, *value[key + 1 :]])
                )

    with daemon.make_vec({"id": "CartPole-v1"}, 1, on_crash="replay_or_truncate", step_timeout=9) as envs:
        envs.reset()
        saved = Saved.from_bytes(simd_client.save(envs))
    for name, value in vars(saved).items():
        for other in variants(value):
            with pytest.raises(ReplayFailed, match="damaged"):
                data = simd_client.core.saved_file.pack(4, {**vars(saved), name: other})
                simd_client.load(data, allow_pickle=True, **daemon.keywords).close()
