"""This program as its daemon is told of it: who it is, its variables, and where its own code is."""

from __future__ import annotations

import functools
import getpass
import os
import secrets
import site
import socket
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any


def working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It was deleted.
        return ""


def own_folders() -> list[str]:
    """Those on `sys.path`."""
    entries = (os.path.join(working_folder(), entry) for entry in sys.path if isinstance(entry, str))
    return [os.path.normpath(folder) for folder in entries if os.path.isdir(folder) and not is_installed(folder)]


@functools.lru_cache(maxsize=None)
def is_installed(path: str) -> bool:
    return os.path.join(path, "").startswith(_installed_in())


@functools.lru_cache
def _installed_in() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return tuple(os.path.join(folder, "") for folder in folders)


_RUN = secrets.token_hex(8)


def describe() -> dict[str, Any]:
    """Without the program's arguments, which may hold secrets."""
    names = {"user": _user(), "host": socket.gethostname(), "program": _program()}
    sendable = {key: name.encode(errors="replace").decode()[-200:] for key, name in names.items() if name}
    return {**sendable, "pid": os.getpid(), "run": _RUN}


def variables(names: Sequence[str] | None) -> dict[str, str]:
    """Those with these names, or else all. JSON cannot carry one that is not text."""
    found = {name: value for name, value in os.environ.items() if names is None or name in names}
    return {name: value for name, value in found.items() if name and "=" not in name and _is_text(name + value)}


def _is_text(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


def _program() -> str:
    module = getattr(sys.modules.get("__main__"), "__spec__", None)
    if module:
        return str(module.name).partition(".__main__")[0]
    script = sys.argv[0] if sys.argv else ""
    return os.path.basename(sys.executable if script in ("", "-", "-c") else script)
