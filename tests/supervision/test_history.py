"""The store of events, without a daemon."""

import pytest

from simd.supervision import events
from simd.supervision.events import KEPT_OF_EACH_SORT, History
from simd.supervision.trainers import OPERATOR
from tests.support.waiting import wait_until


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_BATCH_SECONDS", 0)
    monkeypatch.setattr(events, "_RETRY_SECONDS", 0.01)
    return tmp_path / "events.jsonl"


def record(history, kind, **fields):
    history.record(**{"kind": kind, "env": "reach", "trainer": OPERATOR, "message": kind, **fields})


def run(path, *kinds):
    """One daemon's life. Returns all that it remembers at its end."""
    history = History()
    with history.kept_in(path):
        for kind in kinds:
            record(history, kind)
    return history.newest_first()


def test_events_outlive_their_daemon_and_only_its_user_can_read_them(path):
    first = run(path, "started", "crashed")
    second = run(path, "replayed")
    assert second[1:] == first
    assert [(event.id, event.kind) for event in second] == [(3, "replayed"), (2, "crashed"), (1, "started")]
    assert path.stat().st_mode & 0o777 == 0o600


def test_neither_routine_nor_refusals_push_out_a_crash_and_the_file_stays_bounded(path, monkeypatch):
    monkeypatch.setattr(events, "KEPT_OF_EACH_SORT", 3)
    history = History()
    with history.kept_in(path):
        record(history, "crashed", fault=True)
        for number in range(12):
            record(history, "recycled")
            record(history, "refused", fault=True, message=f"number {number}")
            wait_until(lambda: path.exists() and f"number {number}" in path.read_text())  # noqa: B023
            assert len(path.read_text().splitlines()) <= 1 + 2 * 7
    assert [event.kind for event in run(path)] == [*["refused", "recycled"] * 3, "crashed"]


def test_an_event_is_bounded_and_printable():
    history = History()
    for _ in range(KEPT_OF_EACH_SORT + 1):
        record(history, "crashed", message="\x1b[2J" + "m" * 10**5, log_tail="x" * 10**5 + "the end")
    assert len(history.newest_first()) == KEPT_OF_EACH_SORT
    event = history.newest_first()[0]
    assert len(event.model_dump_json()) < 10_000
    assert event.message.startswith("mmm") and event.log_tail.endswith("the end")


def test_a_line_that_was_cut_short_costs_no_other(path):
    run(path, "started", "crashed")
    path.write_bytes(path.read_bytes()[:-20])
    run(path, "killed")
    assert [event.kind for event in run(path)] == ["killed", "started"]


def test_a_file_of_a_later_format_is_left_alone(path, caplog):
    path.write_text('{"simd_events": 2}\n')
    assert [event.kind for event in run(path, "started")] == ["started"]
    assert path.read_text() == '{"simd_events": 2}\n'
    assert "in memory only" in caplog.text


def test_a_full_disk_loses_nothing_once_there_is_room_again(path, caplog):
    history = History()
    with history.kept_in(path):
        record(history, "started")
        wait_until(path.exists)
        path.unlink()
        path.symlink_to("/dev/full")
        record(history, "crashed")
        wait_until(lambda: not path.is_symlink())
    assert caplog.text.count("No space left on device") == 1
    assert [event.kind for event in run(path)] == ["crashed", "started"]
