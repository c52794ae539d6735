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
from typing import Any, Callable, NamedTuple

import numpy as np

from simd.worker import sandbox
from simd.worker.counters import restart_deadline
from simd.worker.provenance import origin

_NUMBERS_AND_TEXT = frozenset({bool, int, float, str, bytes})
_ENCODERS = ("VideoWriter", "OutputContainer")  # OpenCV's and PyAV's, which keep frames where nobody can look.


class Failed(Exception):
    """Its text completes "the env …"."""


class Copy:
    """`work` gets a descriptor that holds all that the copy writes to the files and pipes that were open."""

    def __init__(self, work: Callable[[int], Any]) -> None:
        self._answer, to_parent = os.pipe()
        generator = random.getstate()  # A fork seeds it anew.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of threads, whose absence the deadline covers.
            self._pid = os.fork()
        if not self._pid:
            try:
                random.setstate(generator)
                try:
                    outcome = work(_isolate(to_parent))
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


def _isolate(kept: int) -> int:
    try:
        return sandbox.isolate(kept)
    except NotImplementedError as why:
        raise Failed(f"cannot be compared safely, since {why}") from None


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
    with contextlib.ExitStack() as copies:

        def start(skips: bool) -> Copy:
            return copies.enter_context(contextlib.closing(Copy(lambda written: play(skips, written))))

        deadline = time.monotonic() + seconds
        drawn, skipped = [copy.result(deadline) for copy in (start(False), start(True))]
        if drawn == skipped:
            return drawn and True
        again = start(False).result(deadline + seconds)  # What differs here too is noise, as a clock is.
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
    own = [[*vars(module).values()] for name, module in _modules() if origin(name) == "user"]
    found = digests([env, own])
    found[zlib.crc32(os.pread(written, os.fstat(written).st_size, 0))] += 1
    return found


def _modules() -> list[tuple[str, Any]]:
    return [(name, module) for name, module in sys.modules.items() if type(module) is types.ModuleType]


def digests(root: Any) -> Counter[int]:
    """Of each number, text and array that can be reached from `root` without going through a module."""
    found: Counter[int] = Counter()
    seen, level = {id(vars(module)) for _, module in _modules()}, [root]
    while level:
        found.update([hash(value) for value in level if type(value) in _NUMBERS_AND_TEXT and value == value])
        fresh = {id(value): value for value in level if type(value) not in _NUMBERS_AND_TEXT and id(value) not in seen}
        seen.update(fresh)
        level = gc.get_referents(*fresh.values())
        for value in fresh.values():
            if type(value) not in (dict, list, tuple) and (content := _content(value)) is not None:
                level += content if isinstance(content, list) else [zlib.crc32(content)]
    return found


def _content(value: Any) -> Any:
    """What the collector cannot see."""
    kind, torch, images = type(value), sys.modules.get("torch"), sys.modules.get("PIL.Image")
    if issubclass(kind, (np.ndarray, np.generic)):
        return np.ravel(value).tolist() if value.dtype.hasobject else value.tobytes()
    if torch and issubclass(kind, torch.Tensor) and value.is_cpu:
        return value.detach().double().numpy().tobytes()
    if images and issubclass(kind, images.Image):
        return value.tobytes()
    if kind in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper, io.BytesIO) and not value.closed:
        return value.getvalue() if kind is io.BytesIO else value.flush()
    if kind.__name__ in _ENCODERS:
        raise Failed(f"or a wrapper has a {kind.__name__}, which may keep any frame")
    return value if kind is bytearray else None
