"""The processes that an instance has beside its worker: a display, a simulator, the programs of its table."""

import asyncio
from collections.abc import Iterator

from simd.host.process import Process

_OWN_EXIT_SECONDS = 0.25
_PROGRAM_TERM_SECONDS = 2.5
_OWN_LINES = 10


class Helpers:
    def __init__(self) -> None:
        self._started: list[Process] = []
        self._blamed: Process | None = None

    def __iter__(self) -> Iterator[Process]:
        return iter(self._started)

    def add(self, helper: Process) -> None:
        self._started.append(helper)

    async def cause_of_exit(self, first: Process, seconds: float) -> Process:
        """Each process depends on those started before it, and may notice their death before the daemon does."""
        if not self._started:
            return first
        await asyncio.sleep(seconds)
        ended = (helper for helper in self._started if helper.exited.done())
        causes = (one for one in ended if one is first or one.exited.result().signal or not one.command.follows_worker)
        self._blamed = next(causes, None)
        return self._blamed or first

    def with_last_output(self, tail: str) -> str:
        """The log's end, after that of the helper to blame, if others have crowded it out."""
        own = self._blamed.output.own.tail(lines=_OWN_LINES).splitlines() if self._blamed else []
        if not (self._blamed and own) or own[-1] in tail:
            return tail
        return "\n".join([*(f"[{self._blamed.command.name}] {line}" for line in own), "...", tail])

    def blame_the_last(self) -> None:
        self._blamed = self._started[-1] if self._started else None

    async def stop(self, grace_seconds: float) -> None:
        """The last first. With a grace, a program has time to write what it writes at its end."""
        for helper in reversed(self._started):
            is_patient = grace_seconds and helper.command.follows_worker
            if is_patient:
                await helper.wait(_OWN_EXIT_SECONDS)
            await helper.stop(_PROGRAM_TERM_SECONDS if is_patient else grace_seconds)
