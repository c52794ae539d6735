"""X displays: the command for a private Xvfb, its cookie, and whether a display has a server."""

import contextlib
import os
import re
import secrets
import struct
from pathlib import Path

_NAME = re.compile(r"(?P<host>[\w.-]*):(?P<number>\d+)(\.\d+)?")
_ANY_HOST = 0xFFFF
# Simulators draw their cameras off screen, so the screen only has to hold their window.
_SCREEN = "1024x768x24"


def is_display_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_served(name: str) -> bool:
    """Looks without connecting, since an X server resets when its last client leaves. Remote ones are trusted."""
    match = _NAME.fullmatch(name)
    if not match or match["host"] not in ("", "unix"):
        return bool(match)
    path = f"/tmp/.X11-unix/X{int(match['number'])}"
    with contextlib.suppress(OSError):
        if f" @{path}\n".encode() in Path("/proc/net/unix").read_bytes():
            return True
    return os.path.exists(path)


def has_socket_file(name: str) -> bool:
    """TCP and abstract sockets each belong to one network."""
    match = _NAME.fullmatch(name)
    return bool(match and match["host"] in ("", "unix") and os.path.exists(f"/tmp/.X11-unix/X{int(match['number'])}"))


def new_number() -> int:
    """Drawn from a billion, so that starts need not agree on one.

    Left to choose, Xvfb counts up from :0, where it would hide a display that is mounted into a container,
    or stand in the way of a desktop that starts later.
    """
    return 10**6 + secrets.randbelow(10**9)


def write_cookie(path: Path, number: int) -> None:
    """Makes an Xauthority file that only this user can read."""
    fields = (b"", str(number).encode(), b"MIT-MAGIC-COOKIE-1", secrets.token_bytes(16))
    entry = struct.pack(">H", _ANY_HOST) + b"".join(struct.pack(">H", len(field)) + field for field in fields)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(entry)


def xvfb_arguments(number: int, cookie: Path) -> list[str]:
    """The server prints its number once it takes clients.

    It has no lock file and only an abstract socket, so even SIGKILL leaves nothing behind.
    """
    return [
        *(f":{number}", "-displayfd", "1", "-auth", str(cookie)),
        *("-nolisten", "tcp", "-nolisten", "unix", "-noreset"),
        *("-screen", "0", _SCREEN, "+extension", "GLX", "+extension", "RENDER"),
    ]
