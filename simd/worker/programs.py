"""Notices the death of a program that an env needs: one of the instance's, or one that it started, as ViZDoom does."""

from __future__ import annotations

import contextlib
import gc
import glob
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simd_client.wire import linux

_EXITING = 4  # The kernel's PF_EXITING, which it sets before it closes a process's sockets.
_FLAGS, _EXIT_CODE = 6, 49  # In /proc/PID/stat, after the name.
_STARTERS = ("subprocess", "multiprocessing.popen_fork")
_SHARED_FILES = "/dev/shm/ViZDoom"
"""They serve one pair of processes, and only an orderly end removes them."""


class Children:
    def __init__(self) -> None:
        self._living: dict[int, tuple[str, Any]] = {}
        """By pid: its name, and the Popen that will learn how it ended, if there is one."""
        self._ended: set[int] = set()

    def look(self) -> None:
        """After the build, and after each reset."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # The quick way to learn that there are none.
        except ChildProcessError:
            self._living = {}
            return
        states = {pid: _state(pid) for pid in _pids()}
        living = {pid: state[0] for pid, state in states.items() if state and state[1] is None}
        if living.keys() != self._living.keys():
            popens = tuple(sys.modules[name].Popen for name in _STARTERS if name in sys.modules)
            by_pid = {getattr(one, "pid", None): one for one in gc.get_objects() if issubclass(type(one), popens)}
            self._living = {pid: (name, by_pid.get(pid)) for pid, name in living.items()}
            _unlink_shared_files()
        self._ended = states.keys() - living.keys()

    def death(self) -> str | None:
        """Says which has died of a signal since the last look, if one has."""
        for pid in {*self._living, *_pids()} - self._ended:
            name, popen = self._living.get(pid, ("", None))
            if state := _state(pid):
                name, number = state[0], (state[1] or 0) & 0x7F
            elif popen is not None:
                number = max(-(popen.returncode or 0), 0)
            elif name:  # Native code has reaped it, and with it the cause.
                return f"lost its child {name}, which ended"
            else:
                continue
            if number:
                how = signal.Signals(number).name if number < signal.SIGRTMIN else f"signal {number}"
                return f"lost its child {name}, which was killed by {how}"
        return None


def _pids() -> list[int]:
    pids: list[int] = []
    for path in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError):
            pids += map(int, Path(path).read_text().split())
    return pids


def _state(pid: int) -> tuple[str, int | None] | None:
    """Its name, and its wait status once it has one. None if it is gone."""
    try:
        head, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
    except OSError:
        return None
    fields = rest.split()
    return head.partition("(")[2], int(fields[_EXIT_CODE]) if int(fields[_FLAGS]) & _EXITING else None


def _unlink_shared_files() -> None:
    """Both ends have them open by now, so they last exactly as long as those."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if (path := line.split(maxsplit=5)[-1]).startswith(_SHARED_FILES):
            with contextlib.suppress(OSError):
                os.unlink(path)


_NOTICE_SECONDS, _VERDICT_SECONDS, _POLL_SECONDS = 0.25, 30.0, 0.005


def wait_if_one_has_died(pids: Sequence[int]) -> None:
    """The daemon then ends this process, and tells the trainer why. A connection breaks before its program is gone."""
    give_up = time.monotonic() + _NOTICE_SECONDS
    while pids and time.monotonic() < give_up:
        if any(linux.start_time(pid) is None for pid in pids):
            time.sleep(_VERDICT_SECONDS)
        time.sleep(_POLL_SECONDS)
