"""A change to what was read from an env reaches it, or raises. The oracle is the same env, run locally."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import heapq
import json
import pickle
import sys
import threading
import types
from pathlib import Path

import gymnasium
import numpy as np
import probes
import pytest
from probes import Mode, Pose

import simd_client
from simd_client.core import copy_watch, journal
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from tests.support.equality import assert_same


@dataclasses.dataclass
class Physics:
    gravity: float = 9.8
    winds: list = dataclasses.field(default_factory=list)


def configurable():
    env = probes.Counter()
    env.config = {"speed": 1, "a.b": {"lanes": [1, 2]}, 3: ({"deep": 0},), "tags": {"x"}, "sizes": np.ones(2)}
    env.goals, env.queue, env.rng = [{"at": 2}, {"at": 1}], collections.deque([1], 2), np.random.default_rng(0)
    env.physics, env.parts = Physics(), {"arm": types.SimpleNamespace(mass=1), "lock": threading.Lock()}
    env.facts = lambda: repr((env.config, env.goals, env.queue, env.physics, env.parts["arm"], env.rng.random()))
    return env


def change(env):
    config = env.config
    config["speed"] = 5
    config.setdefault("new", {})["x"] = 1
    config["a.b"]["lanes"] += [3]
    config["a.b"]["lanes"][:1] = (lane * 7 for lane in (1, 2))
    config[3][0]["deep"] = Mode.HARD
    config["tags"] -= {"x"}
    config.update(late=True)
    del config["speed"]
    for _ in range(2):
        env.goals.append({"at": 0})
        env.queue.append(2)
    for goal in env.goals:
        goal["at"] += 1
    env.physics.gravity = 1.6
    env.physics.winds.extend([1, 2])
    env.parts["arm"].mass = 4
    return env.goals.pop(0), env.rng.integers(99), env.parts["lock"].locked(), repr(config), env.facts()


@pytest.mark.parametrize(
    "made", [configurable, {"factory": f"{__name__}:configurable", "path": str(Path(__file__).parents[2])}]
)
def test_changes_reach_the_env(daemon, made):
    with daemon.make(made) as env:
        assert_same(change(env.unwrapped), change(configurable()))


def test_what_cannot_reach_the_env_raises_and_copies_are_plain(daemon):
    with daemon.make(configurable) as env:
        with pytest.raises(ValueError, match="read-only"):
            env.config["sizes"][0] = 2
        goal = env.goals[0]
        env.goals.reverse()
        with pytest.raises(RuntimeError, match=r"goals.\[0\] has changed since"):
            goal["at"] = 9
        goals, physics = env.goals, env.physics
        for plain in (copy.deepcopy(goals), pickle.loads(pickle.dumps(goals)), json.loads(json.dumps(goals))):
            assert_same(plain, [{"at": 1}, {"at": 2}])
            plain[0].clear()
        assert physics == Physics() and type(copy.copy(physics)) is Physics and env.goals == goals
        assert_same(env.echo(goals, physics)[0], ([{"at": 1}, {"at": 2}], Physics()))
    goals.clear()
    assert goals == []


def test_changes_that_go_around_methods_reach_the_env_with_the_next_call(daemon):
    def change(env):
        env.physics.winds = [5]
        heapq.heappush(env.physics.winds, 3)
        winds, arm = env.physics.winds, env.parts["arm"]
        record = [env.reset(seed=0), heapq.heapreplace(winds, 7), env.step(0), env.facts()]
        heapq.heappush(winds, 1)
        winds.append(9)
        heapq.heappush(winds, 0)
        env.physics.winds = winds
        vars(arm).update(mass=2, joints=[1])
        env.physics.__dict__["gravity"] = 1.6
        env.__dict__.update(gain=3.0)
        record += [env.step(1), env.facts()]
        arm.joints.append(2)
        heapq.heappop(winds)
        del winds
        fields = vars(env.physics)
        record += [env.facts(), env.step(0)]
        fields["gravity"] = 3.7
        return *record, env.facts()

    with daemon.make(configurable) as env:
        assert_same(change(env.unwrapped), change(configurable()))
        gc.collect(), env.step(0)
        assert len(env._simd_session._before_calls) == 1, "steps pay for copies that are gone"


class Cached:
    @functools.cached_property
    def lock(self):
        return threading.Lock()


def test_such_a_change_raises_once_if_it_cannot_be_made_and_a_cache_is_none(daemon):
    with daemon.make(configurable) as env:
        env.reset()
        env.cached, env.lists = Cached(), [[1]] * copy_watch.MOST_WATCHED
        assert env.cached.lock
        stale = env.physics.winds
        env.physics.winds.append(1)
        heapq.heappush(stale, 0)
        with pytest.raises(simd_client.SimdError, match=r"physics\.winds has changed since"):
            env.step(0)
        heapq.heappush(env.lists[0], 0)
        with pytest.raises(simd_client.SimdError, match=r"lists.\[0\] has not reached the env"):
            env.step(0)
        assert env.step(0) and env.physics.winds == env.lists[0] == [1]


@dataclasses.dataclass
class Slotted:
    __slots__ = ("items",)
    items: list


class Body:
    def __init__(self):
        self.mass, self.lock = 1, threading.Lock()

    def grow(self):
        self.mass += 1

    @property
    def view(self):
        return types.SimpleNamespace(body=self, lock=self.lock)


class Scene(probes.Counter):
    def __init__(self):
        super().__init__()
        self.metadata = {"render_modes": [], "render_fps": 1}
        self.bodies, self.body, self.all_physics = [Body(), Body()], Body(), [Physics(), Physics()]
        self.physics, self.by_kind, self.slotted = Physics(), collections.defaultdict(list), Slotted([1])
        self.level = 0

    def rebuild(self):
        self.body, self.physics = Body(), Physics()

    def level_up(self):
        self.level += 1

    def action_masks(self):
        return [True]

    def facts(self):
        masses = [body.mass for body in (self.body, *self.bodies)]
        return repr((self.metadata, masses, self.all_physics, self.physics, self.by_kind, self.slotted, self.level))


SCENES = [Scene, {"factory": f"{__name__}:Scene", "path": str(Path(__file__).parents[2])}]


def test_changes_through_metadata_defaults_slots_and_held_objects_reach_the_env_and_its_next_process(daemon):
    def change(env):
        body, physics, grow, view = env.body, env.physics, env.bodies[1].grow, env.body.view
        env.metadata["render_fps"] = 7
        env.metadata = {**env.metadata, "more": 1}
        env.metadata["render_modes"].append("ansi")
        env.by_kind["k"].append(1)
        env.slotted.items.append(2)
        env.physics.winds.append(1)
        body.mass, physics.gravity = 5, 2.0
        view.body.grow()
        grow()
        return body

    with daemon.make(Scene) as env:
        local = Scene()
        body, own = change(env), change(local)
        assert env.facts() == local.facts()
        daemon.admin.restart(env.instance_id)
        with pytest.warns(simd_client.SimdWarning):
            env.reset()
        body.mass = own.mass = 9
        assert env.facts() == local.facts()
        with pickle.loads(pickle.dumps(env)) as same:
            same.metadata["render_fps"] = local.metadata["render_fps"] = 8
            assert same.facts() == local.facts() and env.metadata["render_fps"] == 7
        assert type(copy.deepcopy(env.metadata)) is dict
        gymnasium.vector.SyncVectorEnv([lambda: env]).close()
    env.metadata["render_fps"] = 9
    env.metadata = {}


@pytest.mark.filterwarnings("ignore:.*cannot travel")
@pytest.mark.parametrize("made", SCENES)
def test_an_object_that_was_moved_or_replaced_refuses_writes(daemon, made):
    with daemon.make(made) as env:
        held = [env.bodies[0], env.bodies[1], env.all_physics[0], env.body, env.physics, env.body.view]
        grow = env.body.grow
        env.get_wrapper_attr("bodies.pop")(0)
        env.all_physics.reverse()
        env.rebuild()
        facts = env.facts()
        for is_read_again in (False, True):
            assert not is_read_again or (env.bodies and env.all_physics and env.body.view and env.physics)
            for one in held:
                with pytest.raises(RuntimeError, match="Read it again"):
                    one.mass = 77
            with pytest.raises(RuntimeError, match="Read it again"):
                grow()
        assert env.facts() == facts


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
@pytest.mark.parametrize("on_crash", ["raise", "truncate"])
def test_many_calls_are_all_repeated_or_else_one_call_raises(daemon, monkeypatch, on_crash):
    monkeypatch.setattr(journal, "MOST_CALLS", 300)

    def restart_after(method, calls):
        for _ in range(calls):
            method()
        daemon.admin.restart(env.instance_id)

    with daemon.make(Scene, on_crash=on_crash) as env:
        env.reset()
        restart_after(env.action_masks, 310)
        env.reset()
        restart_after(env.level_up, 290)
        env.reset()
        assert env.level == 290
        restart_after(env.level_up, 310)
        with pytest.raises(simd_client.ReplayFailed, match=r"level_up\(\).*simd_episode_methods"):
            env.reset()
        env.reset()
        level = env.level
        restart_after(env.level_up, 1)
        env.reset()
        assert env.level == level + 1


@pytest.mark.filterwarnings("ignore::simd_client.SimdWarning")
def test_of_a_vector_envs_many_calls_only_those_of_a_method_raise(daemon, monkeypatch):
    monkeypatch.setattr(journal, "MOST_CALLS", 300)
    with daemon.make_vec(Scene, 2, envs_per_process=2) as envs:
        envs.reset()
        for name in ("level", "level_up"):
            for _ in range(400):
                envs.call(name)
            daemon.admin.restart(envs.instance_ids[0])
            with pytest.raises(simd_client.ReplayFailed) if name == "level_up" else contextlib.nullcontext():
                envs.reset()
        envs.reset()
        envs.step(envs.action_space.sample())


def test_enums_named_tuples_and_paths_cross_whole_for_a_named_env(daemon, transport):
    with daemon.make("probes:Moded-v0", mode=Mode.HARD, folder=Path("a"), transport=transport) as env:
        assert_same(env.reset()[1], {"is_hard": True, "mode": Mode.HARD, "pose": Pose(1, 2.0), "file": Path("a/b")})


@pytest.mark.parametrize("value", [Mode.HARD, probes.Phase.MID, Pose(1, Mode.EASY)])
def test_a_reader_that_lacks_the_class_gets_one_that_compares_equal(monkeypatch, value):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "probes")
        found = decode(*encode(value))
        found = pickle.loads(pickle.dumps(found))
    assert type(found) is not type(value) and found == value == found and repr(found) == repr(value)
    assert hash(found) == hash(value)
    assert_same(decode(*encode(found)), value)


def test_a_keyword_that_both_simd_and_the_env_take_is_an_error(daemon):
    with pytest.raises(simd_client.SpawnFailed, match=r"both simd and the env take `wait`.*kwargs="):
        daemon.make("probes:Moded-v0", wait=3)
    with daemon.make("probes:Moded-v0", wait=3, kwargs={"wait": 4}) as env:
        assert env.wait == 4


def test_the_drop_in_refuses_a_keyword_that_it_does_not_know(daemon):
    with pytest.raises(TypeError, match="'on_crsh'; did you mean 'on_crash'"):
        simd_client.AsyncVectorEnv([lambda **_: probes.Counter()], on_crsh="replay", **daemon.keywords)


@pytest.mark.parametrize("key", ["action_chunk", "action_repeat"])
def test_a_reward_that_is_written_into_one_array_sums_as_in_single_steps(daemon, key):
    with daemon.make({"id": "probes:Moded-v0", key: 4}) as env:
        env.reset()
        assert sum(env.step([0] * 4 if key == "action_chunk" else 0)[1] for _ in range(2)) == 36
    with pytest.raises(simd_client.SpawnFailed, match=f"{key}.*whole number, not true"):
        daemon.make({"id": "probes:Moded-v0", key: True})


@pytest.mark.parametrize("depth", [None, 500])
def test_kwargs_that_are_cyclic_or_too_deep_are_refused(daemon, depth):
    value = []
    value.extend([] if depth else [value, value])
    for _ in range(depth or 0):
        value = [value]
    for make in (lambda: daemon.make("CartPole-v1", x=value), lambda: daemon.make({"id": "a", "kwargs": {"x": value}})):
        with pytest.raises(ValueError, match="levels deep"):
            make()
