"""An env that moves into a new build at every reset gives what it would have, and what is left behind is named."""

import ast
import os
import pickle
import subprocess
import weakref

import homemade
import pytest
import stacks

from simd.worker.carrying import kinds
from simd.worker.carrying.freezing import BUILT
from tests.support.daemon import ENVS, ROOT, venv_python
from tests.worker.carrying.handing_over import Hosted, hand_over, successor


@pytest.mark.parametrize(
    "name", ["Scenes", "Generators", "Indirect", "Torch", "Containers", "closure", "Connected", "Hooked", "Remade"]
)
def test_a_home_made_wrapper_is_carried_whole(name):
    assert hand_over(getattr(homemade, name), episodes=8) == []


@pytest.mark.parametrize(
    "name", ["cleanrl", "sparse_rewards", "atari", "atari_of_gymnasium", "randomized", "control", "Dreamers"]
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


def hand_over_in(venv, name):
    code = f"import stacks, tests.worker.carrying.handing_over as it; print(it.hand_over(stacks.{name}, episodes=3))"
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "clients", ENVS)))}
    result = subprocess.run([venv_python(venv), "-c", code], env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return ast.literal_eval(result.stdout.splitlines()[-1])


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
    assert hand_over(homemade.Mistakable) == ["Mistakable.pid", "homemade.Mistakable.begin.memo"]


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
        (kinds.OBJECT, 1, "simd.worker.building.callables.TrainersCode", {}),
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


@pytest.mark.parametrize(("key", "scene"), [("this daemon's", 2), ("another's", 0)])
def test_a_restricted_env_takes_only_generators_from_a_state_that_its_daemon_did_not_seal(key, scene):
    old, new = Hosted(homemade.Scenes, key), Hosted(homemade.Scenes, "this daemon's")
    old.play(0), old.play(1)
    names = new.carrier.restore(old.save(), new.reset)
    assert (new.env.scene, "Scenes.scene" in names) == (scene, not scene)
    assert new.env.np_random.random() == old.env.np_random.random()
