"""Keeps a new process from emptying, or writing again, the files that the one before it wrote.

A file that is about to be overwritten is first moved aside, so the env reads back what it wrote. The old one is
dropped if the new one turns out to hold it all, and otherwise stays, with a warning. A log is different: it is put
back, and until the process has caught up its lines go to a scratch file. Then it gets those that it lacks.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import glob
import io
import itertools
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterable
from typing import IO, Any, Callable

from simd.worker import notices
from simd.worker.building.import_hooks import after_import, patch

_open, _replace, _remove = io.open, os.replace, os.remove
_LARGEST_COPY_BYTES, _PIECE_BYTES = 10**9, 2**20
_RESETS_FOR_A_FIRST_LINE = 3
"""A log that is opened for each line shows itself only when an episode ends."""


class _Log:
    """A file whose new lines go to a scratch file for now."""

    def __init__(self, path: str, place: int, start: int | None) -> None:
        self.path, self.place, self.is_text = path, place, True
        self.scratch = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self.start = start
        """Where in the real file the scratch file's content belongs, if it does."""

    def add(self, file: IO[Any]) -> None:
        self.is_text = isinstance(file, io.TextIOBase)
        self.files.add(file)
        os.dup2(self.scratch.fileno(), file.fileno(), inheritable=False)

    def begin_episode(self, start: int) -> None:
        _flushed(self.files)
        self.scratch.truncate(self.scratch.seek(0))
        self.start = start

    def resume(self) -> None:
        """The old process may have got further, or may have died with lines in its buffer."""
        files = _flushed(self.files)
        mode = "r+b" if any("w" in str(file.mode) for file in files) else "a+b"
        with self.scratch, _open(self.scratch.fileno(), "rb", closefd=False) as new, _open(self.path, mode) as real:
            if self.start is not None:
                real.seek(min(self.start, _size(self.path))), new.seek(0)
                for line in real if self.is_text else iter(functools.partial(real.read, _PIECE_BYTES), b""):
                    # By lines, since a line that holds the time may have another length now.
                    new.readline() if self.is_text and line.endswith(b"\n") else new.read(len(line))
                shutil.copyfileobj(new, real)
            real.flush()
            os.lseek(real.fileno(), 0, os.SEEK_END)
            for file in files:
                os.dup2(real.fileno(), file.fileno(), inheritable=False)


class WrittenFiles:
    def __init__(self, earlier: str = "overwrite", place: Callable[[], int] = int) -> None:
        """`earlier` says what becomes of the files that exist, and `place` which of the process's envs is running.

        A first process may "overwrite" them, and a later one must "keep" what they hold. One that only tries a replay
        must "leave" them alone, or "put_back" what it found.
        """
        self._earlier, self._place, self._began = earlier, place, time.time()
        self._guards = self._is_catching_up = earlier != "overwrite"
        self._lacks_state = self._drops_appends = False
        self.seen: set[str] = set()
        """The paths that this process has been seen to write."""
        self._open_files: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()
        self._old: dict[str, str] = {}
        """By a file's path, where its old content is."""
        self._copied: set[str] = set()
        self._unwritten: set[str] = set()
        """Those of them that were not moved; those that were copied only in case native code writes them."""
        self._created: list[str] = []
        self._logs: dict[str, _Log] = {}
        self._starts: dict[int, dict[str, int]] = {}
        """For each env that has been restored, its open files' sizes when its episode began."""
        self._settlings = 0
        self._originals: list[tuple[Any, str, Any]] = []

    def watch(self, held_natively: Iterable[str] = ()) -> None:
        """`held_natively` are files that the old process had open, though not through Python."""
        if self._originals:
            return
        # An audit hook would need no wrapping, but it cannot be removed, and slows every id() and deepcopy().
        for module in (builtins, io):
            self._wrap(module, "open", self._open)
        if self._guards and self._earlier != "leave":
            self._wrap(os, "open", self._before(_opened_by_flags))
            for name, position in (("replace", 1), ("rename", 1), ("remove", 0), ("unlink", 0)):
                self._wrap(os, name, self._before(functools.partial(self._replaced, position)))
            self._wrap(shutil, "rmtree", self._remove_folder)
            self._wrap(subprocess.Popen, "__init__", self._start_program)
            after_import("h5py", lambda h5py: self._wrap(h5py.File, "__init__", self._before(_opened_by_h5py)))
            atexit.register(self.finish)
            self._unwritten.update(filter(self._copy_aside, held_natively))

    def stop_watching(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if getattr(getattr(owner, name), "__wrapped__", None) is original:  # Or the env has wrapped it in turn.
                setattr(owner, name, original)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._originals.append((owner, name, getattr(owner, name)))
        patch(owner, name, wrapper)

    def _before(self, target_of: Callable[..., tuple[Any, str]]) -> Callable[..., Any]:
        def wrapper(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with contextlib.suppress(TypeError, IndexError):  # Its own error says more.
                self._keep(*target_of(*args, **kwargs))
            return original(*args, **kwargs)

        return wrapper

    def _open(self, original: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not (_is_path(file) and isinstance(mode, str)) or {*"wxa+"}.isdisjoint(mode) or kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        path, appends = os.path.realpath(os.fsdecode(file)), "a" in mode and "+" not in mode
        if (self._earlier == "leave" and not path.startswith(tempfile.gettempdir())) or (
            appends and self._drops_appends
        ):
            return original(os.devnull, mode.replace("x", "w"), *args, **kwargs)
        if appends and path in self._old and self._is_only_a_header(path):
            self._put_back(path, self._place())
        if appends and self._is_catching_up and path not in self._logs and path not in self.seen and _size(path):
            self._begin_log(path, self._place())
        self._keep(path, "a" if appends else mode)
        opened = original(file, mode, *args, **kwargs)
        if appends and path in self._logs:
            self._logs[path].add(opened)
        self._open_files[opened] = self._place(), path
        return opened

    def _start_program(self, original: Any, process: Any, /, args: Any, *rest: Any, **kwargs: Any) -> None:
        if isinstance(args, (list, tuple)) and args and "ffmpeg" in str(args[0]) and "-y" in args:
            self._keep(args[-1], "w")
        for file in (file for file in list(self._open_files) if file in (kwargs.get("stdout"), kwargs.get("stderr"))):
            place, path = self._open_files[file]
            if path in self._old:  # The program's output goes on at the end.
                self._put_back(path, place)
            self._resume_logs(lambda log, path=path: log.path == path)  # type: ignore[misc]
        original(process, args, *rest, **kwargs)

    def _remove_folder(self, original: Any, /, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._guards and _is_path(path) and not os.path.islink(path) and kwargs.get("dir_fd") is None:
            folder = os.path.realpath(os.fsdecode(path))
            files = (os.path.join(above, name) for above, _, names in os.walk(folder) for name in names)
            if folder not in self.seen and any(os.lstat(file).st_ctime < self._began for file in files):
                self.seen.add(folder)
                self._old[folder] = _place_beside(folder, os.mkdir)
                _replace(folder, self._old[folder])
                os.mkdir(folder)
        original(path, *args, **kwargs)

    def _replaced(self, position: int, *paths: Any, **folders: Any) -> tuple[Any, str]:
        path = paths[position]
        is_old = not any(folders.values()) and _size(path) and os.lstat(path).st_ctime < self._began
        return path, "w" if is_old and not os.path.islink(path) else "r"

    def _keep(self, file: Any, mode: str) -> None:
        """Before a file is written in that mode."""
        if not _is_path(file) or {*"wxa+"}.isdisjoint(mode):
            return
        path = os.path.realpath(os.fsdecode(file))
        is_first = path not in self.seen or ("w" in mode and self._logs.pop(path, None) is not None)
        self.seen.add(path)
        if not (self._guards and is_first) or path.startswith(("/sys/", "/proc/")):
            return
        if "w" in mode and path in self._unwritten and _looks_the_same(path, self._old[path]):
            _remove(self._old.pop(path))  # A live process may hold the file itself.
            self._unwritten.remove(path)
            self._copied.remove(path)
        if not os.path.lexists(path):
            self._created += [path] * self._is_catching_up
        elif "w" in mode and _size(path) and path not in self._old:
            self._old[path] = aside = _place_beside(path, _create)
            _replace(path, aside)
            _create(path)
            shutil.copymode(aside, path)
        elif "+" in mode and self._is_catching_up:
            self._copy_aside(path)

    def _copy_aside(self, path: str) -> bool:
        if is_copied := path not in self._old and 0 < _size(path) <= _LARGEST_COPY_BYTES:
            self._old[path] = shutil.copy2(path, _place_beside(path, _create))
            self._copied.add(path)
        return is_copied

    def _files_at(self, path: str) -> list[Any]:
        return _flushed(file for file, (_, own) in self._open_files.items() if own == path)

    def _is_only_a_header(self, path: str) -> bool:
        """The new file has been closed, and has nothing but the old one's first lines."""
        is_start = path not in self._unwritten and _size(path) < _size(self._old[path]) and _ends_a_line(path)
        return is_start and not self._files_at(path) and _begins_with(self._old[path], path)

    def _begin_log(self, path: str, place: int) -> _Log:
        self._logs[path] = _Log(path, place, self._starts[place].get(path, 0) if place in self._starts else None)
        return self._logs[path]

    def _put_back(self, path: str, place: int) -> None:
        files = self._files_at(path)
        _replace(self._old.pop(path), path)
        if files or self._is_catching_up:
            log = self._begin_log(path, place)
            for file in files:
                log.add(file)

    def put_logs_back(self) -> None:
        """A text file that the env keeps open, only to write lines, is a log."""
        for path in list(self._old) if self._is_catching_up else ():
            files = self._files_at(path)
            only_write_text = all(isinstance(one, io.TextIOBase) and not one.readable() for one in files)
            if files and only_write_text and _ends_a_line(path):
                self._put_back(path, self._open_files[files[0]][0])

    def sizes(self, place: int) -> dict[str, int]:
        """Of that env's open files, before a reset. They are flushed, so that a finished episode's lines are safe."""
        if self._logs and not self._is_catching_up:
            self._resume_logs()
        own = self._open_files and {file: path for file, (owner, path) in self._open_files.items() if owner == place}
        return {own[file]: _size(own[file]) for file in _flushed(own)} if own else {}

    def begin_replay(self, place: int, sizes: dict[str, int], lacks_state: bool) -> None:
        """What that env writes from now on is the episode that began at those sizes."""
        self.put_logs_back()
        self._starts[place] = sizes
        self._lacks_state |= lacks_state
        for log in self._logs.values():
            if log.place == place:
                log.begin_episode(sizes.get(log.path, 0))

    def end_replay(self, is_a_step: bool) -> None:
        """Before the first new call. The old process may have died in that step, after it had written its lines."""
        if self._is_catching_up and self._earlier == "keep":
            self.put_logs_back()
            self._is_catching_up = False
            # An env that has all its state overwrites only what it would have anyway.
            self._guards = self._lacks_state or not self._starts
            self._resume_logs(lambda log: not (is_a_step and log.start is not None and _is_its_own(log)))
            self._drop_what_is_written_again()

    def _resume_logs(self, is_due: Callable[[_Log], bool] = bool) -> None:
        for log in list(filter(is_due, self._logs.values())):
            with contextlib.suppress(OSError):  # Such as a folder that has gone, which the env would not have noticed.
                self._logs.pop(log.path).resume()

    def _drop_what_is_written_again(self) -> None:
        _flushed(self._open_files)
        for path, old in list(self._old.items()):
            if path in self._unwritten and _looks_the_same(path, old):
                continue
            self._unwritten.discard(path)
            if _begins_with(path, old):
                _remove(self._old.pop(path))

    def settle(self, is_final: bool = False) -> None:
        """After the first new call, and after each reset."""
        if (self._old or self._logs) and not self._is_catching_up:
            self._settlings += 1
            self._resume_logs()
            self._drop_what_is_written_again()
            for path in self._old.keys() - self._unwritten:
                if is_final or self._settlings > _RESETS_FOR_A_FIRST_LINE or not self._is_only_a_header(path):
                    notices.warn_trainer(
                        f"a new process has written {path} again. What it held is kept in {self._old.pop(path)}"
                    )

    @property
    def is_idle(self) -> bool:
        return not (self._guards or self._old)

    def hand_over(self) -> None:
        """The next process has all that this one holds, so what close() would add to a file is left to that one."""
        self._drops_appends = True

    def undo(self) -> None:
        """This process is to make way for another, which should find the files as this one did."""
        self._logs.clear()
        self._guards = False
        for path in self._created:
            with contextlib.suppress(OSError):
                _remove(path)
        while self._old:
            path, old = self._old.popitem()
            with contextlib.suppress(OSError):
                if os.path.isdir(old):
                    shutil.rmtree(path, ignore_errors=True)
                if path in self._copied:  # In place, since a live process may have it open.
                    if not _looks_the_same(path, old):
                        shutil.copy2(old, path)
                    _remove(old)
                else:
                    _replace(old, path)

    def finish(self) -> None:
        """Once the envs are closed, and again at the exit."""
        _flushed(self._open_files)
        if self._is_catching_up:
            self.undo()
        self.settle(is_final=True)
        for path in self._unwritten & self._old.keys():
            _remove(self._old.pop(path))

    def held_natively(self) -> list[str]:
        """The files that the kernel says are open for writing, and that Python was not seen to open."""
        paths = set()
        for link in glob.glob("/proc/self/fd/*"):
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & 0o200 and os.path.isfile(path := os.readlink(link)):
                    paths.add(path)
        return sorted(path for path in paths - {path for _, path in self._open_files.values()} if path[:5] != "/dev/")


def _is_its_own(log: _Log) -> bool:
    """Other envs may add to a file that is appended to, and their lines would be counted as this one's."""
    return any("w" in str(file.mode) for file in log.files)


def _is_path(file: object) -> bool:
    return isinstance(file, (str, bytes, os.PathLike))


def _opened_by_flags(path: Any, flags: int, *_: Any, dir_fd: int | None = None, **__: Any) -> tuple[Any, str]:
    return path, "w" if flags & os.O_TRUNC and not flags & os.O_EXCL and dir_fd is None else "r"


def _opened_by_h5py(_: Any, name: Any, mode: str = "r", *__: Any, **___: Any) -> tuple[Any, str]:
    return name, {"w": "w", "a": "r+", "r+": "r+"}.get(mode, "r")


def _create(path: str) -> None:
    _open(path, "xb").close()


def _place_beside(path: str, make: Callable[[str], None]) -> str:
    stem, suffix = os.path.splitext(path)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            make(beside := f"{stem}.before-restart-{number}{suffix}")
            break
    return beside


def _begins_with(longer: str, shorter: str) -> bool:
    with contextlib.suppress(OSError), _open(longer, "rb") as first, _open(shorter, "rb") as second:
        return all(first.read(len(piece)) == piece for piece in iter(functools.partial(second.read, _PIECE_BYTES), b""))
    return False


def _ends_a_line(path: str) -> bool:
    with contextlib.suppress(OSError), _open(path, "rb") as file:
        file.seek(max(_size(path) - 1, 0))
        return file.read() in (b"", b"\n")
    return False


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _looks_the_same(path: str, copy: str) -> bool:
    return _size(path) == _size(copy) > 0 and os.path.getmtime(path) == os.path.getmtime(copy)


def _flushed(files: Iterable[Any]) -> list[Any]:
    """Those that are open."""
    found = []
    for file in list(files):
        with contextlib.suppress(OSError, ValueError):
            file.flush()
            found.append(file)
    return found
