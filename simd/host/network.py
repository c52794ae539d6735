"""A network of an instance's own. It lasts while the daemon holds it or a process is in it."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from simd.errors import SpawnFailed
from simd.host import process, worker_code
from simd.host.event_loop import socket_pair, until_readable
from simd_client.wire import control

# Each setting, with the value at which it forbids a user namespace, and one at which it does not.
_SETTINGS = (
    ("user.max_user_namespaces", "0", "15000"),
    ("user.max_net_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


async def create(cleanup: contextlib.ExitStack) -> list[str]:
    """The namespaces that a process is to enter, in order, by paths that hold until `cleanup` is closed."""
    ours, theirs = socket_pair()
    with ours:
        with theirs:
            command = [sys.executable, "-I", "-S", worker_code.script("new_network.py")]
            maker = process.spawn([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        try:
            await until_readable(ours)
            word, fds, _, _ = socket.recv_fds(ours, 256, 2)
            cleanup.callback(control.close_all, fds)
        finally:
            maker.kill()
            await process.reap(maker.pid, maker)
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
