"""Has the kernel deny this process, and all that it starts, every write to a file and every TCP connection."""

from __future__ import annotations

import ctypes
import glob
import os
import struct
import tempfile
from typing import Any

from simd.worker.faults import Unbuildable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_PR_SET_NO_NEW_PRIVS, _ASK_VERSION, _PATH_BENEATH = 38, 1, 1
_WRITE_FILE, _TRUNCATE, _CONNECT_TCP = 1 << 1, 1 << 14, 1 << 1
_CHANGE_FOLDERS = 0b11_1111_1111_0000
_WITH_TRUNCATE, _WITH_TCP = 3, 4
"""The versions of Landlock in Linux 6.2 and 6.7."""


def deny_writes(own_folder: str) -> None:
    """That folder and the GPUs are excepted."""
    version = _call(_CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < _WITH_TRUNCATE:
        raise Unbuildable("this kernel cannot deny a process writes: that takes Landlock, in Linux 6.2 or later")
    writes = _WRITE_FILE | _TRUNCATE
    denied = struct.pack("QQ", writes | _CHANGE_FOLDERS, _CONNECT_TCP if version >= _WITH_TCP else 0)
    rules = _call(_CREATE_RULESET, denied, len(denied), 0)
    devices = dict.fromkeys([os.devnull, *glob.glob("/dev/dri"), *glob.glob("/dev/nvidia*")], writes)
    for path, rights in {**devices, own_folder: writes | _CHANGE_FOLDERS}.items():
        fd = os.open(path, os.O_PATH)
        _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if _call(_RESTRICT_SELF, rules, 0):
        raise Unbuildable(f"the kernel did not deny this process writes: {os.strerror(ctypes.get_errno())}")
    os.close(rules)
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.realpath(own_folder)


def _call(*arguments: Any) -> int:
    numbers = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    return int(ctypes.CDLL(None, use_errno=True).syscall(*numbers))
