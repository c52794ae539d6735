"""Deadlines and the table of reasons, with no process."""

import re

import pytest

from simd.supervision.policy import Stopwatch
from simd_client import InstanceLost
from simd_client.wire import ops
from simd_client.wire.memory import BLANK_BOARD
from simd_client.wire.reasons import EpisodeOutcome, Reason, Restart
from tests.support.daemon import ROOT

SECOND = 10**9


def verdicts(*sights):
    """Of a worker whose steps may take 2 s, and its other calls 5 s."""
    watch = Stopwatch()
    found = (watch.overdue(BLANK_BOARD._replace(**board), now * SECOND, 2.0, 5.0) for now, board in sights)
    return [overdue and (overdue.setting, overdue.seconds) for overdue in found]


def test_a_call_is_timed_from_its_own_start():
    step, reset = {"asked": 1, "op": ops.STEP}, {"asked": 1, "op": ops.RESET, "started": 4 * SECOND}
    assert verdicts((1, step), (3, step), (8, reset), (10, reset)) == [
        None,
        ("step_timeout", 2),
        None,
        ("reset_timeout", 5),
    ]


def test_a_request_that_is_never_begun_is_timed_from_when_it_was_seen():
    first, second = ({"asked": number, "asked_op": ops.STEP_OR_RESET} for number in (1, 2))
    assert verdicts((50, first), (53, second), (54, second), (56, second)) == [None, None, None, ("step_timeout", 2)]


def test_an_idle_worker_is_never_overdue():
    assert verdicts((0, {"asked": 1}), (99, {"asked": 1, "answered": 1})) == [None, None]


@pytest.mark.parametrize(("timeout", "verdict"), [(0.5, ("step_timeout", 0.5)), (9.0, ("step_timeout", 2))])
def test_a_request_can_only_shorten_its_deadline(timeout, verdict):
    assert verdicts((3, {"op": ops.STEP, "timeout": timeout})) == [verdict]


@pytest.mark.parametrize("reason", Reason)
def test_each_reason_has_consequences_that_hold_together(reason):
    consequences, told = reason.consequences, reason.consequences.told_as or reason
    assert told.consequences[:3] == consequences[:3]
    assert issubclass(consequences.error, InstanceLost) == (consequences.restart is not Restart.NEVER)
    assert consequences.episode is not EpisodeOutcome.UNTOUCHED or (
        consequences.orderly and consequences.restart is Restart.AT_ONCE
    )
    documented = re.search(r"message Loss \{(.*?)string reason", (ROOT / "proto/simd.proto").read_text(), re.S)[1]
    assert told.value in documented or consequences.episode is EpisodeOutcome.UNTOUCHED
