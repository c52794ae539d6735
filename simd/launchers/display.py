"""Gives an X display to a simulator that cannot do without one: its own Xvfb, or one that the config names."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import struct
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from simd.config.models import EnvConfig
from simd.config.types import listed
from simd.errors import SpawnFailed
from simd.host.process import Command
from simd.launchers import gl
from simd.launchers.base import Health, LaunchContext

INSTALL_ADVICE = "On Debian or Ubuntu, run: sudo apt-get install xvfb libgl1-mesa-dri"

_NAME = re.compile(r"(?P<host>[\w.-]*):(?P<number>\d+)(\.\d+)?")
_ANY_HOST = 0xFFFF
# Simulators draw their cameras off screen, so the screen only has to hold their window.
_SCREEN = "1024x768x24"


def _socket_path(name: str) -> str:
    """Empty for a display on another host."""
    match = _NAME.fullmatch(name)
    return f"/tmp/.X11-unix/X{int(match['number'])}" if match and match["host"] in ("", "unix") else ""


def is_served(name: str) -> bool:
    """Looks without connecting, since an X server resets when its last client leaves. Remote ones are trusted."""
    path = _socket_path(name)
    with contextlib.suppress(OSError):
        if f" @{path}\n".encode() in Path("/proc/net/unix").read_bytes():
            return True
    return not path or os.path.exists(path)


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


def _display_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f'{name!r} is not a display; write one such as ":0" or ":0.1"')
    return name


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


class DisplayConfig(EnvConfig):
    displays: Annotated[list[Annotated[str, AfterValidator(_display_name)]], BeforeValidator(listed)] = []
    """Existing displays, one per GPU in the order of their indices. With none, each instance gets an Xvfb."""
    prefix: Annotated[list[str], BeforeValidator(_words)] = []
    """A command, such as vglrun, that runs the process which draws."""


def _find(program: str, env: DisplayConfig) -> str | None:
    return shutil.which(program, path=env.environment.get("PATH"))


def renderer(env: DisplayConfig) -> str | None:
    """What draws, where that is certain."""
    return None if env.displays or env.prefix else "software (Xvfb)"


def check(env: DisplayConfig) -> Health:
    if env.prefix and not _find(env.prefix[0], env):
        return Health("unhealthy", f"the prefix {env.prefix[0]} is not on PATH", "Install it, or give its full path.")
    if gl.requires_gpu(env) and not (env.displays or env.prefix):
        return Health(
            "unhealthy",
            f"gpu = {env.gpu!r} asks for GPU rendering, but Xvfb renders in software",
            'Name an X display for each GPU under `displays`, or set prefix = ["vglrun"], or use gpu = "auto".',
        )
    if env.gpu == "none" and any(os.path.basename(word) == "vglrun" for word in env.prefix):
        return Health("unhealthy", 'gpu = "none" forbids a GPU, but vglrun renders on one', "Drop one of the two.")
    for name in env.displays:
        if not is_served(name):
            remedy = "Start it, or drop `displays` to have simd run an Xvfb."
            return Health("unhealthy", f"no X server has the display {name}", remedy)
        # TCP and abstract sockets each belong to one network.
        if env.private_network and not os.path.exists(_socket_path(name)):
            remedy = "Start its server without `-nolisten unix`, or drop `displays` to have simd run an Xvfb."
            return Health("unhealthy", f"a private network cannot reach {name}, which has no socket file", remedy)
    if env.displays:
        return Health("healthy", f"draws on {', '.join(env.displays)}")
    if not _find("Xvfb", env):
        return Health("unhealthy", "Xvfb is not installed", INSTALL_ADVICE)
    return Health("healthy", "each instance gets an Xvfb")


async def provide(env: DisplayConfig, context: LaunchContext) -> dict[str, str]:
    """The variables that lead to the instance's one display, once it is ready."""
    health = check(env)
    if health.state != "healthy":
        raise SpawnFailed(str(health))
    # Mesa's software renderer would start a thread for each core, in every instance.
    threads = {"LP_NUM_THREADS": env.environment.get("LP_NUM_THREADS", str(env.threads))}
    if env.displays:
        cookie = context.environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority")
        # NVIDIA's cards are handed out by the daemon, and an instance that was given none keeps off them.
        driver = {"__GLX_VENDOR_LIBRARY_NAME": "mesa"} if context.gpu is None and context.gpu_count else {}
        return {"DISPLAY": _existing(env, context), "XAUTHORITY": cookie, **threads, **driver}
    context.display = context.display or await _start_xvfb(context, threads)
    return context.display


async def _start_xvfb(context: LaunchContext, threads: dict[str, str]) -> dict[str, str]:
    number, own_cookie = new_number(), context.scratch.path / "Xauthority"
    write_cookie(own_cookie, number)
    argv = ["Xvfb", *xvfb_arguments(number, own_cookie)]
    xvfb = context.start(Command("Xvfb", argv, {**context.environ, **threads}, context.scratch.path))
    await context.until("Xvfb to take clients", lambda: str(number) in xvfb.output.own.text().splitlines())
    return {"DISPLAY": f":{number}", "XAUTHORITY": str(own_cookie), **threads}


def _existing(env: DisplayConfig, context: LaunchContext) -> str:
    index = context.gpu.index if context.gpu else 0
    if index >= len(env.displays):
        raise SpawnFailed(
            f"the instance was placed on GPU {index}, but `displays` names only {len(env.displays)}. "
            "Name one display for each GPU, or choose a GPU with `gpu`."
        )
    return env.displays[index]
