"""The state folder, the runtime folder, and each process's private folder."""

import contextlib
import errno
import functools
import hashlib
import os
import secrets
import shutil
import socket
import stat
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from simd.errors import SetupError
from simd.host import worker_code
from simd_client.wire import linux

FORMAT_VERSION = 1
_OUTSIDE = "outside"
_MEMORY = Path("/dev/shm")
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def remove_tree(path: Path) -> None:
    """Also where a simulator has made a folder read-only. Links are never followed."""
    shutil.rmtree(path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        with contextlib.suppress(OSError):
            path.chmod(0o700)
            for parent, names, _ in os.walk(path):
                for folder in (Path(parent, name) for name in names):
                    if not folder.is_symlink():
                        folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _writing_in(folder: Path, setting: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_TROUBLE:  # The error may name no file, or the one that was being copied.
            advice = "" if error.errno == errno.EROFS else "make room there, or "
            raise SetupError(f"cannot use {folder}: {error.strerror}; {advice}choose another {setting}") from None
        raise SetupError(f"cannot use {error.filename or folder}: {error.strerror}") from None


class Scratch:
    """One process's private folder."""

    def __init__(self, path: Path, spare: Path | None = None) -> None:
        """It moves to `spare` if the disk cannot take it, so that a run still gets its next process."""
        self.path, self._spare = path, spare

    @property
    def tmp(self) -> Path:
        return self.path / "tmp"

    @property
    def home(self) -> Path:
        return self.path / "home"

    def create(self, private_home: bool) -> None:
        try:
            self.path.mkdir(0o700, parents=True)
            self.tmp.mkdir(0o700)
            if private_home:
                # What the user has stays in reach, while what a simulator adds goes with this folder.
                self.home.mkdir(0o700)
                with contextlib.suppress(OSError):
                    for entry in os.scandir(os.path.expanduser("~")):
                        (self.home / entry.name).symlink_to(entry.path)
        except OSError as error:
            if error.errno not in _DISK_TROUBLE or not self._spare:
                raise
            remove_tree(self.path)
            self.path, self._spare = self._spare, None
            self.create(private_home)

    @functools.cached_property
    def short_tmp(self) -> Path:
        """Another name for `tmp`, since a socket's whole path must fit in 108 bytes."""
        link = Path("/tmp", f"simd-{secrets.token_hex(4)}")
        try:
            self.link_from(link, self.tmp)
        except OSError:  # A container's may be read-only.
            return self.tmp
        return link

    def link_from(self, link: Path, target: Path) -> None:
        """Makes a link elsewhere that goes with this folder, even if the daemon is killed first.

        Raises FileExistsError rather than replace anything.
        """
        record = self.path / _OUTSIDE
        record.mkdir(exist_ok=True)
        (record / secrets.token_hex(4)).symlink_to(link)
        link.symlink_to(target)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            for record in (self.path / _OUTSIDE).iterdir():
                with contextlib.suppress(OSError):
                    link = record.readlink()
                    if link.readlink().is_relative_to(self.path):  # Else the name is someone else's by now.
                        link.unlink()
        remove_tree(self.path)


class Folders:
    def __init__(self, state: Path, runtime: Path | None, group_access: bool) -> None:
        self.state, self._runtime, self.group_access = state, runtime, group_access
        self.unremoved: set[Scratch] = set()
        """Removing takes descriptors, which a start that failed may have run out of."""
        self._spare_prefix = f"simd-{hashlib.sha256(bytes(state)).hexdigest()[:8]}-"

    @functools.cached_property
    def seal_key(self) -> str:
        """By which restricted workers know the states that they made. No client has it, and it outlasts a restart."""
        key = secrets.token_hex(32)
        with contextlib.suppress(OSError):
            return _first_to_write(self.state / "seal", key) or key
        return key

    @contextlib.contextmanager
    def _claim(self, folder: Path) -> Iterator[Path]:
        """Gives this host's part of `folder`: the folder itself, unless another host has that."""
        folder.mkdir(0o700, parents=True, exist_ok=True)
        host = urllib.parse.quote(socket.gethostname(), safe="")
        apart, holder = folder / "hosts" / host, folder / "host"
        own = folder if not apart.exists() and _first_to_write(holder, host) == host else apart
        own.mkdir(0o700, parents=True, exist_ok=True)
        with _lock(own):
            try:
                for path in (own, *own.parents) if self.group_access else ():
                    if path.is_relative_to(folder) and not (mode := path.stat().st_mode) & stat.S_IXGRP:
                        path.chmod(mode | stat.S_IXGRP)
                yield own
            finally:
                if own == folder:  # A daemon that is killed keeps it, for its host's next one to sweep.
                    with contextlib.suppress(OSError):
                        holder.unlink()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Only then is it known where this host's files are."""
        with contextlib.ExitStack() as stack:
            with _writing_in(self.state, "state folder"):
                own = stack.enter_context(self._claim(self.state))
                with _writing_in(self._runtime, "runtime folder") if self._runtime else contextlib.nullcontext():
                    self.socket = stack.enter_context(self._claim(self._runtime or own / "run")) / "simd.sock"
                self.events, self._scratch, self._code = own / "events.jsonl", own / "scratch", own / "lent"
                self._check_version()
                self._sweep()
                stack.callback(self._sweep)
                self._scratch.mkdir(0o700)
                stack.enter_context(worker_code.copied_to(self._code))
            yield

    def _check_version(self) -> None:
        marker = self.state / "format"
        found = marker.read_text().strip() if marker.exists() else ""
        if not found:
            taken = [path for path in (self._scratch, self._code) if path.exists()]
            if taken:  # The sweep would delete it.
                raise SetupError(f"{taken[0]} is not simd's own; choose another state folder")
            marker.write_text(f"{FORMAT_VERSION}\n")
        elif found != str(FORMAT_VERSION):
            raise SetupError(f"{self.state} has format {found!r}, and this simd reads format {FORMAT_VERSION}")

    def _sweep(self) -> None:
        for path in self._scratch.glob("*"):
            Scratch(path).remove()
        for path in _MEMORY.glob(f"{self._spare_prefix}*"):
            with contextlib.suppress(OSError):
                if path.lstat().st_uid == os.getuid():  # Anyone can write there.
                    Scratch(path).remove()
        remove_tree(self._scratch)
        remove_tree(self._code)
        with contextlib.suppress(OSError):  # The disk may have become read-only.
            self.socket.unlink()

    def new_scratch(self) -> Scratch:
        name = secrets.token_hex(4)
        return Scratch(self._scratch / name, _MEMORY / f"{self._spare_prefix}{name}")

    def discard(self, *scratches: Scratch) -> None:
        for scratch in scratches:
            scratch.remove()
            (self.unremoved.add if scratch.path.exists() else self.unremoved.discard)(scratch)

    def load_token(self) -> tuple[str, Path]:
        """The daemon's own token, made on first use, and the file in which its clients find it."""
        path = self.state / "token"
        try:
            token = path.read_text().strip() if path.exists() else ""
            if not token:
                token = secrets.token_urlsafe(32)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                    file.write(token + "\n")
            path.chmod(0o640 if self.group_access else 0o600)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot keep the token in {path}: {error}") from None
        return token, path


def _first_to_write(path: Path, text: str) -> str | None:
    """Makes the file unless it exists, and returns what it then holds."""
    with contextlib.suppress(FileExistsError):
        file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w")  # noqa: SIM115
        try:
            with file:
                file.write(text)
        except OSError:
            path.unlink()  # Left empty by a full disk, it would stay so for ever.
            raise
    with contextlib.suppress(FileNotFoundError):  # Its writer has just removed it.
        return path.read_text(errors="replace")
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
