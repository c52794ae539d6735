"""Where this program's own code is, as against what is installed for it."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig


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
