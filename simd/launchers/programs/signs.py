"""Signs that a program is ready. Whoever waits for one keeps the deadline, and notices if the program dies."""

import asyncio
import re
from collections.abc import Callable
from typing import TypeVar

from simd.host.process import Process
from simd.launchers.site import Site
from simd_client.text import printable

_T = TypeVar("_T")
_POLL_SECONDS = 0.02
_REMEMBERED_BYTES = 8192


async def until(site: Site, what: str, find: Callable[[], _T | None]) -> _T:
    """`what` says what is awaited, as in "sumo to listen on port 8813", should it never come."""
    site.awaited = what
    while not (found := find()):
        await asyncio.sleep(_POLL_SECONDS)
    site.awaited = None
    return found


def printed(process: Process, pattern: str) -> Callable[[], bool]:
    """Reads the output as it comes, so that no flood of it can push the line past. Call it as the process starts."""
    recent, seen = b"", False

    def read(chunk: bytes) -> None:
        nonlocal recent, seen
        if not seen:
            seen = bool(re.search(pattern, printable((recent + chunk).decode(errors="replace")), re.MULTILINE))
            recent = (recent + chunk)[-_REMEMBERED_BYTES:]

    process.output.readers.append(read)
    return lambda: seen
