"""Where each program's autostarted daemon keeps its files, so that the program's children and the CLI can find it."""

from __future__ import annotations

import hashlib
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from simd_client.daemons.address import Address
from simd_client.daemons.private import ADDRESS_FILE, parent_folder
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


def remove_abandoned() -> None:
    """A daemon removes its own folder, unless it is killed along with its program, as a batch system may do."""
    for folder, lives in _folders().items():
        if not lives:
            shutil.rmtree(folder, ignore_errors=True)


def _folders() -> dict[Path, bool]:
    """Each with whether its program lives."""
    folders = sorted(parent_folder(create=False).glob(f"{_prefix()}*-*"))
    return {folder: os.path.exists(f"/proc/{folder.name.split('-')[2]}") for folder in folders}


def _prefix() -> str:
    # A cluster's nodes and containers share a home, but not their pids.
    return f"auto-{_digest(socket.gethostname(), os.readlink('/proc/self/ns/pid'))}-"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:6]
