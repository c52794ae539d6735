"""Signs that a program is ready. Whoever waits for one keeps the deadline, and notices if the program dies."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import regex

from simd.host.process import Process
from simd.launchers.context import LaunchContext
from simd_client.text import printable

_T = TypeVar("_T")
_POLL_SECONDS = 0.02
_REMEMBERED_BYTES = 8192
_SEARCH_SECONDS = 0.1


async def until(context: LaunchContext, what: str, find: Callable[[], _T | None]) -> _T:
    """`what` says what is awaited, as in "sumo to listen on port 8813", should it never come."""
    context.awaited = what
    while not (found := find()):
        await asyncio.sleep(_POLL_SECONDS)
    context.awaited = None
    return found


def printed(process: Process, pattern: str) -> Callable[[], bool]:
    """Reads the output as it comes, so that no flood of it can push the line past. Call it as the process starts."""
    recent, seen = b"", False

    def read(chunk: bytes) -> None:
        nonlocal recent, seen
        if not seen:
            text, recent = printable((recent + chunk).decode(errors="replace")), (recent + chunk)[-_REMEMBERED_BYTES:]
            try:  # `re` has no timeout, and the whole daemon would wait for it.
                seen = bool(regex.search(pattern, text, regex.MULTILINE, timeout=_SEARCH_SECONDS))
            except TimeoutError:
                process.output.readers.remove(read)
                process.end(f"printed text that takes too long to search for {pattern!r}; simplify ready.output")

    process.output.readers.append(read)
    return lambda: seen
