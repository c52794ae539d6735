"""How a controller finds its own Webots and no other, in each family of releases.

Webots keeps its sockets in the instance's private temp folder. Whatever must be in /tmp is only a link to
that, made with `Scratch.link_from`, which replaces nothing and is swept even after the daemon is killed.
The one exception is `move_tmp_if_too_long`.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import psutil

from simd.errors import SpawnFailed
from simd.host.folders import Scratch, remove_tree
from simd.launchers import ports
from simd.launchers.base import LaunchContext
from simd.simulators.webots.launcher.console import Console
from simd.simulators.webots.launcher.install import Install

_T = TypeVar("_T")
_SHARED_TMP = Path("/tmp")
_PLAIN_NAME = "simd-robot"
_URL = re.compile(r"^ipc://(\d+)/(\S+)\n", re.MULTILINE)


def choose_port(bounds: tuple[int, int], user: str, context: LaunchContext) -> int:
    """A port to ask for. Another program may yet take it first, and Webots then moves on to the next."""
    try:
        return ports.choose(
            context, bounds, lambda port: not os.path.lexists(_SHARED_TMP / "webots" / user / str(port))
        )
    except SpawnFailed as error:
        raise SpawnFailed(f"{error}. Widen `ports`.") from None


async def by_pid(console: Console, robot: str | None, tmp: Path, context: LaunchContext) -> dict[str, str]:
    """R2020a to R2022a. Waits until Webots listens, and returns the variables that lead a controller to it."""
    folder = await _until(lambda: _serving_folder(context.scratch.tmp), console, context)
    # The start script names the folder after itself, and under a prefix it need not be simd's own child.
    pid = folder.name.split("-")[1]
    plain = f"webots-{pid}"
    if folder.name != plain:
        (context.scratch.tmp / plain).symlink_to(folder)
    # If the name is taken it stays so: the variables below lead past it.
    with contextlib.suppress(FileExistsError):
        context.scratch.link_from(_SHARED_TMP / plain, folder)
    # The library takes WEBOTS_PID for a prefix, so 1234 would also match 12345. The exact path overrides it.
    selectors = {"WEBOTS_PID": pid, "WEBOTS_TMP_PATH": f"{tmp / folder.name}/"}
    return {**selectors, "WEBOTS_ROBOT_NAME": robot} if robot else selectors


def _serving_folder(tmp: Path) -> Path | None:
    for note in tmp.glob("webots-*/WEBOTS_SERVER"):
        with contextlib.suppress(OSError, ValueError):
            if (tmp / note.read_text().strip()).is_socket():
                return note.parent
    return None


async def by_port(
    console: Console, robot: str | None, install: Install, user: str, context: LaunchContext
) -> dict[str, str]:
    """From R2022b on. The port is the one that Webots prints, which need not be the one it was asked for."""
    port, name = await _until(lambda: _announced(console.text(), robot), console, context)
    folder = context.scratch.tmp / (f"webots/{user}/{port}" if install.library_ignores_tmpdir else f"webots-{port}")
    # Only looked at: Webots freezes on a connection that sends nothing.
    extern = folder / "ipc" / name / "extern"
    await _until(lambda: extern.is_socket() and not (folder / "loading").exists(), console, context)
    if install.library_ignores_tmpdir:
        _link_for_library(folder, user, context)
    if "%" in name:  # Some releases' libraries take the name as it is printed, and others encode it again.
        (folder / "ipc" / _PLAIN_NAME).symlink_to(name)
        name = _PLAIN_NAME
    return {"WEBOTS_CONTROLLER_URL": f"ipc://{port}/{name}"}


def _announced(output: str, robot: str | None) -> tuple[str, str] | None:
    wanted = quote(robot or "", safe="")
    shortened = hashlib.sha1(wanted.encode(), usedforsecurity=False).hexdigest()
    for port, name in _URL.findall(output):
        if not robot or name == wanted or (len(name) >= 4 and shortened.startswith(name)):
            return port, name
    return None


def _link_for_library(folder: Path, user: str, context: LaunchContext) -> None:
    link = _own_shared_folder(user) / folder.name
    # This Webots holds the port, so a link that leads nowhere is left from one that has gone.
    if link.is_symlink() and not link.exists():
        link.unlink()
    try:
        context.scratch.link_from(link, folder)
    except FileExistsError:
        raise SpawnFailed(
            f"Webots took port {folder.name}, but another has left {link}. Start again, or remove that folder."
        ) from None


def _own_shared_folder(user: str) -> Path:
    """Where the library looks. Whoever else could write there could pose as Webots."""
    folder = _SHARED_TMP / "webots" / user
    with contextlib.suppress(FileExistsError):
        folder.parent.mkdir()
        folder.parent.chmod(0o1777)
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
    except PermissionError:
        raise SpawnFailed(
            f"Webots' library looks only in {folder}, which this user cannot make. Run: sudo chmod 1777 {folder.parent}"
        ) from None
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise SpawnFailed(
            f"Webots' library looks only in {folder}, which is not a folder of this user's. Remove it, or set "
            "another USER under `environment`."
        )
    return folder


async def _until(find: Callable[[], _T | None], console: Console, context: LaunchContext) -> _T:
    def look() -> _T | None:
        console.check()
        return find()

    return await context.until("Webots to take a controller", look)


_LONGEST_TMP = 60
_PREFIX, _OWNER = "simd-webots-", ".owner"


def move_tmp_if_too_long(scratch: Scratch) -> None:
    """Qt puts the socket under the folder's real path, so a short link to it is not enough."""
    if len(os.fsencode(scratch.tmp.resolve())) > _LONGEST_TMP:
        short = Path(tempfile.mkdtemp(prefix=_PREFIX, dir="/tmp"))
        (short / _OWNER).symlink_to(scratch.path)
        scratch.tmp.rmdir()
        scratch.tmp.symlink_to(short)


def remove(scratch: Scratch) -> None:
    for owner in _own(Path("/tmp"), f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if (belongs_to := (owner / _OWNER).readlink()) == scratch.path or not belongs_to.exists():
                remove_tree(owner)
    for image in _own(Path("/dev/shm"), "snap.webots.Camera_Image_*_*"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(image.name.split("_")[2])):
                image.unlink()


def _own(folder: Path, pattern: str) -> list[Path]:
    found = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            found += [path] * (path.lstat().st_uid == os.geteuid() and not path.is_symlink())
    return found
