"""Time in which the daemon ran. A batch system may stop a whole job for hours, and that counts against no deadline."""

import asyncio
import time
from collections import deque

_TICK_SECONDS = 0.25
_STOP_NS = 600 * 10**6
"""A longer gap between two readings is taken for a stop. A frozen cgroup gets no signal to tell of one."""


class RunningClock:
    def __init__(self) -> None:
        self._last = self._stopped = 0
        self._stops: deque[tuple[int, int]] = deque(maxlen=1000)

    def drive(self, loop: asyncio.AbstractEventLoop) -> None:
        """Makes this the clock of every timer and timeout in the loop."""

        def tick() -> None:
            loop.call_later(_TICK_SECONDS, tick)

        self._last = time.monotonic_ns()
        loop.time = lambda: (self.read(time.monotonic_ns()) - self._stopped) / 1e9  # type: ignore[method-assign]
        tick()

    def read(self, now: int) -> int:
        if self._last and now - self._last > _STOP_NS:
            self._stops.append((self._last, now))
            self._stopped += now - self._last
        self._last = now
        return now

    def stopped_since(self, since: int) -> int:
        """In nanoseconds, from a time by `time.monotonic_ns`."""
        return sum(end - max(start, since) for start, end in self._stops if end > since)

    def seconds_since(self, since: int) -> float:
        return (self.read(time.monotonic_ns()) - since - self.stopped_since(since)) / 1e9


clock = RunningClock()
