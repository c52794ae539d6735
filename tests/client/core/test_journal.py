"""What a journal keeps, with no process."""

import numpy as np
import pytest

from simd_client.core import digests
from simd_client.core.journal import Answered, Journal
from simd_client.core.journal_room import Room
from simd_client.wire import ops
from simd_client.wire.columns import Block, action_blocks
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode

STATUS = {ops.RESET: ops.BEGAN, ops.STEP: ops.STEPPED}


def record(journal, op, argument, result=None):
    return journal.record(Answered(op, Block.of(op, 0, argument), Block.of(STATUS.get(op, ops.VALUE), 0, result)), 0)


def journal_of(calls, keeps_episodes=False):
    journal = Journal(keeps_episodes)
    for op, argument in calls:
        if op == ops.RESTORE:
            journal.add_state(*encode(argument))
        else:
            record(journal, op, argument)
    return journal


def restored(journal, episode=False):
    return [(entry.op, decode(entry.layout, entry.data)) for entry in journal.to_restore(episode)]


def reset(seed):
    return ops.RESET, {"seed": seed}


def write(path, value):
    return ops.SET, (path, value)


STEP, STATE, CALL = (ops.STEP, 0), (ops.RESTORE, "state"), (ops.CALL, ("set_task", [3], {}))


@pytest.mark.parametrize(
    ("calls", "kept"),
    [
        ([reset(0), STEP, CALL, reset(1)], []),
        ([write("a", 1), reset(0), STEP, reset(1)], [write("a", 1)]),
        ([reset(0), reset(1), STEP, write("a.b", 1), reset(2)], [reset(1), write("a.b", 1)]),
        ([write("a", 1), write("b", 1), write("a", 2)], [write("b", 1), write("a", 2)]),
        ([reset(0), write("a", 1), reset(1), write("a", 2), reset(2)], [reset(1), write("a", 2)]),
        ([write("a", 1), write("a.b", 2), write("ab", 3), write("a", 4)], [write("ab", 3), write("a", 4)]),
        ([reset(0), write("_np_random.bit_generator.state", 1), STATE], [STATE]),
        ([reset(0), write("a", 1), STATE, reset(1)], [reset(0), write("a", 1)]),
        ([reset(0), write("np_random", 1), write("a", 1)], [reset(0), write("a", 1)]),
        (
            [reset(0), write("a", 1), reset(1), reset(0), write("b", 1)],
            [reset(0), write("a", 1), reset(0), write("b", 1)],
        ),
    ],
)
def test_writes_last_each_behind_the_reset_that_came_before_it(calls, kept):
    assert restored(journal_of(calls)) == kept


def test_for_a_replay_it_holds_the_episode_and_each_methods_latest_call():
    calls = [CALL, STATE, reset(0), STEP, CALL, STATE, reset(1), STEP, (ops.GET, "a"), write("a", 1), STEP]
    episode = [STATE, reset(1), STEP, write("a", 1), STEP]
    assert restored(journal_of(calls, True), episode=True) == [reset(0), CALL, *episode]


def call(*args):
    return ops.CALL, ("set_parameter", list(args), {})


def test_each_different_call_lasts_in_its_order_behind_one_reset():
    calls = [reset(0), call("g", 1), STATE, reset(1), call("m", 2), call("g", 3), call("g", 1), STATE, reset(2)]
    kept = [reset(1), call("m", 2), call("g", 3), call("g", 1), STATE, reset(2)]
    assert restored(journal_of(calls, True), episode=True) == kept
    endless = [one for number in range(600) for one in (STATE, reset(number), call("g", number))]
    assert len(journal_of(endless, True).entries) < 300


def test_journals_have_a_total_and_an_episode_that_ends_frees_its_share(monkeypatch):
    monkeypatch.setattr("simd_client.core.journal_room.TOTAL_BYTES", Room._taken + 10**6)
    first, second = (journal_of([reset(0)], True) for _ in range(2))
    large = (ops.STEP, bytes(600_000))
    assert record(first, *large) and not record(second, *large)
    for journal in (first, second):
        record(journal, *reset(1))
    assert record(second, *large)


def test_it_does_not_grow_with_the_number_of_episodes_or_writes():
    for keeps_episodes in (False, True):
        episode = [STATE, reset(None), STEP, write("a", 1), write("np_random", 1), CALL, STEP]
        assert len(journal_of(episode * 100, keeps_episodes).entries) == len(
            journal_of(episode * 2, keeps_episodes).entries
        )


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda result: None, None),
        (lambda result: result[0]["b"].__setitem__(-1, -0.0), "observation['b']"),
        (lambda result: result[0].update(a=np.zeros(1, "i8")), "observation['a']"),
        (lambda result: result[4].update(word="longer"), "info['word']"),
        (lambda result: result[4].update(more=1), "info['more']"),
        (lambda result: result[4]["episode"].update(t=2.0), None),
    ],
)
def test_a_digest_names_the_first_value_that_differs(size, change, path):
    def result():
        return {"a": np.zeros(1), "b": np.zeros(size)}, 1.0, False, False, {"word": "a", "episode": {"t": 1.0}}

    (layout, data), changed = encode(result()), result()
    change(changed)
    assert digests.first_difference(ops.STEPPED, layout, digests.digest(layout, data), *encode(changed)) == path


def test_a_method_that_is_called_after_an_episode_was_given_up_is_kept_too():
    journal = journal_of([reset(0), STEP], keeps_episodes=True)
    journal.forget_episode()
    record(journal, *CALL)
    assert restored(journal) == [reset(0), CALL]


def test_the_keys_of_a_result_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr("simd_client.core.journal.LIMIT_BYTES", 10_000)
    journal, result = journal_of([reset(0)], keeps_episodes=True), {"k" * 4000: 1.0}
    assert [record(journal, *STEP, result) for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("size", [1, 100])
def test_steps_that_journals_share_read_as_if_each_had_recorded_its_own(size):
    shared, alone = journal_of([reset(0)], True), journal_of([reset(0)], True)
    for step in range(3000):  # Long enough that it takes its own rows out on the way.
        (actions,) = action_blocks(ops.STEP, (4, 5), np.array([0, step]))
        (results,) = action_blocks(ops.STEPPED, (4, 5), np.array([[0] * size, [-step] * size]))
        assert shared.record(Answered(ops.STEP, actions, results), 5)
        record(alone, ops.STEP, np.int64(step), np.full(size, -step))
    assert shared.entries == alone.entries
