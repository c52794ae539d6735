"""Linux's calls, straight from the C library. conda's and uv's Pythons lack some that the kernel has."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import platform
from typing import IO, Any

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # glibc has its function only from 2.27 on.


@functools.lru_cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: Any) -> int:
    """Calls the C library's function `name`. Numbers go as longs."""
    result = getattr(_libc(), name)(*(ctypes.c_long(one) if isinstance(one, int) else one for one in arguments))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def memfd_create(name: str) -> int:
    arguments = name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    number = _SYS_MEMFD_CREATE.get(platform.machine())
    return call("syscall", number, *arguments) if number else call("memfd_create", *arguments)


def seal_size(memfd: int) -> None:
    call("fcntl", memfd, _F_ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)


def start_time(pid: int) -> int | None:
    """In clock ticks since boot, which tells a process from an earlier one with its pid. None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            state, *fields = stat.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if state == b"Z" else int(fields[18])


def try_lock(file: int | IO[Any], posix: bool = False) -> bool | None:
    """Whether this process now holds the file's lock. None where the file system has no locks, as on some clusters."""
    import fcntl

    try:
        (fcntl.lockf if posix else fcntl.flock)(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True
