"""Numbers and texts that belong to one process: a pid, a port, a descriptor, a temporary path."""

from __future__ import annotations

import contextlib
import functools
import os
import re

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ROLES = {
    **dict.fromkeys(("pid", "pids", "pgid", "ppid", "tid"), "pid"),
    **dict.fromkeys(("port", "ports"), "port"),
    **dict.fromkeys(("fd", "fds", "fileno"), "fd"),
    **dict.fromkeys(("address", "addr", "url", "uri", "endpoint"), "address"),
    **dict.fromkeys(("handle", "handles", "client"), "handle"),
    **dict.fromkeys(("ptr", "pointer"), "pointer"),
}
_ABOUT_A_HANDLE = re.compile(r"open|clos|start|connect|launch|init|ready|running|alive|load|active|creat|has_|setup")
_MADE_BY_TEMPFILE = re.compile(r"/tmp[a-z0-9_]{8}(?![a-z0-9_])")
_NUMBERS = re.compile(r"(?<!\d)\d{3,7}(?!\d)")
_PORTS = range(1024, 65536)
_PIDS = range(256, 2**22)
"""Those that count without a name that says so."""

OWN, PERHAPS_OWN = 1, 2


@functools.lru_cache(maxsize=4096)
def role(name: object) -> str | None:
    """What an attribute's name says that it is."""
    words = [word.lower() for word in _WORDS.findall(name)] if isinstance(name, str) else []
    if words[-1:] in (["id"], ["number"], ["num"]):
        words.pop()
    return _ROLES.get(words[-1]) if words else None


def speaks_of_a_handle(flag: object) -> bool:
    return bool(_ABOUT_A_HANDLE.search(str(flag).lower()))


class Ownership:
    def __init__(self) -> None:
        self._folder = os.path.dirname(os.environ.get("SIMD_INSTANCE_FOLDER", ""))
        self._ordinary: set[object] = set()
        """Names that have held another number. A count that passes the pid on its way up is still a count."""
        self._own: set[tuple[object, int | str]] = set()

    def of(self, name: object, value: int | str) -> int:
        """OWN, PERHAPS_OWN or 0."""
        said = role(name)
        if not said and type(value) is int and (value not in _PIDS or name in self._ordinary):
            return 0
        if said == "handle" and type(value) is int:
            return PERHAPS_OWN
        if isinstance(value, str):
            if "/" in value and (_MADE_BY_TEMPFILE.search(value) or (len(self._folder) > 4 and self._folder in value)):
                return OWN
            numbers = [int(digits) for digits in _NUMBERS.findall(value[:200])]
        else:
            numbers = [value]
        if not numbers or (name in self._ordinary and not said):
            return 0
        if (name, value) in self._own or any(_is_own(number, said) for number in numbers):
            self._own.add((name, value))
            return OWN
        if said == "pid" and any(number in _PIDS for number in numbers):
            return PERHAPS_OWN  # Of a child that has ended, or a problem's or a task's id.
        self._ordinary.add(name)
        return 0


def _is_own(number: int, said: str | None) -> bool:
    if said in ("fd", "pointer"):
        return number > (2 if said == "fd" else 2**32)  # A smaller pointer is an index.
    if said == "pid" and number in _PIDS and os.path.exists(f"/proc/{number}"):
        return True
    if said in ("port", "address") and number in _PORTS:
        return True
    with contextlib.suppress(OSError, OverflowError):
        if number > 0 and (said == "pid" or number in _PIDS) and os.getpgid(number) == os.getpgrp():
            return True
    return number in _PORTS and number in _ports_in_use()


def _ports_in_use() -> set[int]:
    """At either end of this process's sockets."""
    held = set()
    ports: set[int] = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{fd}"))
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            for columns in map(str.split, lines):
                if f"socket:[{columns[9]}]" in held:
                    ports.update(int(address.rpartition(":")[2], 16) for address in columns[1:3])
    return ports
