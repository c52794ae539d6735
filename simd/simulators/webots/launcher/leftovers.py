"""What releases before R2022b need or leave outside the instance's private folder.

An instance's end removes its own, and with it whatever a daemon that was killed could not.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil

from simd.host.folders import Scratch, remove_tree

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
