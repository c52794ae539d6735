"""Runs the same steps in two copies of the process, with frames and with blanks, and compares what the env holds."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import random
import select
import signal
import sys
import time
import types
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from simd.worker import sandbox
from simd.worker.counters import restart_deadline
from simd.worker.faults import Unbuildable
from simd.worker.provenance import origin

_NUMBERS_AND_TEXT = frozenset({bool, int, float, str, bytes})
_ENCODERS = ("VideoWriter", "OutputContainer")  # OpenCV's and PyAV's, which keep frames where nobody can look.


class Failed(Exception):
    """Its text completes "the env …"."""


class Copy:
    """`play` also gets a descriptor that holds all that the copy writes to the files and pipes that were open."""

    def __init__(self, play: Callable[[bool, int], Any], skips: bool) -> None:
        self._answer, to_parent = os.pipe()
        generator = random.getstate()  # A fork seeds it anew.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of threads, whose absence the deadline covers.
            self._pid = os.fork()
        if not self._pid:
            try:
                random.setstate(generator)
                try:
                    outcome = play(skips, sandbox.isolate(to_parent))
                except Unbuildable as why:
                    outcome = Failed(f"cannot be compared safely, since {why}")
                except BaseException as error:
                    outcome = error if isinstance(error, Failed) else Failed(f"raised {error!r:.200} in the comparison")
                with open(to_parent, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(to_parent)

    def result(self, deadline: float) -> Any:
        parts, watch = [b""], select.poll()
        watch.register(self._answer, select.POLLIN)
        while len(parts) == 1 or parts[-1]:
            restart_deadline()
            if time.monotonic() > deadline:
                raise Failed("cannot step in a copy of its process, as when it needs its other threads")
            if watch.poll(50):
                parts.append(os.read(self._answer, 2**20))
        if len(parts) == 2:
            raise Failed("writes a file or reaches outside its process while it steps")
        outcome = pickle.loads(b"".join(parts))
        if isinstance(outcome, Failed):
            raise outcome
        return outcome

    def close(self) -> None:
        os.close(self._answer)
        with contextlib.suppress(ChildProcessError):  # The env may reap all children.
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


class Outcome(NamedTuple):
    """Each part counts digests of values."""

    results: Counter[int]
    held: Counter[int]
    late: Counter[int]
    """The results of one more step, whose frames are drawn late."""


def compare(play: Callable[[bool, int], Outcome | None], seconds: float) -> bool | None:
    """Whether a frame that is drawn late gives the right results. None if the episode ended too soon to tell.

    Raises Failed if skipping changes anything. `play` takes whether to skip, and the descriptor for `held_by`.
    """
    deadline = time.monotonic() + seconds
    with contextlib.closing(Copy(play, False)) as drawing, contextlib.closing(Copy(play, True)) as skipping:
        drawn, skipped = drawing.result(deadline), skipping.result(deadline)
    if drawn == skipped:
        return drawn and True
    with contextlib.closing(Copy(play, False)) as drawing:
        again = drawing.result(deadline + seconds)  # What differs here too is noise, as a clock is.
    if not (drawn and again):
        return None
    differs = [_distance(*pair) > _distance(pair[0], own) for *pair, own in zip(drawn, skipped or drawn, again)]
    if differs[0] or not skipped:
        raise Failed("gives other results when frames are skipped")
    if differs[1]:
        raise Failed("or a wrapper keeps frames that would be skipped")
    return not differs[2]


def _distance(one: Counter[int], other: Counter[int]) -> int:
    return sum((one - other).values()) + sum((other - one).values())


def held_by(env: Any, written: int) -> Counter[int]:
    """With what the user's own modules hold, and what has been written to open files."""
    found = digests([env, _users_variables()])
    found[zlib.crc32(os.pread(written, os.fstat(written).st_size, 0))] += 1
    return found


def arrays_held_by(env: Any) -> Iterator[Any]:
    """With those of the user's own modules."""
    for value in (value for _, objects in _levels([env, _users_variables()]) for value in objects):
        try:
            array = _as_array(value)
        except (TypeError, ValueError, RuntimeError):  # Such as a sparse tensor, or an image that was closed.
            continue
        if array is not None and array.dtype.kind in "iuf":
            yield array


def _users_variables() -> list[Any]:
    return [[*vars(module).values()] for name, module in _modules() if origin(name) == "user"]


def _modules() -> list[tuple[str, Any]]:
    return [(name, module) for name, module in list(sys.modules.items()) if type(module) is types.ModuleType]


def _levels(root: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    """What `root` leads to, but not through a module: numbers and texts, and objects other than plain containers."""
    seen, level = {id(vars(module)) for _, module in _modules()}, [root]
    while level:
        fresh = {id(value): value for value in level if type(value) not in _NUMBERS_AND_TEXT and id(value) not in seen}
        seen.update(fresh)
        objects = [value for value in fresh.values() if type(value) not in (dict, list, tuple)]
        yield [value for value in level if type(value) in _NUMBERS_AND_TEXT], objects
        level = gc.get_referents(*fresh.values())
        for value in objects:
            if issubclass(type(value), (np.ndarray, np.generic)) and value.dtype.hasobject:  # The collector sees none.
                level += np.ravel(value).tolist()


def digests(root: Any) -> Counter[int]:
    """Of each number, text and array that can be reached from `root`."""
    found: Counter[int] = Counter()
    for plain, objects in _levels(root):
        found.update([hash(value) for value in plain if value == value])
        found.update([zlib.crc32(content) for content in map(_content, objects) if content is not None])
    return found


def _as_array(value: Any) -> Any:
    kind, torch, images = type(value), sys.modules.get("torch"), sys.modules.get("PIL.Image")
    if torch and issubclass(kind, torch.Tensor) and value.is_cpu:
        return value.detach().double().numpy()
    if issubclass(kind, (np.ndarray, np.generic)) or (images and issubclass(kind, images.Image)):
        return np.asarray(value)
    return None


def _content(value: Any) -> Any:
    """What the collector cannot see."""
    kind = type(value)
    if (array := _as_array(value)) is not None:
        return None if array.dtype.hasobject else array.tobytes()
    if kind in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, io.BytesIO) and not value.closed:
        return value.getvalue() if kind is io.BytesIO else value.flush()
    if kind.__name__ in _ENCODERS:
        raise Failed(f"or a wrapper has a {kind.__name__}, which may keep any frame")
    return value if kind is bytearray else None
