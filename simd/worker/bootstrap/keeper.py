"""The parent of each process that simd starts. It sees to it that no descendant outlives it or the daemon.

As a subreaper it inherits every orphan below it, even one that called setsid. It signals only its own
unreaped children, whose pids cannot have been reused. It imports next to nothing, to stay small.

To the daemon it says "started KEEPER CHILD", "exited STATUS PEAK_KIB" and "gone". From the daemon it takes a
signal number for the child; SIGKILL or a closed socket ends everything.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TRACKER_SECONDS = 1.0
_NEWUSER, _NEWNET = 0x10000000, 0x40000000
_CAPABILITY_VERSION = 0x20080522


def _call(name: str, *arguments: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed: {os.strerror(ctypes.get_errno())}")


def prctl(option: int, value: int) -> None:
    _call("prctl", option, ctypes.c_ulong(value), 0, 0, 0)


def _enter(namespaces: list[str]) -> None:
    fds = [os.open(path, os.O_RDONLY) for path in namespaces]  # From inside, the paths would be out of reach.
    for fd in fds:
        _call("setns", fd, _NEWNET if fd == fds[-1] else _NEWUSER)  # systemd's RestrictNamespaces= forbids flags of 0.
        os.close(fd)
    if len(namespaces) > 1:  # A user namespace gives every capability, and a forked worker has no exec to drop them.
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def fork_and_keep(daemon: int, passed_fds: list[int], settings: dict[str, Any]) -> None:
    """Returns in the child only."""
    os.setsid()
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    keeper = os.getpid()
    child = os.fork()
    if child == 0:
        os.close(daemon)
        _settle(keeper, settings)
        return
    for fd in passed_fds:
        os.close(fd)
    try:
        _say(daemon, f"started {keeper} {child}")
        _watch(daemon, child)
    finally:
        _end_descendants(daemon, child)


def _settle(keeper: int, settings: dict[str, Any]) -> None:
    os.setsid()  # An env that signals its own process group must not hit the keeper.
    if settings["cgroup"]:
        with open(os.path.join(settings["cgroup"], "cgroup.procs"), "w") as members:
            members.write("0")
    # When memory runs out, the kernel should take a simulator before the trainer or the daemon.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    try:
        _enter(settings["namespaces"])
    except OSError as error:
        sys.exit(f"cannot enter its private network: {error.strerror}")
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Only now, since a change of credentials clears it.
    if os.getppid() != keeper:
        os._exit(1)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(settings["open_files"], hard), hard))
    try:
        os.chdir(settings["cwd"])
    except OSError as error:
        sys.exit(f"cannot work in {settings['cwd']}: {error.strerror}")


def _watch(daemon: int, child: int) -> None:
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
        signal.signal(number, lambda *_: None)
    poll = select.poll()
    poll.register(signals, select.POLLIN)
    poll.register(daemon, select.POLLIN)
    while (reaped := _reap(daemon, child)) != child:
        if reaped:
            continue
        for fd, _ in poll.poll():
            if fd == signals:
                if set(os.read(signals, 4096)) & set(_ENDING_SIGNALS):
                    return
                continue
            order = int(os.read(daemon, 16) or signal.SIGKILL)
            if order == signal.SIGKILL:
                return
            os.kill(child, order)


def _reap(daemon: int, child: int) -> int:
    """The pid of one that has ended, or 0. Raises ChildProcessError if no child is left."""
    pid, status, usage = os.wait4(-1, os.WNOHANG)
    if pid == child:
        _say(daemon, f"exited {status} {usage.ru_maxrss}")
    return pid


def _end_descendants(daemon: int, child: int) -> NoReturn:
    pause, spare_until = 0.001, time.monotonic() + _TRACKER_SECONDS
    with contextlib.suppress(ChildProcessError):
        while True:
            if _reap(daemon, child):
                pause = 0.001
                continue
            # Each death hands its children to this process, for the next round.
            for pid in _children():
                with contextlib.suppress(OSError):
                    if time.monotonic() > spare_until or not _is_tracker(pid):
                        os.kill(pid, signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 2, 0.1)
    _say(daemon, "gone")
    os._exit(0)


def _is_tracker(pid: int) -> bool:
    """Whether this is Python's resource tracker, which removes named shared memory once its users are dead."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as command:
        return b"resource_tracker import main" in command.read()
    return False


def _children() -> list[int]:
    me, children = os.getpid(), []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                children.append(int(name))
    return children


def _say(daemon: int, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(daemon, text.encode())


def main() -> None:
    daemon = int(sys.argv[1])
    settings = json.loads(os.read(daemon, 2**20))
    fork_and_keep(daemon, settings["fds"], settings)
    for number in (signal.SIGPIPE, signal.SIGXFSZ, *_ENDING_SIGNALS):  # Ignored signals survive an exec.
        signal.signal(number, signal.SIG_DFL)
    if settings["gets_signals"]:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    elif not settings["fds"]:  # Under a private daemon, this is the one way to ask a program to end in order.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    argv = settings["argv"]
    try:
        os.execvpe(argv[0], argv, settings["environ"])
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


if __name__ == "__main__":
    main()
