"""Keeps a new process from overwriting, or writing again, what the one before it wrote.

A constructor that opens its log with "w" would empty it, and a replay would repeat its lines. So until the process has
caught up, a text file that already has content is opened on a scratch file instead. Then the same descriptor is turned
to the end of the real one, and the lines that it lacks are added.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import tempfile
import weakref
from typing import Any, Callable

_open = io.open


class _Diverted:
    """A file whose writes go to a scratch file for now."""

    def __init__(self, path: str, mode: str, place: int, call: object) -> None:
        self.path, self.overwrites, self.place, self.call = path, "w" in mode, place, call
        self.scratch = tempfile.TemporaryFile()  # noqa: SIM115
        self.file: Any = None
        self.skipped = 0
        """The scratch file's bytes that come before the episode, such as a header."""
        self.episode_start: int | None = None
        """In the real file."""

    def written(self) -> bytes:
        self.file.flush()
        return os.pread(self.scratch.fileno(), os.fstat(self.scratch.fileno()).st_size, 0)

    def begin_episode(self, start: int | None) -> None:
        self.skipped, self.episode_start = len(self.written()), start

    def attach(self) -> None:
        """The old process may have got further, or may have died with lines in its buffer."""
        written = self.written()[self.skipped :]
        del self.file.close, self.file.fileno
        with self.scratch, _open(self.path, "a+b") as real:
            if self.episode_start is not None:
                real.seek(self.episode_start)
                *lines, partial = real.read().split(b"\n")
                real.write(b"".join(written.splitlines(keepends=True)[len(lines) :])[len(partial) :])
            else:
                real.write(written)
            os.dup2(real.fileno(), self.file.fileno(), inheritable=False)


class Records:
    def __init__(self, earlier: str, place: Callable[[], int], call: Callable[[], object] = int) -> None:
        """`earlier` says what becomes of files that exist: "overwrite", "keep", or "leave" them alone for good.

        `place` says which env is running, and `call` gives another value in each call to one.
        """
        self._earlier, self._place, self._call = earlier, place, call
        self._watching_open = functools.update_wrapper(functools.partial(self._open), _open)
        self._diverts = earlier != "overwrite"
        self._diverted: list[_Diverted] = []
        self._open_files: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()
        self._starts: dict[int, dict[str, int]] = {}
        """For each env that has been restored, its files' sizes when its episode began."""

    def watch(self) -> None:
        if builtins.open is _open:
            builtins.open = io.open = self._watching_open

    def stop_watching(self) -> None:
        if builtins.open is self._watching_open:
            builtins.open = io.open = _open

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_text = isinstance(mode, str) and "b" not in mode
        writes = isinstance(mode, str) and ("w" in mode or "a" in mode) and isinstance(file, (str, os.PathLike))
        if not (writes and (is_text or self._earlier == "leave")):
            return _open(file, mode, *args, **kwargs)
        path = os.path.realpath(file)
        if self._diverts and os.path.isfile(path) and os.path.getsize(path) and self._may_divert(mode, kwargs):
            opened = self._divert(path, mode, lambda opener: _open(file, mode, *args, **{**kwargs, "opener": opener}))
        else:
            opened = _open(file, mode, *args, **kwargs)
        self._open_files[opened] = self._place(), path
        return opened

    def _may_divert(self, mode: str, kwargs: dict[str, Any]) -> bool:
        return self._earlier == "leave" or not ("+" in mode or kwargs.get("opener"))

    def _divert(self, path: str, mode: str, open_with: Callable[[Any], Any]) -> Any:
        diverted = _Diverted(path, mode, self._place(), self._call())
        file = open_with(lambda *_: os.dup(diverted.scratch.fileno()))
        diverted.file = weakref.proxy(file)  # An env may close a file by dropping it.
        if self._earlier == "leave":
            diverted.scratch.close()
            return file
        if diverted.place in self._starts:
            diverted.begin_episode(self._starts[diverted.place].get(path, 0 if diverted.overwrites else None))
        file.close, file.fileno = functools.partial(self._close, diverted), functools.partial(self._fileno, diverted)
        self._diverted.append(diverted)
        return file

    def _close(self, diverted: _Diverted) -> None:
        """A file that is written in one call, such as a scene, takes its new content, unless that begins the old."""
        if diverted.call != self._call():
            self._attach([diverted])
            diverted.file.close()
            return
        written = diverted.written()
        self._diverted.remove(diverted)
        del diverted.file.close, diverted.file.fileno
        diverted.file.close()
        diverted.scratch.close()
        if diverted.overwrites:
            with _open(diverted.path, "r+b") as real:
                if real.read(len(written)) != written:
                    real.seek(0)
                    real.write(written)
                    real.truncate()

    def _fileno(self, diverted: _Diverted) -> int:
        """Another program is to write there, as a simulator's output does."""
        diverted.episode_start = None
        self._attach([diverted])
        return diverted.file.fileno()  # type: ignore[no-any-return]

    def _attach(self, files: list[_Diverted]) -> None:
        for diverted in files:
            self._diverted.remove(diverted)
            if diverted.episode_start is None and (self._diverts or not diverted.overwrites):
                diverted.begin_episode(None)  # With nothing to count its lines from, none is added.
            with contextlib.suppress(OSError):  # Such as a folder that has gone, which the env would not have noticed.
                diverted.attach()

    def sizes(self, place: int) -> dict[str, int]:
        """Of that env's open files, before a reset. They are flushed, so that a finished episode's lines are safe."""
        if self._diverted and not self._diverts:
            self._attach(list(self._diverted))
        sizes = {}
        for file, (owner, path) in list(self._open_files.items()) if self._open_files else ():
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                if owner == place:
                    file.flush()
                    sizes[path] = os.stat(path).st_size
        return sizes

    def begin_replay(self, place: int, sizes: dict[str, int]) -> None:
        """What that env writes from now on is the episode that began at those sizes."""
        self._starts[place] = sizes
        for diverted in self._diverted:
            if diverted.place == place:
                diverted.begin_episode(sizes.get(diverted.path))

    def end_replay(self) -> None:
        """Before the first new call. The old process may have died in it after writing, so it is diverted too.

        But not for a file that is appended to, where the lines of other envs would be counted as this one's.
        """
        if self._earlier == "leave":
            return
        self._diverts = False
        for diverted in self._diverted:
            if diverted.episode_start is None:
                diverted.begin_episode(None)
        self._attach([diverted for diverted in self._diverted if not diverted.overwrites])

    def catch_up(self, keeps_watching: bool = True) -> None:
        self._attach(list(self._diverted))
        if not keeps_watching:
            self.stop_watching()
