"""A process that has imported the common libraries, and forks workers and GL probes that share its pages.

It never runs a user's code, and makes no env, GL context or thread: none of those survive a fork.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import socket
import sys
import tempfile

from simd.worker import loop
from simd.worker.bootstrap import keeper, probe
from simd.worker.bootstrap.startup import importing, loaded_files
from simd_client.wire import control

_LIBRARIES = ("gymnasium.envs.classic_control", "mujoco", "gymnasium.envs.mujoco.mujoco_rendering")


def main(fd: str) -> None:
    keeper.prctl(keeper.PR_SET_PDEATHSIG, signal.SIGKILL)
    daemon = socket.socket(fileno=int(fd))
    with importing():  # It also keeps collections from writing to every object's page, and so unsharing it.
        for name in _LIBRARIES:
            # If the env needs this one, its worker will meet the error again, and report it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("a library started a thread, so forking is not safe")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.send(daemon, {"files": loaded_files()})
    while True:
        try:
            settings, fds = control.receive(daemon)
        except ConnectionError:
            os._exit(0)
        if os.fork() == 0:
            break
        control.close_all(fds)
    daemon.close()
    to_daemon, log, *passed = fds
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    keeper.fork_and_keep(to_daemon, passed, settings)
    os.environ.update(settings["environ"])
    tempfile.tempdir = None
    if passed:  # Only a worker has a line to the daemon.
        loop.main(str(passed[0]))
    else:
        probe.main()
