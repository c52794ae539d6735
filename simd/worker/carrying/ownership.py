"""What is this process's own, by the kernel's word: a pid, a port, a descriptor, a temporary path."""

from __future__ import annotations

import contextlib
import os
import re

_NUMBERS = re.compile(r"(?<!\d)\d{4,7}(?!\d)")
_DESCRIPTOR = re.compile(r"(^|_)(fds?|fileno)$")
_PORTS, _PIDS = range(1024, 65536), range(256, 2**22)


class Ownership:
    def __init__(self) -> None:
        self.folders = {os.path.dirname(os.environ.get("SIMD_INSTANCE_FOLDER", ""))} - {""}
        """Those that end with this process."""
        self._ordinary: set[object] = set()
        """Names that have held another number. A count that passes the pid on its way up is still a count."""
        self._own: set[tuple[object, int]] = set()

    def holds(self, name: object, value: int | str) -> bool:
        if isinstance(value, str):
            if "/" in value and any(folder in value for folder in self.folders):
                return True
            return any(self.holds((name, place), int(n)) for place, n in enumerate(_NUMBERS.findall(value[:200])))
        if name in self._ordinary or value < 3:
            return False
        is_own = (name, value) in self._own or _is_own(name, value)
        self._own.add((name, value)) if is_own else self._ordinary.add(name)
        return is_own


def _is_own(name: object, number: int) -> bool:
    # Any small count equals some descriptor, so that takes a name too.
    if _DESCRIPTOR.search(str(name)) and os.path.exists(f"/proc/self/fd/{number}"):
        return True
    with contextlib.suppress(OSError):
        if number in _PIDS and os.getpgid(number) == os.getpgrp():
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
