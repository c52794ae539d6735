"""Runs a function in a copy of this process, in which the kernel lets it change nothing outside."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import mmap
import os
import pickle
import platform
import random
import resource
import select
import signal
import struct
import time
import warnings
from typing import Any, Callable

# The system calls that such a copy may make: to compute, to read, and to use descriptors that lead nowhere.
_X86_64 = """0 1 3 4 5 6 7 8 9 10 11 12 13 14 15 17 18 19 20 21 23 24 25 28 35 39 56 60 63 72 74 79 89 96 98 99 100 102
107 131 186 202 204 217 228 229 230 231 262 270 273 318 332 334 435"""
_AARCH64 = """17 25 57 61 62 63 64 65 66 67 68 72 73 78 79 80 82 93 94 98 99 101 113 114 115 123 124 132 134 135 139 153
160 165 169 172 174 175 178 179 214 215 216 220 222 226 233 278 291 293 435"""
_ALLOWED_IOCTL_OPENAT = {"x86_64": (_X86_64, 16, 257), "aarch64": (_AARCH64, 29, 56)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _KILL, _NOT_A_TERMINAL = 0x7FFF0000, 0x80000000, 0x00050019
_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 4, 22, 38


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

    def result(self, deadline: float, while_waiting: Callable[[], None]) -> Any:
        parts, watch = [b""], select.poll()
        watch.register(self._answer, select.POLLIN)
        while len(parts) == 1 or parts[-1]:
            while_waiting()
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
    gc.disable()  # A finalizer may free a GL context.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split()[0].split(b"-") for line in maps if line.split()[1][1::2] == b"ws"]
    for start, end in ((int(start, 16), int(end, 16)) for start, end in shared):
        libc.mprotect(word(start), word(end - start), mmap.PROT_READ)
    written, nowhere = libc.memfd_create(b"written", 0), os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {kept, written, nowhere}:
        os.dup2(written if fd > 2 else nowhere, fd)
    code = ctypes.create_string_buffer(program := _filter())
    described = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    for option, *values in (
        (_SET_DUMPABLE, 0, 0),
        (_SET_NO_NEW_PRIVS, 1, 0),
        (_SET_SECCOMP, 2, ctypes.addressof(described)),
    ):
        if libc.prctl(option, *map(word, (*values, 0, 0))):
            raise Failed("cannot be compared safely, since this kernel has no seccomp")
    return int(written)


def _filter() -> bytes:
    if platform.machine() not in _ALLOWED_IOCTL_OPENAT:
        raise Failed(f"cannot be compared safely on {platform.machine()}")
    allowed, ioctl, openat = _ALLOWED_IOCTL_OPENAT[platform.machine()]
    lines = [(_LOAD, 0, 0, 0)]
    for number, verdict in (*((int(number), _ALLOW) for number in allowed.split()), (ioctl, _NOT_A_TERMINAL)):
        lines += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, verdict)]
    to_write = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    lines += [(_IF_EQUAL, 0, 3, openat), (_LOAD, 0, 0, 32), (_IF_ANY_BIT, 1, 0, to_write), (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *line) for line in (*lines, (_RETURN, 0, 0, _KILL)))
