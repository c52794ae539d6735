"""Who this program is, so that a daemon's operators can tell whose instances are whose."""

from __future__ import annotations

import getpass
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from typing import Any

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
