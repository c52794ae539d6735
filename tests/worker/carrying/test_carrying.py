"""An env that moves into a new build at every reset gives what it would have, and what is left behind is named."""

import ast
import functools
import os
import pickle
import subprocess
import tracemalloc
import weakref

import homemade
import pytest
import stacks

from simd.worker.building import wrappers
from simd.worker.carrying import freezing, kinds
from simd.worker.carrying.freezing import BUILT
from tests.support.daemon import ENVS, ROOT, venv_python
from tests.worker.carrying.handing_over import Hosted, hand_over, names_in, successor


@pytest.fixture(autouse=True)
def alone_in_its_process_group(monkeypatch):
    """As a worker is. Here the group has the processes and threads of all tests, whose ids a count may meet."""
    monkeypatch.setattr(kinds, "_PIDS", [os.getpid()])


@pytest.mark.parametrize(
    "name", ["Scenes", "Generators", "Indirect", "Torch", "Containers", "closure", "Hooked", "Remade", "Misnamed"]
)
def test_a_home_made_wrapper_is_carried_whole(name):
    assert hand_over(getattr(homemade, name), episodes=8) == []


def test_a_count_that_met_the_old_processs_ids_is_named_by_the_new_one(monkeypatch):
    with monkeypatch.context() as old_process:
        old_process.setattr(kinds, "_is_own", lambda _, number: number in (5001, 5002))
        hosted = Hosted(homemade.Misnamed)
        hosted.play(0), hosted.play(1)
        saved = hosted.save()
    assert successor(homemade.Misnamed, saved)[1] == ["Misnamed.address"]


@pytest.mark.parametrize(
    "name",
    ["cleanrl", "sparse_rewards", "atari", "atari_of_gymnasium", "randomized", "control", "never_reset", "Dreamers"],
)
def test_a_real_stack_is_carried_whole(name):
    assert hand_over(getattr(stacks, name), episodes=4) == []


def test_a_sticky_action_outlives_the_reset_after_a_lost_life():
    def lives():
        from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

        return EpisodicLifeEnv(stacks.atari("Breakout", repeat_action_probability=0.9, max_episode_steps=None))

    assert hand_over(lives, episodes=4) == hand_over(stacks.atari_of_sb3, episodes=3) == []


@pytest.mark.parametrize("name", ["reacher", "rendered"])
def test_the_camera_stays_where_the_first_frame_aimed_it(name):
    assert hand_over(getattr(stacks, name), episodes=3, render=True) == []


def printed_in(venv, code):
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "clients", ENVS)))}
    result = subprocess.run([venv_python(venv), "-c", code], env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return ast.literal_eval(result.stdout.splitlines()[-1])


def hand_over_in(venv, name):
    code = f"import stacks, tests.worker.carrying.handing_over as it; print(it.hand_over(stacks.{name}, episodes=3))"
    return printed_in(venv, code)


@pytest.mark.parametrize(("venv", "name"), [("fetch", "fetch"), ("old", "sparse_rewards")])
def test_so_it_is_in_other_virtualenvs(venv, name):
    assert hand_over_in(venv, name) == []


def after_episodes(factory, count):
    hosted = Hosted(factory)
    for number in range(count):
        hosted.play(number)
    return hosted


def test_what_cannot_be_carried_is_named():
    names = hand_over(homemade.Hidden)
    assert names == ["Hidden.drawn", "Hidden.native", "Hidden.stream", "homemade._EPISODES"]
    assert hand_over(homemade.Memoizing) == ["homemade.Memoizing.begin.memo"]


def test_a_process_keeps_its_own_pid_port_descriptor_and_folder():
    assert hand_over(homemade.Connected, episodes=8) == ["Connected.log_is_open", "what other programs keep for it"]


@pytest.mark.parametrize("name", ["in_a_set", "as_a_key"])
def test_an_object_that_only_a_set_or_a_dicts_keys_hold_is_carried_or_named(name):
    saved = after_episodes(getattr(homemade, name), 2).save()
    new, names = successor(getattr(homemade, name), saved)
    assert (new.env.bonus(), bool(saved["missing"]), bool(names)) in [(2, False, False), (0, True, True)]


def test_a_subclass_of_a_generator_costs_only_itself():
    new, names = successor(homemade.Batched, after_episodes(homemade.Batched, 2).save())
    assert (new.env.scene, names) == (2, ["Batched.generator"])


def test_a_long_chain_takes_memory_in_proportion():
    def peak(length):
        tracemalloc.start()
        try:
            after_episodes(functools.partial(homemade.Chained, length), 1).save()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2000) < 5 * peak(500)


def test_what_is_too_large_is_walked_once_however_many_attributes_hold_it(monkeypatch):
    def objects_walked(holders):
        hosted, walked = Hosted(homemade.Scenes), []
        large = [homemade.Goal(float(number)) for number in range(200)]
        vars(hosted.env).update({f"holder{number}": large for number in range(holders)})
        monkeypatch.setattr(freezing, "fields_of", lambda value: walked.append(value) or vars(value))
        assert hosted.save()["missing"].count("holder") == holders
        return sum(type(value) is homemade.Goal for value in walked)

    monkeypatch.setattr(freezing, "LIMIT_BYTES", 20_000)
    assert objects_walked(5) == objects_walked(1) > 0


def test_a_leak_is_dropped_and_named_and_the_rest_is_carried():
    new, names = successor(homemade.Leaky, after_episodes(homemade.Leaky, 2).save())
    assert (new.env.leak, new.env.scene, names) == ([], 2, ["Leaky.leak"])


def test_hooks_win_for_their_layer_and_are_checked():
    new, names = successor(homemade.Hooked, after_episodes(homemade.Hooked, 2).save())
    assert (new.env.scene, new.env.unlisted, names) == (2, 0, [])
    saved = after_episodes(homemade.BadlyHooked, 2).save()
    assert successor(homemade.BadlyHooked, saved)[1] == ["BadlyHooked.simd_get_state()"]


def test_an_env_with_no_handles_is_not_reset_to_open_them():
    for factory in (homemade.Scenes, stacks.cleanrl):
        assert "opening_reset" not in after_episodes(factory, 2).save()


def test_an_object_that_the_env_drops_is_finalized():
    class Holder(homemade.Scenes):
        def build(self):
            self.client = homemade.Goal(homemade.Goal(1.0))

    hosted = Hosted(Holder)
    inner = weakref.ref(hosted.env.client.place)
    hosted.env.client = homemade.Goal(2.0)
    assert inner() is None
    assert successor(Holder, hosted.save())[0].env.client == homemade.Goal(2.0)


@pytest.mark.parametrize(
    "frozen",
    [
        (kinds.FUNCTION, 1, "os.makedirs", {}),
        (kinds.NAMED, "subprocess.Popen", None),
        (kinds.FUNCTION, 1, "gymnasium.envs.registration.make", {}),
        (kinds.OBJECT, 1, "simd.worker.building.trainer.TrainersCode", {}),
        (BUILT, "CartPoleEnv.spec"),
        (kinds.OBJECT, 1, "tempfile._TemporaryFileCloser", {}),
    ],
)
def test_a_state_cannot_name_code_that_is_not_the_envs(frozen):
    saved, changes = Hosted(homemade.Scenes).save(), {"Scenes": ({"begin": frozen}, (), None)}
    new, names = successor(homemade.Scenes, {**saved, "found": pickle.dumps((changes, [], None))})
    assert "begin" not in vars(new.env) and names == ["Scenes.begin"]
    with pytest.raises(ValueError, match="plain data"):
        successor(homemade.Scenes, {**saved, "found": pickle.dumps(os.getcwd)})


def test_nor_a_function_that_shares_a_module_with_one_of_simds_wrappers():
    def limited():
        return wrappers.TimeLimit(homemade.Scenes(), 5)

    changes = {"Scenes": ({"begin": (kinds.FUNCTION, 1, kinds.name_of(wrappers._first_frame), {})}, (), None)}
    new, names = successor(limited, {**Hosted(limited).save(), "found": pickle.dumps((changes, [], None))})
    assert "begin" not in vars(new.env.env) and names == ["Scenes.begin"]


@pytest.mark.parametrize(("key", "scene"), [("this daemon's", 2), ("another's", 0)])
def test_a_restricted_env_takes_only_generators_from_a_state_that_its_daemon_did_not_seal(key, scene):
    old, new = Hosted(homemade.Scenes, key), Hosted(homemade.Scenes, "this daemon's")
    old.play(0), old.play(1)
    names = names_in(new.carrier.restore(old.save(), new.reset))
    assert (new.env.scene, "Scenes.scene" in names) == (scene, not scene)
    assert new.env.np_random.random() == old.env.np_random.random()
