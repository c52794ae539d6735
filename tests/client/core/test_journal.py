"""What a journal keeps, with no process."""

import tracemalloc

import numpy as np
import pytest

from simd_client.core import call_log
from simd_client.core.call_log import CallLog, Entry
from simd_client.core.journal import MOST_CALLS, Journal
from simd_client.wire import digests, ops
from simd_client.wire.columns import Block, action_blocks
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode


def journal_of(calls):
    return Journal(Entry(op, *encode(argument)) for op, argument in calls)


def restored(calls):
    return [(entry.op, decode(entry.layout, entry.data)) for entry in journal_of(calls).without_the_episode().first]


def reset(seed):
    return ops.RESET, {"seed": seed}


def write(path, value):
    return ops.SET, (path, value)


def call(*args):
    return ops.CALL, ("set_parameter", list(args), {})


STEP, STATE = (ops.STEP, 0), (ops.RESTORE, "state")


@pytest.mark.parametrize(
    ("calls", "kept"),
    [
        ([reset(0), STEP, reset(1)], []),
        ([write("a", 1), reset(0), STEP, reset(1)], [write("a", 1)]),
        ([reset(0), reset(1), STEP, write("a.b", 1), reset(2)], [reset(1), write("a.b", 1)]),
        ([write("a", 1), write("b", 1), write("a", 2)], [write("b", 1), write("a", 2)]),
        ([reset(0), write("a", 1), reset(1), write("a", 2), reset(2)], [reset(1), write("a", 2)]),
        ([write("a", 1), write("a.b", 2), write("ab", 3), write("a", 4)], [write("ab", 3), write("a", 4)]),
        ([reset(0), write("_np_random.bit_generator.state", 1), STATE], [STATE]),
        ([write("np_random", 1), write("use_np_random", 1)], [write("use_np_random", 1)]),
        ([reset(0), write("a", 1), reset(1), write("b", 1)], [reset(0), write("a", 1), reset(1), write("b", 1)]),
        ([call(1), call(1), write("a", 1), call(2), write("a", 2)], None),
        ([reset(0), write("a", 1), STATE, reset(1), call(1)], None),
        ([reset(0), call(1), STATE, reset(1), call(2), STATE, reset(2)], [reset(1), call(1), call(2), STATE, reset(2)]),
    ],
)
def test_writes_and_calls_last_each_behind_the_reset_that_came_before_it(calls, kept):
    assert restored(calls) == (calls if kept is None else kept)


@pytest.mark.parametrize("state", [[], [STATE]])
def test_it_does_not_grow_and_a_call_that_was_made_once_outlasts_those_that_repeat(state):
    calls = [call("once"), *[*state, reset(None), STEP, write("a", 1), call("often")] * (MOST_CALLS + 700)]
    kept = restored(calls)
    assert kept[0] == call("once") and len(kept) < 1000 and kept.count(reset(None)) <= 4
    assert journal_of(calls).without_the_episode().gaps == ([] if state else ["set_parameter"])
    assert Journal(journal_of(calls).lasting()).without_the_episode().gaps == ["set_parameter"]


@pytest.mark.parametrize("size", [2, 1000])
@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda result: None, None),
        (lambda result: result[0]["b"].__setitem__(-1, -0.0), "observation['b']"),
        (lambda result: result[0].update(a=np.zeros(1, "i8")), "observation['a']"),
        (lambda result: result[4].update(word="longer"), "info['word']"),
        (lambda result: result[4].update(more=1), "info['more']"),
    ],
)
def test_a_digest_names_the_value_that_differs_and_a_checksum_sees_all_but_the_info(size, change, path):
    def result():
        return {"a": np.zeros(1), "b": np.zeros(size)}, 1.0, False, False, {"word": "a", "episode": {"t": 1.0}}

    recorded, changed = digests.of_rows(Block.of(ops.STEPPED, 0, result())), result()
    change(changed)
    found = [
        list(
            Entry(ops.STEP, b"", b"", one.code, one.layout, one.data).differences_from(
                Block.of(ops.STEPPED, 0, changed)
            )
        )
        for one in (recorded, call_log._brief(recorded))
    ]
    assert found[0] == [path] * bool(path)
    assert found[1] == ["its result"] * (path == "observation['b']")  # A zero has the same bytes in both types.


def step(log, number, rows=(4, 5), needed_from=0):
    (asked,) = action_blocks(ops.STEP_OR_RESET, rows, np.array([row * number for row in rows]))
    for row in rows:
        if log.add(asked, Block.of(ops.STEPPED, row, (np.full(20, -row * number), 0.0, False, False, {}))):
            log.tidy(needed_from)


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setattr(call_log, "_CHUNK_BYTES", 10_000)
    monkeypatch.setattr(call_log, "_MOST_MEMORY_BYTES", 30_000)
    return CallLog()


@pytest.mark.parametrize("rows", [(4, 5), tuple(range(9))])
def test_the_log_gives_each_env_its_own_calls_from_memory_from_its_file_and_from_a_copy(log, rows):
    for number in range(200):
        step(log, number, rows)
    copy = CallLog()
    copy.load(log.to_store(0), log.end)
    entries = [entry for _, entry in log.read(5, 0)]
    assert [decode(*entry[1:3]) for entry in entries] == list(range(0, 1000, 5))
    assert entries[0].status & call_log.BRIEF and entries[-1].status == ops.STEPPED
    for number, entry in enumerate(entries):
        same, other = (Block.of(ops.STEPPED, 0, (np.full(20, -5 * number), r, False, False, {})) for r in (0.0, 1.0))
        assert not entry.differences_from(same) and entry.differences_from(other)
    assert list(copy.read(5, 101)) == list(log.read(5, 101))


def test_the_log_keeps_memory_flat_and_drops_what_no_env_needs(log):
    def grow(steps, needed_from=lambda: 0):
        for number in range(steps):
            step(log, number, needed_from=needed_from())
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -grow(500) + grow(1000) < 50_000 and log.stored_bytes > 10_000
    finally:
        tracemalloc.stop()
    grow(1500, lambda: log.end - 400)
    assert log._file.seek(0, 2) < 20_000
    assert [decode(*entry[1:3]) for _, entry in log.read(4, log.end - 400)] == list(range(5200, 6000, 4))
