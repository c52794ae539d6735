"""A network of an instance's own. It lasts while the daemon holds it or a process is in it."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from simd.errors import SpawnFailed
from simd.host import children, worker_code
from simd.host.control_socket import socket_pair
from simd_client.wire import control

# Each setting, with the value at which it forbids a user namespace, and one at which it does not.
_SETTINGS = (
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_net_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


async def create(defer: Callable[[Callable[[], object]], object]) -> list[str]:
    """The namespaces that a process is to enter, in order, by paths that hold until the deferred cleanup has run."""
    ours, theirs = socket_pair()
    with ours:
        with theirs:
            command = [sys.executable, "-I", "-S", str(worker_code.keeper_script.with_name("new_network.py"))]
            maker = children.spawn([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(ours, answered.set)
        try:
            await answered.wait()
            word, fds, _, _ = socket.recv_fds(ours, 256, 2)
            defer(lambda: control.close_all(fds))
        finally:
            loop.remove_reader(ours)
            maker.kill()
            await children.reap(maker.pid, maker)
    if not fds:
        cause = word.decode() or "its maker was killed"
        raise SpawnFailed(f"private_network = true, but this host refuses a network namespace ({cause}). {_advice()}")
    return [f"/proc/{os.getpid()}/fd/{fd}" for fd in fds]


def _advice() -> str:
    for name, forbids, allows in _SETTINGS:
        with contextlib.suppress(OSError):
            if Path("/proc/sys", name.replace(".", "/")).read_text().strip() == forbids:
                return f"Run: sudo sysctl {name}={allows}"
    return (
        "Under systemd, run `systemctl edit simd`, and under [Service] add the lines `RestrictNamespaces=` and "
        "`RestrictNamespaces=user net`. In Docker, pass --security-opt seccomp=unconfined, or a profile that allows "
        "unshare and setns. Or drop private_network, and give each instance ports of its own with {port.NAME}."
    )
