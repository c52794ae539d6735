"""What an instance uses, now and lately."""

from collections import deque
from typing import NamedTuple

from simd.host.gpu import Vram
from simd.host.sampler import Sample

HISTORY_POINTS = 120
_POINT_SECONDS = 0.9


class Point(NamedTuple):
    time: float
    ram_bytes: int | None
    vram_bytes: int | None
    cpu_percent: float | None
    steps_per_second: float | None


class Peak(NamedTuple):
    ram: int | None = None
    vram: int | None = None

    def including(self, sample: Sample) -> "Peak":
        pairs = ((self.ram, sample.ram), (self.vram, sample.vram.bytes))
        return Peak(*(old if new is None else max(new, old or 0) for old, new in pairs))


class Usage:
    def __init__(self) -> None:
        self.history: deque[Point] = deque(maxlen=HISTORY_POINTS)
        self.peak = Peak()
        self.clear()

    def clear(self) -> None:
        """There is no process just now."""
        self.process_peak = Peak()
        self.ram: int | None = None
        self.vram = Vram(None, "no process has been measured")
        self.cpu_percent: float | None = None
        self.steps_per_second: float | None = None
        self._previous: tuple[float, float, int] | None = None

    def note_peak(self, ram: int) -> None:
        """The kernel's own figure, which covers the time between samples."""
        peaks = (self.peak, self.process_peak)
        self.peak, self.process_peak = (one._replace(ram=max(one.ram or 0, ram) or None) for one in peaks)

    def record(self, sample: Sample, steps: int, now: float, wall_time: float) -> None:
        self.ram, self.vram = sample.ram, sample.vram
        self.peak, self.process_peak = self.peak.including(sample), self.process_peak.including(sample)
        if self._previous:
            then, cpu_seconds, steps_then = self._previous
            if now - then < _POINT_SECONDS:
                return
            self.cpu_percent = round(max(sample.cpu_seconds - cpu_seconds, 0) / (now - then) * 100, 1)
            self.steps_per_second = round((steps - steps_then) / (now - then), 1)
        self._previous = (now, sample.cpu_seconds, steps)
        self.history.append(Point(wall_time, self.ram, self.vram.bytes, self.cpu_percent, self.steps_per_second))
