"""The store of events, without a daemon."""

import json
import re

import pytest

from simd.supervision import events
from simd.supervision.events import KEPT_OF_EACH_CATEGORY, OPERATOR, History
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
    monkeypatch.setattr(events, "KEPT_OF_EACH_CATEGORY", 3)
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
    for _ in range(KEPT_OF_EACH_CATEGORY + 1):
        record(history, "crashed", message="\x1b[2J" + "m" * 10**5, log_tail="x" * 10**5 + "the end")
    assert len(history.newest_first()) == KEPT_OF_EACH_CATEGORY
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


DAMAGE = {
    "zeroed": (lambda data: bytes(len(data)), []),
    "header zeroed": (lambda data: bytes(19) + data[19:], ["crashed", "started"]),
    "start of the header cut": (lambda data: data[7:], ["crashed", "started"]),
    "only half a header left": (lambda data: data[:17], []),
    "no header": (lambda data: data[19:], ["crashed", "started"]),
    "NaN time": (lambda data: re.sub(rb'"time":[\d.]+', b'"time":NaN', data, count=1), ["crashed"]),
    "time beyond any calendar": (lambda data: re.sub(rb'"time":[\d.]+', b'"time":1e18', data, count=1), ["crashed"]),
}


@pytest.mark.parametrize(("damage", "readable"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_set_aside_and_a_new_one_has_what_could_be_read(path, damage, readable):
    run(path, "started", "crashed")
    damaged, earlier, aside = damage(path.read_bytes()), *(path.with_suffix(f".jsonl.damaged-{n}") for n in (1, 2))
    path.write_bytes(damaged)
    earlier.write_text("of another night")
    history = History()
    with history.kept_in(path):
        (warning,) = history.warnings
        record(history, "killed")
    assert str(aside) in warning
    assert [event.kind for event in run(path)] == ["killed", *readable]
    assert [one.read_bytes() for one in sorted(path.parent.glob("*damaged*"))] == [b"of another night", damaged]


def test_a_file_that_an_editor_has_saved_is_not_damaged(path):
    before = run(path, "started")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert run(path, "killed")[1:] == before
    assert list(path.parent.iterdir()) == [path]


def test_a_stored_event_without_the_mark_of_a_failed_spawn_gets_it(path):
    fields = {"time": 1, "fault": True, "env": "reach", "trainer": {"id": "operator"}, "message": ""}
    stored = [{**fields, "id": number, "kind": "start_failed", "generation": number} for number in (1, 2)]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [{"simd_events": 1}, *stored]))
    assert [event.failed_spawn for event in run(path)] == [False, True]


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
