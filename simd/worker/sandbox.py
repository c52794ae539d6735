"""Has the kernel keep a process from changing anything outside: Landlock for a new one, and seccomp for a fork."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import glob
import mmap
import os
import platform
import resource
import struct
import tempfile

from simd.worker.faults import Unbuildable
from simd_client.wire import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _TRUNCATE, _CONNECT_TCP = 1 << 1, 1 << 14, 1 << 1
_CHANGE_FOLDERS = 0b11_1111_1111_0000
_WITH_TRUNCATE, _WITH_TCP = 3, 4
"""The versions of Landlock in Linux 6.2 and 6.7."""


def deny_writes(own_folder: str) -> None:
    """And TCP connections, also to all that this process starts. That folder and the GPUs are excepted."""
    version = 0
    with contextlib.suppress(OSError):
        version = linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < _WITH_TRUNCATE:
        raise Unbuildable("this kernel cannot deny a process writes: that takes Landlock, in Linux 6.2 or later")
    writes = _WRITE_FILE | _TRUNCATE
    denied = struct.pack("QQ", writes | _CHANGE_FOLDERS, _CONNECT_TCP if version >= _WITH_TCP else 0)
    rules = linux.call("syscall", _CREATE_RULESET, denied, len(denied), 0)
    devices = dict.fromkeys([os.devnull, *glob.glob("/dev/dri"), *glob.glob("/dev/nvidia*")], writes)
    for path, rights in {**devices, own_folder: writes | _CHANGE_FOLDERS}.items():
        fd = os.open(path, os.O_PATH)
        with contextlib.suppress(OSError):  # Then writes to it are denied too.
            linux.call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    linux.call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        linux.call("syscall", _RESTRICT_SELF, rules, 0)
    except OSError as error:
        raise Unbuildable(f"the kernel did not deny this process writes: {error.strerror}") from None
    os.close(rules)
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.realpath(own_folder)


# The system calls that such a copy may make: to compute, to read, and to use descriptors that lead nowhere.
_X86_64 = """0 1 3 4 5 6 7 8 9 10 11 12 13 14 15 17 18 19 20 21 23 24 25 28 35 39 56 60 63 72 74 79 89 96 98 99 100 102
107 131 186 202 204 217 228 229 230 231 262 270 273 318 332 334 435"""
_AARCH64 = """17 25 57 61 62 63 64 65 66 67 68 72 73 78 79 80 82 93 94 98 99 101 113 114 115 123 124 132 134 135 139 153
160 165 169 172 174 175 178 179 214 215 216 220 222 226 233 278 291 293 435"""
_ALLOWED_IOCTL_OPENAT = {"x86_64": (_X86_64, 16, 257), "aarch64": (_AARCH64, 29, 56)}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _KILL, _NOT_A_TERMINAL = 0x7FFF0000, 0x80000000, 0x00050019
_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS, _FILTER_MODE = 4, 22, 38, 2


def isolate(kept: int) -> int:
    """Lets a fork change nothing outside. Gives a descriptor that takes the place of each open one but `kept`."""
    gc.disable()  # A finalizer may free a GL context.
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open("/proc/self/maps", "rb") as maps:
        shared = [line.split()[0].split(b"-") for line in maps if line.split()[1][1::2] == b"ws"]
    for start, end in ((int(start, 16), int(end, 16)) for start, end in shared):
        with contextlib.suppress(OSError):
            linux.call("mprotect", start, end - start, mmap.PROT_READ)
    written, nowhere = linux.memfd_create("written"), os.open(os.devnull, os.O_RDWR)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {kept, written, nowhere}:
        os.dup2(written if fd > 2 else nowhere, fd)
    code = ctypes.create_string_buffer(program := _filter())
    described = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
    linux.call("prctl", _SET_DUMPABLE, 0, 0, 0, 0)
    linux.call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    try:
        linux.call("prctl", _SET_SECCOMP, _FILTER_MODE, described, 0, 0)
    except OSError:
        raise Unbuildable("this kernel has no seccomp") from None
    return written


def _filter() -> bytes:
    if platform.machine() not in _ALLOWED_IOCTL_OPENAT:
        raise Unbuildable(f"simd has no seccomp filter for {platform.machine()}")
    allowed, ioctl, openat = _ALLOWED_IOCTL_OPENAT[platform.machine()]
    lines = [(_LOAD, 0, 0, 0)]
    for number, verdict in (*((int(number), _ALLOW) for number in allowed.split()), (ioctl, _NOT_A_TERMINAL)):
        lines += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, verdict)]
    to_write = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
    lines += [(_IF_EQUAL, 0, 3, openat), (_LOAD, 0, 0, 32), (_IF_ANY_BIT, 1, 0, to_write), (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *line) for line in (*lines, (_RETURN, 0, 0, _KILL)))
