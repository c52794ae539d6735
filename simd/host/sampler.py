"""RAM, CPU and VRAM of whole process trees, cheaply enough to do twice a second.

PSS counts shared pages once, but costs 10 ms per GiB to read. So RSS is read every time, and PSS only when
RSS has moved or the figure has aged; in between, RAM is the last PSS plus the change in RSS.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import psutil

from simd.host.gpu import GpuReading, Nvml, Vram

_PSS_MAX_AGE_SECONDS = 30.0
_PSS_DRIFT = 0.05
_PSS_SECONDS_PER_ROUND = 0.02
_HISTORY_POINTS, _POINT_SECONDS = 120, 0.9

_K = TypeVar("_K")


@dataclass(frozen=True)
class Sample:
    ram: int | None
    cpu_seconds: float
    vram: Vram
    is_rough: bool = False
    """A process has grown or shrunk since its PSS was read, so shared pages may count many times."""


class _Watched:
    def __init__(self, pid: int, root: int) -> None:
        self.process, self.root = psutil.Process(pid), root
        self.rss = self.rss_at_pss = self.pss = 0
        self.pss_time = -float("inf")
        self.cpu_seconds = 0.0

    def read(self) -> None:
        if self.process.pid != self.root:  # A keeper never grows, so reading its PSS now and then is enough.
            self.rss = self.process.memory_info().rss
        self.cpu_seconds = sum(self.process.cpu_times()[:4])  # Its own, and its reaped children's.

    def read_pss(self, now: float) -> None:
        self.pss_time = now
        memory = self.process.memory_full_info()
        self.pss, self.rss_at_pss, self.rss = memory.pss, memory.rss, memory.rss

    @property
    def has_drifted(self) -> bool:
        return abs(self.rss - self.rss_at_pss) > _PSS_DRIFT * self.rss

    @property
    def ram(self) -> int:
        return max(self.pss + self.rss - self.rss_at_pss, 0)


class Sampler:
    """Blocks, so it runs off the event loop."""

    def __init__(self) -> None:
        self._nvml = Nvml()
        self.gpus: GpuReading = self._nvml.read()
        self._lock = threading.Lock()
        self._parents: dict[int, int] = {}
        self._watched: dict[int, _Watched] = {}

    def sample(self, trees: Mapping[_K, Collection[int]], exact: bool = False) -> dict[_K, Sample]:
        """`trees` gives the keepers' pids. A keeper adopts its orphans, so no process ever leaves its tree."""
        with self._lock:
            self.gpus = self._nvml.read()
            members = self._members({root for roots in trees.values() for root in roots})
            self._measure([watched for tree in members.values() for watched in tree], exact)
            return {key: self._total([w for root in roots for w in members[root]]) for key, roots in trees.items()}

    def _members(self, roots: set[int]) -> dict[int, list[_Watched]]:
        alive = set(psutil.pids())
        for pid in self._parents.keys() - alive:
            del self._parents[pid]
            self._watched.pop(pid, None)
        # Only new processes, and those whose parent has gone, are asked for their parent.
        for pid in alive:
            parent = self._parents.get(pid)
            if parent is None or (parent and parent not in alive):
                with contextlib.suppress(psutil.Error):
                    self._parents[pid] = psutil.Process(pid).ppid()
        members: dict[int, list[_Watched]] = {root: [] for root in roots}
        for pid in self._parents:
            if pid not in self._watched and (root := self._root_of(pid, roots)):
                with contextlib.suppress(psutil.Error):
                    self._watched[pid] = _Watched(pid, root)
            if (watched := self._watched.get(pid)) and watched.root in members:
                members[watched.root].append(watched)
        return members

    def _root_of(self, pid: int, roots: set[int]) -> int:
        for _ in range(len(self._parents)):  # Bounded, because reused pids could form a loop.
            if pid in roots or pid == 0:
                return pid
            pid = self._parents.get(pid, 0)
        return 0

    def _measure(self, processes: list[_Watched], exact: bool) -> None:
        now = time.monotonic()
        for watched in processes:
            try:
                watched.read()
            except psutil.Error:
                watched.rss = watched.rss_at_pss = watched.pss = 0
        spend_until = time.thread_time() + _PSS_SECONDS_PER_ROUND
        for watched in sorted(processes, key=lambda watched: watched.pss_time):
            is_stale = now - watched.pss_time > _PSS_MAX_AGE_SECONDS or watched.has_drifted
            # A fresh fork's RSS is nearly all its parent's.
            if exact or not watched.rss_at_pss or (is_stale and time.thread_time() < spend_until):
                with contextlib.suppress(psutil.Error):
                    watched.read_pss(now)

    def _total(self, tree: list[_Watched]) -> Sample:
        ram = sum(watched.ram for watched in tree) or None
        vram = self.gpus.vram_of(watched.process.pid for watched in tree)
        is_rough = any(watched.has_drifted for watched in tree)
        return Sample(ram, sum(watched.cpu_seconds for watched in tree), vram, is_rough)


@dataclass(frozen=True)
class HistoryPoint:
    time: float
    ram_bytes: int | None
    vram_bytes: int | None
    cpu_percent: float | None
    steps_per_second: float | None


class Peak(NamedTuple):
    ram: int | None = None
    vram: int | None = None

    def including(self, ram: int | None, vram: int | None) -> "Peak":
        return Peak(*(old if new is None else max(new, old or 0) for old, new in ((self.ram, ram), (self.vram, vram))))


class Usage:
    """What an instance uses, now and lately."""

    def __init__(self) -> None:
        self.history: deque[HistoryPoint] = deque(maxlen=_HISTORY_POINTS)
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

    def note_peak(self, ram: int | None, vram: int | None = None) -> None:
        self.peak, self.process_peak = self.peak.including(ram, vram), self.process_peak.including(ram, vram)

    def record(self, sample: Sample, steps: int) -> None:
        now = time.monotonic()
        self.ram, self.vram = sample.ram, sample.vram
        self.note_peak(sample.ram, sample.vram.bytes)
        if self._previous:
            then, cpu_seconds, steps_then = self._previous
            if now - then < _POINT_SECONDS:
                return
            self.cpu_percent = round(max(sample.cpu_seconds - cpu_seconds, 0) / (now - then) * 100, 1)
            self.steps_per_second = round((steps - steps_then) / (now - then), 1)
        self._previous = (now, sample.cpu_seconds, steps)
        self.history.append(
            HistoryPoint(time.time(), self.ram, self.vram.bytes, self.cpu_percent, self.steps_per_second)
        )
