"""Random sequences of everything that a trainer, an operator and bad luck can do, with local envs as the oracle."""

import copy
import enum
import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import SyncVectorEnv
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from probes import Counter

import simd_client
from simd_client.wire.decoding import Malformed, decode
from simd_client.wire.encoding import encode
from simd_client.wire.objects import Permission
from tests.support.equality import assert_same
from tests.support.interrupts import interrupted_at
from tests.support.waiting import wait_until

ENV, COUNT = "stateful:Workshop-v0", 3
CONFIG = {"defaults": {"max_restarts": 1000}}
SETTINGS = settings(
    derandomize=True,
    phases=tuple(Phase) if "EXAMPLES" in os.environ else [Phase.generate],  # Shrinking takes minutes.
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 3)),
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)

seeds, actions, amounts = st.integers(0, 99), st.integers(0, 2), st.sampled_from([0.5, 2.0, 7.0])
paths = st.sampled_from(["gain", "robot.mass"])
rows = st.integers(0, COUNT - 1)
setups = st.fixed_dictionaries(
    {
        "on_crash": st.sampled_from(["raise", "replay"]),
        "recycle_after_episodes": st.sampled_from([None, 1, 2]),
        "side": st.sampled_from([2, 100]),
        "is_callable": st.booleans(),
    }
)


make_named = functools.partial(gymnasium.make, ENV)
A_PICKLE = encode(object(), permission=Permission(dump=True))


def unimportable_workshop():
    """A callable whose results hold objects of a class that only its pickle defines."""

    class Mood(enum.Enum):
        CALM, WILD = range(2)

    class Moody(gymnasium.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, {**info, "mood": Mood(int(action) % 2)}

    return lambda side: Moody(gymnasium.make(ENV, side=side))


def is_free(lock):
    return lock.acquire(blocking=False) and not lock.release()


def unnoted(info):
    return {key: value for key, value in info.items() if key not in ("simd", "_simd")}


def owner_of(env, path):
    return (env.unwrapped.robot, "mass") if path == "robot.mass" else (env.unwrapped, path)


class Machine(RuleBasedStateMachine):
    daemon = transport = remote = None

    def keywords(self, setup):
        self.replays = setup["on_crash"] == "replay"
        self.is_callable, keywords = setup["is_callable"], {**setup, "transport": self.transport}
        self.source = unimportable_workshop() if keywords.pop("is_callable") else ENV
        self.make_local = lambda: (self.source if self.is_callable else make_named)(side=setup["side"])
        return keywords

    def load(self, data):
        return simd_client.load(data, allow_pickle=self.is_callable, transport=self.transport, **self.daemon.keywords)

    def interrupted(self, line, work):
        """Whatever line it lands on, another thread can use the env, and this one can load no pickle."""
        outcome = interrupted_at(line, work)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(is_free, self.remote._simd_session.lock).result()
        with pytest.raises(Malformed):
            decode(*A_PICKLE)
        return outcome

    def kill(self, instance_id):
        instance = self.daemon.admin.instance(instance_id)
        if instance["state"] in ("ready", "attached"):
            psutil.Process(instance["pid"]).kill()
            wait_until(lambda: self.daemon.admin.instance(instance_id)["generation"] > instance["generation"])
            return True

    def teardown(self):
        if self.remote is not None:
            self.remote.close()


class OneEnv(Machine):
    @initialize(setup=setups, seed=seeds)
    def make(self, setup, seed):
        keywords = self.keywords(setup)
        self.remote, self.local = self.daemon.make(self.source, **keywords), self.make_local()
        self.reset(seed, None)

    @rule(seed=st.none() | seeds, options=st.none() | st.just({"start": 3.0}))
    def reset(self, seed, options):
        observation, info = self.remote.reset(seed=seed, options=options)
        assert_same((observation, unnoted(info)), self.local.reset(seed=seed, options=options))

    @rule(action=actions)
    def step(self, action):
        assert_same(self.remote.step(action), self.local.step(action))

    @rule()
    def render(self):
        assert_same(self.remote.render(), self.local.render())

    @rule(path=paths)
    def read(self, path):
        assert_same(self.remote.get_wrapper_attr(path), getattr(*owner_of(self.local, path)))

    @rule(path=paths, value=amounts)
    def write(self, path, value):
        setattr(*owner_of(self.remote, path), value)
        setattr(*owner_of(self.local, path), value)

    @rule()
    def draw(self):
        assert self.remote.np_random.random() == self.local.np_random.random()

    @rule(distance=amounts)
    def call(self, distance):
        assert self.remote.nudge(distance) == self.local.unwrapped.nudge(distance)

    @rule(seed=seeds)
    def copy(self, seed):
        with self.remote as original:
            self.remote = copy.deepcopy(original)
        self.reset(seed, None)

    @precondition(lambda self: self.replays)
    @rule()
    def save_and_load(self):
        with self.remote as original:
            data = simd_client.save(original)
        self.remote = self.load(data)

    @rule(seed=seeds)
    def crash(self, seed):
        if self.kill(self.remote.instance_id) and not self.replays:
            with pytest.raises(simd_client.SimulatorCrashed):
                self.remote.step(0)
            self.reset(seed, None)

    @rule(line=st.integers(1, 250), seed=seeds)
    def interrupt(self, line, seed):
        outcome = self.interrupted(line, lambda: self.remote.step(1))
        try:
            result = self.remote.step(1) if outcome is True else outcome[0]
        except ResetNeeded:
            self.reset(seed, None)
        else:
            assert_same(result, self.local.step(1))


def row_of(batch, place):
    """One env's part of a batch of observations or infos."""
    if not isinstance(batch, dict):
        return batch[place]
    present = [key for key in batch if not key.startswith("_") and batch.get(f"_{key}", [True] * COUNT)[place]]
    return {key: row_of(batch[key], place) for key in sorted(present) if key != "simd"}


class ManyEnvs(Machine):
    @initialize(setup=setups, mode=st.sampled_from(["NextStep", "SameStep"]), per_process=st.integers(1, 3), seed=seeds)
    def make(self, setup, mode, per_process, seed):
        keywords = {**self.keywords(setup), "autoreset_mode": mode, "envs_per_process": per_process}
        self.remote = self.daemon.make_vec(self.source, COUNT, **keywords)
        self.locals = [SyncVectorEnv([self.make_local], autoreset_mode=mode) for _ in range(COUNT)]
        self.expected = {}
        self.reset(seed)

    def compare(self, results, ids):
        for place, row in enumerate(ids):
            expected = self.expected.pop(row)
            assert_same([row_of(part, place) for part in results], [row_of(part, 0) for part in expected])

    def step_locally(self, ids, actions):
        self.expected.update((row, self.locals[row].step(np.array([action]))) for row, action in zip(ids, actions))

    @rule(seed=st.none() | seeds)
    def reset(self, seed):
        seeds = [None if seed is None else seed + row for row in range(COUNT)]
        self.expected = {row: envs.reset(seed=seeds[row]) for row, envs in enumerate(self.locals)}
        self.compare(self.remote.reset(seed=seeds), range(COUNT))

    @precondition(lambda self: not self.expected)
    @rule(actions=st.lists(actions, min_size=COUNT, max_size=COUNT))
    def step(self, actions):
        self.step_locally(range(COUNT), actions)
        self.compare(self.remote.step(np.array(actions)), range(COUNT))

    @rule(ids=st.lists(rows, unique=True), action=actions)
    def send(self, ids, action):
        ids = [row for row in ids if row not in self.expected]
        self.step_locally(ids, [action] * len(ids))
        self.remote.send(np.full(len(ids), action), ids)

    @precondition(lambda self: self.expected)
    @rule(count=st.integers(1, COUNT))
    def recv(self, count):
        *results, ids = self.remote.recv(min(count, len(self.expected)))
        self.compare(results, ids)

    @rule(path=paths)
    def read(self, path):
        assert self.remote.get_attr(path) == tuple(getattr(*owner_of(envs.envs[0], path)) for envs in self.locals)

    @rule(path=paths, values=st.lists(amounts, min_size=COUNT, max_size=COUNT))
    def write(self, path, values):
        self.remote.set_attr(path, values)
        for envs, value in zip(self.locals, values):
            setattr(*owner_of(envs.envs[0], path), value)

    @rule(distance=amounts)
    def call(self, distance):
        assert self.remote.call("nudge", distance) == tuple(envs.call("nudge", distance)[0] for envs in self.locals)

    @rule(seed=seeds)
    def copy(self, seed):
        with self.remote as original:
            self.remote = copy.deepcopy(original)
        self.reset(seed)

    @precondition(lambda self: self.replays and not self.expected)
    @rule()
    def save_and_load(self):
        with self.remote as original:
            data = simd_client.save(original)
        self.remote = self.load(data)

    @precondition(lambda self: self.replays or not self.expected)
    @rule(row=rows, seed=seeds)
    def crash(self, row, seed):
        if self.kill(self.remote.instance_ids[row]) and not self.replays:
            self.reset(seed)

    @precondition(lambda self: not self.expected)
    @rule(line=st.integers(1, 700), seed=seeds)
    def interrupt(self, line, seed):
        step = lambda: self.remote.step(np.ones(COUNT, int))  # noqa: E731
        outcome = self.interrupted(line, step)
        try:
            results = step() if outcome is True else outcome[0]
        except ResetNeeded:
            self.reset(seed)
        else:
            self.step_locally(range(COUNT), [1] * COUNT)
            self.compare(results, range(COUNT))


class Truncations(Machine):
    """A lost episode ends as a local one does that is cut short, in each view of envs and of a batch."""

    @initialize(is_sb3=st.booleans(), is_batch=st.booleans(), per_process=st.integers(1, 2))
    def make(self, is_sb3, is_batch, per_process):
        self.is_sb3, self.is_batch, self.per_process, self.lost = is_sb3, is_batch, per_process, set()
        env = {"factory": "batches:counters", "batched": True} if is_batch else {"factory": "probes:Counter"}
        keywords = {"on_crash": "truncate", "envs_per_process": per_process, "transport": self.transport}
        if is_sb3:
            self.remote = simd_client.sb3.make_vec_env(env, 4, **keywords, **self.daemon.keywords)
        else:
            self.remote = self.daemon.make_vec(env, 4, autoreset_mode="SameStep", **keywords)
        self.locals = [Counter() for _ in range(4)]
        self.reset()

    @rule()
    def reset(self):
        self.remote.reset()
        self.lost.clear()
        for env in self.locals:
            env.reset()

    @rule(victims=st.sets(st.integers(0, 3), min_size=1))
    def crash(self, victims):
        ids = list(dict.fromkeys(self.remote.instance_ids))
        for process in {row // self.per_process for row in victims}:
            # Kills with no finished episode between them would each wait longer for their restart.
            self.daemon.admin.restart(ids[process * len(ids) * self.per_process // 4])
            self.lost.update(range(process * self.per_process, (process + 1) * self.per_process))

    @rule(gain=amounts)
    def write(self, gain):
        self.remote.set_attr("gain", gain)
        for env in self.locals:
            env.gain = gain

    @rule()
    def step(self):
        observations, rewards, *flags, infos = self.remote.step(np.ones(4, int))
        for row, env in enumerate(self.locals):
            _, reward, terminated, truncated, _ = (None, 0, False, True, None) if row in self.lost else env.step(1)
            if self.is_sb3:
                assert (flags[0][row], infos[row]["TimeLimit.truncated"]) == (terminated or truncated, truncated)
                last = infos[row].get("terminal_observation")
            else:
                assert (flags[0][row], flags[1][row]) == (terminated, truncated)
                last = infos["final_obs"][row] if terminated or truncated else None
            if terminated or truncated:
                assert last[0] == env.steps
                env.reset()
            assert (observations[row][0], rewards[row]) == (env.steps, reward)
        self.lost.clear()
        assert self.is_batch or list(self.remote.get_attr("resets")) == [env.resets for env in self.locals]


@pytest.mark.parametrize("machine", [OneEnv, ManyEnvs, Truncations])
def test_any_sequence_of_calls_and_faults_gives_the_local_results(daemon, transport, machine):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", simd_client.SimdWarning)
        bound = type(machine.__name__, (machine,), {"daemon": daemon, "transport": transport})
        run_state_machine_as_test(bound, settings=SETTINGS)
