"""Which daemon may use a folder. A cluster's nodes share homes, where locks may fail, or hold on one node only."""

import contextlib
import os
import socket
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from simd.errors import SetupError
from simd_client.wire import linux


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Gives this host's part of `folder`: the folder itself, unless another host has that."""
    host = urllib.parse.quote(socket.gethostname(), safe="")
    apart, holder = folder / "hosts" / host, folder / "host"
    if not apart.exists():
        with contextlib.suppress(FileExistsError):
            _create(holder, host)
    own = folder if not apart.exists() and _reads(holder) == host else apart
    own.mkdir(0o700, parents=True, exist_ok=True)
    with _lock(own):
        try:
            yield own
        finally:
            if own == folder:  # A daemon that is killed keeps it, for its host's next one to sweep.
                with contextlib.suppress(OSError):
                    holder.unlink()


def _create(holder: Path, host: str) -> None:
    file = holder.open("x")
    try:
        with file:
            file.write(host)
    except OSError:
        holder.unlink()  # Left empty by a full disk, it would pass for another host's for ever.
        raise


def _reads(holder: Path) -> str | None:
    with contextlib.suppress(FileNotFoundError):  # Its host has just given it up.
        return holder.read_text(errors="replace")
    return None


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    # A file that only this user can open: whoever can open it can hold the lock.
    fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        is_held = linux.try_lock(fd, posix=True)
        pid, _, began = os.read(fd, 64).decode(errors="replace").strip().partition(" ")
        is_running = pid.isdecimal() and str(linux.start_time(int(pid))) == began
        if is_held is False or (is_held is None and is_running):
            raise SetupError(f"another simd daemon (pid {pid}) is using {folder}; pass another --state-dir")
        os.ftruncate(fd, 0)
        os.pwrite(fd, f"{os.getpid()} {linux.start_time(os.getpid())}\n".encode(), 0)
        yield
    finally:
        os.close(fd)
