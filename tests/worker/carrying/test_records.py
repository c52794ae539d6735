"""A log holds each line once, wherever the process before died."""

import contextlib
import subprocess

import pytest

from simd.worker.carrying.records import Records


@contextlib.contextmanager
def process(earlier, call=int):
    records = Records(earlier, lambda: 0, call)
    records.watch()
    try:
        yield records
    finally:
        records.stop_watching()


@pytest.mark.parametrize("got_to", ["", "rep", "replayed\n", "replayed\npending\n"])
def test_a_log_that_stays_open(tmp_path, got_to):
    path = tmp_path / "log"
    with process("overwrite") as records, open(path, "w") as log:
        log.write("header\nfinished\n")
        sizes = records.sizes(0)
        log.write(got_to)
    with process("keep") as records, open(path, "w") as log:
        log.write("another header\n")
        records.begin_replay(0, sizes)
        log.write("replayed\n")
        records.end_replay()
        log.write("pending\n")
        records.catch_up()
        log.write("later\n")
    assert path.read_text() == "header\nfinished\nreplayed\npending\nlater\n"


def test_a_log_stays_if_the_new_process_is_closed_before_any_call(tmp_path):
    (tmp_path / "log").write_text("header\nfinished\n")
    with process("keep", call=object), open(tmp_path / "log", "w") as log:
        log.write("another header\n")
    assert (tmp_path / "log").read_text() == "header\nfinished\n"


def test_a_log_that_is_opened_for_each_line(tmp_path):
    def add(line):
        with (tmp_path / "log").open("a") as log:
            log.write(line)

    (tmp_path / "log").write_text("header\nfinished\nreplayed\n")
    with process("keep") as records:
        (tmp_path / "log").write_text("header\n")
        records.begin_replay(0, {})
        add("replayed\n")
        records.end_replay()
        add("pending\n")
    assert (tmp_path / "log").read_text() == "header\nfinished\nreplayed\npending\n"


def test_a_scene_is_written_anew_and_a_programs_output_is_added(tmp_path):
    for name in ("scene", "output"):
        (tmp_path / name).write_text("the old one\n")
    with process("keep"), open(tmp_path / "output", "w") as output:
        open(tmp_path / "scene", "w").write("new\n")  # noqa: SIM115
        subprocess.run(["cat", tmp_path / "scene"], stdout=output, check=True)
    assert (tmp_path / "output").read_text() == "the old one\nnew\n"


def test_a_spare_process_changes_no_file(tmp_path):
    (tmp_path / "log").write_text("finished\n")
    with process("leave") as records, open(tmp_path / "log", "wb") as log:
        records.end_replay()
        records.catch_up()
        log.write(b"tried\n")
    assert (tmp_path / "log").read_text() == "finished\n"
