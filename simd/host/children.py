"""The daemon's own children, and the strays that it inherits if a keeper is killed."""

import asyncio
import contextlib
import os
import resource
import subprocess
from typing import Any

import psutil

from simd.worker.bootstrap import keeper

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""The limit that the daemon was started with. Workers get it back, since select() fails above 1,023."""

_accounted: set[int] = set()
_not_ours: set[psutil.Process] = set()


def become_supervisor() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A shell that execs the daemon leaves it children that simd did not start.
    _not_ours.update(psutil.Process().children(recursive=True))
    keeper.prctl(keeper.PR_SET_CHILD_SUBREAPER, 1)


def spawn(argv: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Only from the event loop's thread: a parent-death signal fires when the spawning thread ends."""
    child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, **options)
    account_for(child.pid)
    return child


def account_for(pid: int) -> None:
    _accounted.add(pid)


async def reap(pid: int, child: subprocess.Popen[bytes] | None = None) -> None:
    """Waits out a process that is ending. It is not this one's child if a template that still lives forked it."""
    with contextlib.suppress(ChildProcessError):
        while child.poll() is None if child else os.waitpid(pid, os.WNOHANG)[0] == 0:
            await asyncio.sleep(0.005)
    _accounted.discard(pid)


async def end_strays(born_after: float) -> None:
    """Kills what a dead keeper left. Each is an unreaped child here, so its pid is still its own."""
    for _ in range(300):
        strays = []
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.pid not in _accounted and child not in _not_ours and child.create_time() >= born_after:
                    strays.append(child)
                    child.kill()
        if not strays:
            return
        await asyncio.sleep(0.01)
        for stray in strays:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(stray.pid, os.WNOHANG)
