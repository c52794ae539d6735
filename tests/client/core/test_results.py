"""The worker's rows and the client's batches, with no process between them, against SyncVectorEnv."""

import copy
from itertools import permutations, product

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import assume, given
from hypothesis import strategies as st

from simd.worker.env_runner import EnvRunner
from simd.worker.inbox import IncomingRequest
from simd.worker.programs import Children
from simd.worker.written_files import WrittenFiles
from simd_client.core import results
from simd_client.core.even_steps import EvenSteps
from simd_client.core.session import Session
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import action_blocks, unpack_reply
from simd_client.wire.reply_writer import ReplyWriter
from tests.client.wire.test_values import seeded
from tests.support.equality import assert_same
from tests.support.requests import pack_request

SPACE = spaces.Dict(small=spaces.Box(0, 9, (2,), np.float32), large=spaces.Box(0, 9, (2000,), np.float64))
VALUES = [1, 2.5, True, np.float32(1), np.int8(3), np.bool_(True), np.ones(2), np.array(4.0), "a", "bc", None, (1, 2)]
# Listed, since Hypothesis takes far longer to build a dict than the test takes to run.
flat_infos = st.one_of(
    st.sampled_from([*product(permutations(["a", "b", 7], size), product(VALUES, repeat=size))]) for size in range(4)
).map(lambda pair: dict(zip(*pair)))
infos = flat_infos | st.builds(lambda outer, inner: {**outer, "nested": inner}, flat_infos, flat_infos)
turns = st.tuples(
    st.sampled_from([0, 1.5, np.float32(2), True]), st.booleans(), infos, infos, st.sampled_from(["f4", "f8"])
)
scripts = st.lists(st.lists(turns, min_size=2, max_size=2), min_size=1, max_size=4)


@pytest.fixture(autouse=True, scope="module")
def with_no_children():
    """Each runner would search this process's whole heap for the daemon that other files have started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Children, "look", lambda _: None)
        yield


class Actor(gymnasium.Env):
    observation_space, action_space = SPACE, spaces.Discrete(9)

    def __init__(self, script):
        self.script, self.first_info = copy.deepcopy(script), {}

    def reset(self, *, seed=None, options=None):
        return {"large": np.zeros(2000), "small": np.zeros(2, "f4")}, self.first_info

    def step(self, action):
        reward, over, info, self.first_info, dtype = self.script.pop()
        return {"large": np.full(2000, action + 0.5), "small": np.full(2, action, dtype)}, reward, over, False, info


class Process:
    """A worker, as far as its envs and its reply go."""

    turn_to = None
    save_partial_reply = report = staticmethod(lambda: None)

    def __init__(self, envs, rows):
        self.room = memoryview(bytearray(2**20))
        self.reply = ReplyWriter(lambda: self.room, 10**6)
        self.cells, self.files = memoryview(bytearray(2**14)).cast("q"), WrittenFiles()
        self.runner = EnvRunner(envs, {"allowed": None, "recycles": False, "factories": [], "replay_limit": 600}, self)
        self.runner.name_rows(rows)

    def run(self, blocks):
        self.runner.run(IncomingRequest(pack_request(1, 0, 0.0, blocks)))
        head, bulk_size = self.reply.finish()
        return unpack_reply(head, self.room[:bulk_size])


@seeded
@given(scripts, st.sampled_from([("NextStep", ops.STEP_OR_RESET), ("SameStep", ops.STEP_AND_RESET)]))
def test_any_mix_of_rows_is_batched_as_sync_vector_env_does(scripts, mode):
    rows = tuple(range(len(scripts)))
    local = SyncVectorEnv([lambda script=script: Actor(script) for script in scripts], autoreset_mode=mode[0])
    process, session = Process(list(map(Actor, scripts)), rows), Session(Recipe("", ("",)), len(rows))
    local.reset()
    for actions in (np.array(rows), [row + 1 for row in rows]):
        try:
            expected = local.step(actions)
        except (TypeError, ValueError):  # Gymnasium cannot batch these infos.
            assume(False)
        batch = results.Results(session, process.run(action_blocks(mode[1], rows, actions)))
        flags = [batch.scalars(member, bool) for member in (results.TERMINATED, results.TRUNCATED)]
        assert_same((batch.observations(SPACE), batch.scalars(results.REWARD, float), *flags, batch.infos()), expected)


def test_rewards_and_flags_that_are_tensors_of_one_number_are_batched_as_sync_vector_env_does():
    scripts = [[(torch.tensor([1.5 + row]), torch.tensor([row == 1]), {}, {}, "f4")] for row in range(2)]
    local = SyncVectorEnv([lambda script=script: Actor(script) for script in scripts])
    process, session = Process(list(map(Actor, scripts)), (0, 1)), Session(Recipe("", ("",)), 2)
    local.reset()
    batch = results.Results(session, process.run(action_blocks(ops.STEP_OR_RESET, (0, 1), [0, 0])))
    found = batch.scalars(results.REWARD, float), batch.scalars(results.TERMINATED, bool)
    assert_same(found, local.step([0, 0])[1:3])


INFO = {"x": 1.5, "n": 2, "ok": True, "v": np.ones((2, 1), "f2"), "s": np.int8(3)}


@pytest.mark.parametrize("reward", [1, np.float32(0.1), True])
@pytest.mark.parametrize(
    "info, first_info, fits",
    [
        ({}, {}, True),
        (INFO, {}, True),
        (INFO, {"x": np.float64(7), "n": 8}, True),
        (INFO, INFO, True),
        (INFO, {"n": 8}, True),
        (INFO, {"x": 7}, False),
        (INFO, {"s": np.int8(1), "x": 7.0, "n": 8, "ok": False}, True),
        ({}, {"x": 7.0}, True),
        ({"word": "a", **INFO}, {"nested": {"n": 1}, "n": 8}, True),
        (INFO, {"_x": 7.0}, False),
    ],
)
def test_even_steps_are_batched_as_sync_vector_env_does(info, first_info, fits, reward):
    class Even(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(0, 9, (2,))

        def reset(self, **_):
            return np.full(2, 5.0), first_info

        def step(self, action):
            return action.astype(float) / 3, reward, action[0] > 0.6, 0, info

    rows, local = tuple(range(5)), SyncVectorEnv([Even] * 5)
    process, even = Process([Even() for _ in rows], rows), EvenSteps(Even.observation_space, rows)
    local.reset()
    for actions in np.random.default_rng(0).random((30, 5, 2), "f4"):
        blocks, expected = process.run(action_blocks(ops.STEP_OR_RESET, rows, actions)), local.step(actions)
        began = sum(len(block.rows) for block in blocks if block.code == ops.BEGAN)
        assert_same(even.read(blocks), expected if not began or (fits and began < 5) else None)
    assert even.read(process.run(action_blocks(ops.STEP, rows[1:], actions[1:]))) is None


@seeded
@given(st.lists(st.tuples(infos, infos, st.booleans()), min_size=1, max_size=5))
def test_rows_with_odd_infos_join_the_table_as_in_sync_vector_env(scripts):
    class Odd(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(9)

        def __init__(self, info, first_info, over):
            self.result, self.first_info = (2, 1.0, over, False, info), first_info

        def reset(self, **_):
            return 1, self.first_info

        def step(self, action):
            return self.result

    rows, local = tuple(range(len(scripts))), SyncVectorEnv([lambda script=script: Odd(*script) for script in scripts])
    process, even = Process([Odd(*script) for script in scripts], rows), EvenSteps(Odd.observation_space, rows)
    for _ in range(2):
        try:
            expected = local.step(np.array(rows))
        except (TypeError, ValueError, AttributeError, IndexError):  # Gymnasium cannot batch these infos.
            assume(False)
        if found := even.read(process.run(action_blocks(ops.STEP_OR_RESET, rows, np.array(rows)))):
            assert_same(found, expected)


def test_an_env_with_two_results_does_not_fit_the_table():
    rows = (0, 1)
    envs = [gymnasium.make("CartPole-v1", max_episode_steps=1 + row) for row in rows]
    for env in envs:
        env.reset()
    blocks = Process(envs, rows).run(action_blocks(ops.STEP_AND_RESET, rows, np.zeros(2, int)))
    assert EvenSteps(envs[0].observation_space, rows).read(blocks) is None


def test_an_odd_row_leaves_the_others_in_one_block():
    scripts = [[(1.0, row == 3, {"word": "odd"} if row == 5 else {}, {}, "f4")] for row in range(8)]
    envs = [gymnasium.wrappers.FilterObservation(Actor(script), ["small"]) for script in scripts]
    blocks = Process(envs, range(8)).run(action_blocks(ops.STEP, tuple(range(8)), np.zeros(8, int)))
    assert [(block.code, block.rows) for block in blocks] == [
        (ops.STEPPED, (0, 1, 2, 4, 6, 7)),
        (ops.ENDED, (3,)),
        (ops.STEPPED, (5,)),
    ]
