"""A log holds each line once, wherever the process before died, and nothing else that it wrote is lost."""

import atexit
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from simd.worker import notices
from simd.worker.written_files import WrittenFiles


@contextlib.contextmanager
def process(earlier):
    files = WrittenFiles(earlier)
    files.watch()
    try:
        yield files
        files.finish()
    finally:
        files.stop_watching()
        atexit.unregister(files.finish)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    notices.pending.clear()


def contents():
    return {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("got_to", ["", "rep", "replayed\n", "replayed\npending\n"])
def test_a_log_that_stays_open(got_to):
    with process("overwrite") as files, open("log", "w") as log:
        log.write("header\nfinished\n")
        sizes = files.sizes(0)
        log.write(got_to)
    with process("keep") as files, open("log", "w") as log:
        log.write("another header\n")
        files.begin_replay(0, sizes, lacks_state=False)
        log.write("replayed\n")
        files.end_replay(is_a_step=True)
        log.write("pending\n")
        files.settle()
        log.write("later\n")
    assert contents() == {"log": "header\nfinished\nreplayed\npending\nlater\n"} and not notices.pending


@pytest.mark.parametrize("replays", [True, False])
def test_a_log_that_is_opened_for_each_line(replays):
    def add(line):
        with open("log", "a") as log:
            log.write(line)

    add("header\nfinished\nreplayed\n")
    with process("keep") as files:
        Path("log").write_text("header\n")
        assert Path("log").read_text() == "header\n"
        if replays:
            files.begin_replay(0, {}, lacks_state=False)
            add("replayed\n")
        files.end_replay(is_a_step=replays)
        files.settle()
        add("pending\n")
    assert contents() == {"log": "header\nfinished\nreplayed\npending\n"} and not notices.pending


def replace(path):
    Path("new").write_text("1")
    os.replace("new", path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: Path(path).write_text("1"),
        lambda path: Path(path).write_bytes(b"1"),
        lambda path: os.write(fd := os.open(path, os.O_WRONLY | os.O_TRUNC), b"1") and os.close(fd),
        lambda path: os.remove(path) or Path(path).write_text("1"),
        replace,
    ],
)
@pytest.mark.parametrize("is_used", [True, False])
def test_what_is_overwritten_reads_back_new_and_the_old_is_kept(write, is_used):
    Path("count.txt").write_text("12")
    with process("keep") as files:
        write("count.txt")
        assert Path("count.txt").read_text() == "1"
        if is_used:
            files.end_replay(is_a_step=False)
            files.settle()
            assert "count.before-restart-1.txt" in notices.pending.pop()[1]
    assert contents() == ({"count.txt": "1", "count.before-restart-1.txt": "12"} if is_used else {"count.txt": "12"})


def test_a_folder_that_the_constructor_clears_is_kept(monkeypatch):
    os.mkdir("videos"), Path("videos/0.mp4").write_text("finished")
    with process("keep") as files:
        files._began += 1
        shutil.rmtree("videos")
        assert not os.path.exists("videos")
        files.end_replay(is_a_step=False)
    assert contents() == {"videos.before-restart-1/0.mp4": "finished"} and notices.pending


def test_a_file_that_is_written_the_same_leaves_no_copy_and_a_programs_output_is_added():
    Path("scene").write_text("same\n"), Path("output").write_text("the old one\n")
    with process("keep") as files, open("output", "w") as output:
        Path("scene").write_text("same\n")
        subprocess.run(["cat", "scene"], stdout=output, check=True)
        files.end_replay(is_a_step=False)
    assert contents() == {"scene": "same\n", "output": "the old one\nsame\n"} and not notices.pending


def test_a_trial_puts_back_what_it_found():
    Path("old").write_text("finished\n"), Path("log").write_text("finished\n")
    with process("put_back") as files:
        files.end_replay(is_a_step=False)
        Path("old").write_text("tried"), Path("new").write_text("tried")
        with open("log", "ab") as log:
            log.write(b"tried")
        files.settle()
    assert contents() == {"old": "finished\n", "log": "finished\n"}
