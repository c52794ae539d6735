"""Which ended instances are remembered, without a daemon."""

import itertools
from types import SimpleNamespace as Stub

from simd.supervision.instance import KEPT, KEPT_OF_A_TRAINER, KEPT_WITHOUT_A_FAULT, EndedInstances

_numbers = itertools.count()


def end(ended, trainer, count, fault=None):
    group = Stub(last_fault=fault, spec=Stub(trainer=Stub(id=trainer)))
    ids = [f"{trainer}-{next(_numbers)}" for _ in range(count)]
    for id_ in ids:
        ended.add(Stub(id=id_, group=group, steps=1))
    return ids


def test_a_busy_trainer_pushes_out_only_its_own_routine():
    ended = EndedInstances()
    kept = [*end(ended, "ada", 30), *end(ended, "ada", 2, "crashed"), *end(ended, "bob", 1, "crashed")]
    flood = end(ended, "bob", 1000)
    assert list(ended) == [*kept, *flood[len(kept) - KEPT :]]
    assert ended.forgotten == 1033 - KEPT


def test_a_trainer_that_keeps_crashing_leaves_the_others_their_latest():
    ended = EndedInstances()
    routine, crashed = end(ended, "ada", 100), end(ended, "ada", 3, "crashed")
    end(ended, "bob", 1000, "crashed")
    assert [id_ for id_ in ended if id_.startswith("ada")] == [*routine[-KEPT_WITHOUT_A_FAULT:], *crashed]
    assert len(ended) == KEPT


def test_many_short_runs_push_out_neither_a_fault_nor_the_next_trainer():
    ended = EndedInstances()
    crashed = end(ended, "ada", 20, "crashed")
    for number in range(500):
        end(ended, f"sweep{number}", 1)
    latest = end(ended, "bob", KEPT_OF_A_TRAINER)
    assert {*crashed, *latest} <= ended.keys() and len(ended) == KEPT
