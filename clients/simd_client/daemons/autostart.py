"""The daemon of a program that names none: the one on the default port, or else one of its own."""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import sys
from pathlib import Path

from simd_client.daemons import programs
from simd_client.daemons.address import DEFAULT_HOST, DEFAULT_PORT
from simd_client.daemons.import_path import own_folders
from simd_client.daemons.private import OwnedDaemon, tokens_of_own_daemons
from simd_client.daemons.programs import Found
from simd_client.errors import DaemonUnavailable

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
    folder = programs.folder_of(int(pid)) if pid.isdecimal() and is_possible() else None
    if not folder or folder.name != name:
        return None
    found = programs.daemon_in(folder)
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
    if programs.listens(DEFAULT_HOST, DEFAULT_PORT):
        os.environ.setdefault(_CHOICE, _DEFAULT)
        return None
    return _start() if may_start else None


def _start() -> Found:
    import fcntl

    # The workers of a pool or a vector env share one, even if their parent has made no env.
    parent = multiprocessing.parent_process()
    pid = parent.pid if parent and parent.pid and programs.folder_of(parent.pid) else os.getpid()
    folder = programs.folder_of(pid)
    assert folder
    programs.remove_abandoned()
    lock = os.open(f"/proc/{pid}/fd", os.O_RDONLY)  # Only this user can open it, and a shared home may have no locks.
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        found = programs.daemon_in(folder)
        if not found:
            folder.mkdir(0o700, exist_ok=True)
            daemon = OwnedDaemon(_config(), script_folder=False, folder=folder, owner=pid, warm_up=True)
            _started.append(daemon)
            found = Found(daemon.address, daemon.token)
            _announce(daemon.address, folder)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked meanwhile.
        os.close(lock)
    os.environ[_CHOICE] = f"{pid} {folder.name}"
    tokens_of_own_daemons.add(found.token)
    return found


def _config() -> dict[str, object]:
    """Workers get the program's folders so, since any new file in a PYTHONPATH folder would outdate the template."""
    return {"defaults": {"path": own_folders()}}


def _announce(address: str, folder: Path) -> None:
    with contextlib.suppress(OSError):
        print(f"simd: started a private daemon. Dashboard: {address} (token in {folder / 'token'})", file=sys.stderr)
