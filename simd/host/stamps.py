"""Tells whether files are still those that a process read."""

import os
import time
from collections.abc import Iterable

Stamps = dict[str, list[int] | None]
"""By path. A missing file has an empty stamp, and one that may have been read in another state has None."""


def take(paths: Iterable[str], read_since_ns: int) -> Stamps:
    found = {path: _stamp(path) for path in paths}
    # A time in the future is a file server's clock, and no sign of a change.
    meanwhile = range(read_since_ns, time.time_ns())
    return {path: None if stamp and stamp[0] in meanwhile else stamp for path, stamp in found.items()}


def hold(stamps: Stamps) -> bool:
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> list[int]:
    try:
        found = os.stat(path)
    except OSError:
        return []
    # Installers can set the time of modification, but not this one.
    return [found.st_ctime_ns, found.st_ino, found.st_size]
