"""Free ports, and who listens on one. It never connects to find out: that ends SUMO, and freezes Webots."""

import contextlib
import itertools
import os
import random
import socket
from collections.abc import Callable, Collection, Iterator

import psutil

from simd.errors import SpawnFailed
from simd.launchers.base import LaunchContext

USUAL_RANGE = (21000, 28999)
"""Below the ports that Linux hands to outgoing connections."""

# The state of a socket that takes clients, in each of the kernel's tables.
_LISTENING = {"tcp": "0A", "tcp6": "0A", "udp": "07", "udp6": "07"}

_promised: set[int] = set()


def choose(context: LaunchContext, bounds: tuple[int, int] = USUAL_RANGE, suits: Callable[[int], bool] = bool) -> int:
    """It is this instance's until that ends, though another program may yet take it first."""
    first, last = bounds
    start = random.randint(first, last)  # Other daemons are choosing too.
    for port in itertools.chain(range(start, last + 1), range(first, start)):
        if port not in _promised and _is_free(port) and suits(port):
            _promised.add(port)
            context.cleanup.callback(_promised.discard, port)
            return port
    raise SpawnFailed(f"it needs a port, and none from {first} to {last} is free")


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tcp.bind(("", port))
        udp.bind(("", port))
        return True
    return False


def listeners(ports: Collection[int], keepers: Collection[int], network_of: int | str = "self") -> dict[int, bool]:
    """Those of `ports` that have a listener, each with whether it is a process below one of `keepers`.

    `network_of` is a pid in the instance's network.
    """
    found = [(port, inode) for port, inode in _listening(network_of) if port in ports]
    own = _sockets_below(keepers) if found else set()
    # One that has just closed was in the table, and is in no process.
    still = set(_listening(network_of)) if any(inode not in own for _, inode in found) else set()
    others = {port: False for port, inode in found if inode not in own and (port, inode) in still}
    return {**others, **{port: True for port, inode in found if inode in own}}


def _listening(pid: int | str) -> Iterator[tuple[int, str]]:
    for table, state in _LISTENING.items():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[3] == state:
                    yield int(fields[1].rpartition(":")[2], 16), f"socket:[{fields[9]}]"


def _sockets_below(keepers: Collection[int]) -> set[str]:
    found = set()
    for keeper in keepers:
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(keeper).children(recursive=True)
        for process in family:
            with contextlib.suppress(OSError):
                for entry in os.scandir(f"/proc/{process.pid}/fd"):
                    with contextlib.suppress(OSError):
                        found.add(os.readlink(entry))
    return found
