"""The daemon of a program that names none: the one on the default port, or else one of its own."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import multiprocessing
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from simd_client.daemons.address import DEFAULT_HOST, DEFAULT_PORT, Address
from simd_client.daemons.private import ADDRESS_FILE, OwnedDaemon, parent_folder, tokens_of_own_daemons
from simd_client.daemons.trainer import own_folders
from simd_client.errors import DaemonUnavailable
from simd_client.wire import linux


class Found(NamedTuple):
    address: str
    token: str


def folder_of(pid: int) -> Path | None:
    """For the program `pid`, if it runs. A child with another interpreter, or other GPUs, gets another folder."""
    began = linux.start_time(pid)
    if began is None:
        return None
    return parent_folder() / f"{_prefix()}{pid}-{_digest(began, sys.prefix, os.environ.get('CUDA_VISIBLE_DEVICES'))}"


def daemon_in(folder: Path) -> Found | None:
    try:
        return Found((folder / ADDRESS_FILE).read_text(), (folder / "token").read_text().strip())
    except FileNotFoundError:
        return None


def listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1.0).close()
    except OSError as error:
        return isinstance(error, socket.timeout)  # Then its queue is full.
    return True


def running() -> list[Found]:
    """The daemons of this user's programs on this host."""
    found = (daemon_in(folder) for folder, lives in _folders().items() if lives)
    return [daemon for daemon in found if daemon and listens(*Address.parse(daemon.address)[:2])]


def _folders() -> dict[Path, bool]:
    """Each with whether its program lives."""
    folders = sorted(parent_folder(create=False).glob(f"{_prefix()}*-*"))
    return {folder: os.path.exists(f"/proc/{folder.name.split('-')[2]}") for folder in folders}


def _prefix() -> str:
    # A cluster's nodes and containers share a home, but not their pids.
    return f"auto-{_digest(socket.gethostname(), os.readlink('/proc/self/ns/pid'))}-"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]


LOST = "this program's private daemon has ended, and none is started in place of a daemon that was lost"

# A program chooses once, so that no daemon is started in place of a lost one. Its children inherit the choice.
_CHOICE = "SIMD_CHOSEN_DAEMON"
_DEFAULT = "default"

_started: list[OwnedDaemon] = []  # Python would warn of a process that nothing refers to.


def is_possible() -> bool:
    if os.environ.get("SIMD_AUTOSTART") == "0" or os.environ.get(_CHOICE) == _DEFAULT or sys.platform != "linux":
        return False
    # Not `simd` alone, which any folder of that name would pass for.
    package = importlib.util.find_spec("simd")
    return bool(package and package.origin and Path(package.origin).with_name("private.py").exists())


def current() -> Found | None:
    """This program's own daemon, if it has had one. Starts nothing."""
    pid, _, name = os.environ.get(_CHOICE, "").partition(" ")
    folder = folder_of(int(pid)) if pid.isdecimal() and is_possible() else None
    if not folder or folder.name != name:
        return None
    found = daemon_in(folder)
    if not found:
        raise DaemonUnavailable(LOST)
    tokens_of_own_daemons.add(found.token)
    return found


def choose(may_start: bool) -> Found | None:
    """This program's own daemon, or None for the default address."""
    if not is_possible():
        return None
    if may_start and (found := current()):
        return found
    if listens(DEFAULT_HOST, DEFAULT_PORT):
        os.environ.setdefault(_CHOICE, _DEFAULT)
        return None
    return _start() if may_start else None


def _start() -> Found:
    import fcntl

    # The workers of a pool or a vector env share one, even if their parent has made no env.
    parent = multiprocessing.parent_process()
    pid = parent.pid if parent and parent.pid and folder_of(parent.pid) else os.getpid()
    folder = folder_of(pid)
    assert folder
    for abandoned, lives in _folders().items():
        if not lives:  # Its daemon was killed along with its program, as a batch system may do, and so left it.
            shutil.rmtree(abandoned, ignore_errors=True)
    lock = os.open(f"/proc/{pid}/fd", os.O_RDONLY)  # Only this user can open it, and a shared home may have no locks.
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        found = daemon_in(folder)
        if not found:
            folder.mkdir(0o700, exist_ok=True)
            # Not in PYTHONPATH, since any new file in such a folder would outdate the template.
            config = {"defaults": {"path": own_folders()}}
            daemon = OwnedDaemon(config, script_folder=False, folder=folder, owner=pid, warm_up=True)
            _started.append(daemon)
            found = Found(daemon.address, daemon.token)
            news = f"simd: started a private daemon. Dashboard: {daemon.address} (token in {folder / 'token'})"
            with contextlib.suppress(OSError):
                print(news, file=sys.stderr)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked meanwhile.
        os.close(lock)
    os.environ[_CHOICE] = f"{pid} {folder.name}"
    tokens_of_own_daemons.add(found.token)
    return found
