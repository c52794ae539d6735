"""GPUs, and who uses their memory: NVML for NVIDIA, DRM fdinfo for AMD and Intel. Unknown is None, never 0."""

import contextlib
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pynvml

_ROOT_PID_NAMESPACE = 0xEFFFFFFC
_HIGHEST_PID = 2**22
_RETRY_SECONDS = 5.0
_DEVICE_MEMORY = re.compile(r"drm-(resident|memory)-(vram\d*|local\d+)")
_DRM_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    uuid: str
    pci: str | None
    total: int | None
    free: int | None

    def is_card(self, uuid: str | None, pci: str | None) -> bool:
        # NVML pads the PCI domain to eight digits, and the kernel to four.
        same_slot = bool(pci and self.pci and pci.lower()[-12:] == self.pci.lower()[-12:])
        return same_slot or (uuid or "").lower() == self.uuid.lower()


@dataclass(frozen=True)
class Vram:
    bytes: int | None
    why_unknown: str | None = None
    gpu: int | None = None
    """The card that holds most of it."""


@dataclass
class GpuReading:
    gpus: list[Gpu] = field(default_factory=list)
    """Those that this process was given, and that can render."""
    problem: str | None = None
    """Why no process's VRAM can be told."""
    usage: dict[int, dict[int, int | None]] = field(default_factory=dict)
    """By pid, then by GPU."""
    withheld: dict[int, str] = field(default_factory=dict)
    """Why each other card is not among `gpus`, by index."""
    unreadable: dict[int, str] = field(default_factory=dict)
    """Why a card's processes cannot be told, by index."""
    installed: int = 0
    """The most cards that the driver has ever listed."""

    def vram_of(self, pids: Iterable[int], proc: Path = Path("/proc")) -> Vram:
        pids = list(pids)
        by_gpu: dict[int, int] = {}
        for pid in pids if self.problem is None else ():
            for gpu, used in self.usage.get(pid, {}).items():
                if not used:
                    return Vram(None, "the driver lists the process, but not its memory", gpu)
                by_gpu[gpu] = by_gpu.get(gpu, 0) + used
        if by_gpu:
            return Vram(sum(by_gpu.values()), gpu=max(by_gpu, key=by_gpu.__getitem__))
        drm = drm_bytes(pids, proc) if os.path.exists(f"{proc}/../dev/dri") else None
        if drm is not None:
            return Vram(drm)
        if self.problem is None and not self.usage and _in_pid_namespace():
            return Vram(None, "the driver lists no processes in this container; try --pid=host")
        return Vram(None, self.problem) if self.problem else Vram(0)


def _in_pid_namespace() -> bool:
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino != _ROOT_PID_NAMESPACE
    return False


class Nvml:
    def __init__(self) -> None:
        self._problem: str | None = "it has not been started"
        self._retry_at = 0.0
        self._installed = 0

    def read(self) -> GpuReading:
        count = self._count()
        self._installed = max(self._installed, count)
        reading = GpuReading(problem=self._problem, installed=self._installed)
        cards = [card for index in range(count) if (card := _read_card(index, reading))]
        given = _granted(os.environ.get("CUDA_VISIBLE_DEVICES"), cards, count)
        for card in cards:
            if card.index not in given:
                reading.withheld[card.index] = "it is not in the daemon's CUDA_VISIBLE_DEVICES"
        reading.gpus = [card for card in cards if card.index not in reading.withheld]
        if count and all(card.index in reading.unreadable for card in reading.gpus):
            reading.problem = next(iter(reading.unreadable.values()), None)
        # A host's pid could equal one of this container's by chance, so one foreign id spoils them all.
        if any(map(_is_foreign, reading.usage)):
            reading.problem = "the driver reports process ids from outside this container; try --pid=host"
        return reading

    def _count(self) -> int:
        """The driver may be loaded, or reloaded, after the daemon has started."""
        if self._problem and time.monotonic() < self._retry_at:
            return 0
        try:
            if self._problem:
                pynvml.nvmlInit()
            count: int = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._problem = f"no GPU driver reports it (NVML: {error})"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
            return 0
        self._problem = None
        return count


def _read_card(index: int, reading: GpuReading) -> Gpu | None:
    """Adds its processes to `reading`, or what is wrong with it."""
    card = None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        card = _describe(index, handle)
        with contextlib.suppress(pynvml.NVMLError):  # Most cards know nothing of MIG.
            if pynvml.nvmlDeviceGetMigMode(handle)[0]:
                reading.withheld[index] = "it is in MIG mode, which has no OpenGL"
                return card
        # Users of OpenGL, of CUDA and of an MPS server are in a list each, with their whole use.
        processes = pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
        processes += pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        with contextlib.suppress(pynvml.NVMLError):  # Older drivers and cards have no such list.
            processes += pynvml.nvmlDeviceGetMPSComputeRunningProcesses(handle)
        for process in processes:
            by_gpu = reading.usage.setdefault(process.pid, {})
            by_gpu[index] = max(process.usedGpuMemory or 0, by_gpu.get(index) or 0) or None
    except pynvml.NVMLError as error:
        reading.unreadable[index] = f"NVML failed on GPU {index}: {error}"
        if card is None:
            reading.withheld[index] = f"NVML failed on it: {error}"
    return card


def _granted(visible: str | None, cards: list[Gpu], count: int) -> set[int]:
    """As CUDA reads the variable: indices or the beginnings of UUIDs, up to the first that names no card."""
    if visible is None:
        return set(range(count))
    indices: set[int] = set()
    for entry in map(str.strip, visible.split(",")):
        named = [card.index for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        named += [index for index in range(count) if entry == str(index)]
        if len(named) != 1:
            break
        indices.update(named)
    return indices


def _is_foreign(pid: int) -> bool:
    if not 0 < pid <= _HIGHEST_PID:
        return True
    try:
        os.getsid(pid)  # Unlike /proc, this sees other users' processes under ProtectProc=invisible.
    except OSError:
        return _in_pid_namespace()  # On the host it is one that has just ended.
    return False


def _describe(index: int, handle: object) -> Gpu:
    pci = total = free = None
    with contextlib.suppress(pynvml.NVMLError):
        pci = _text(pynvml.nvmlDeviceGetPciInfo(handle).busId)
    with contextlib.suppress(pynvml.NVMLError):  # Some integrated GPUs have no memory of their own.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    name, uuid = _text(pynvml.nvmlDeviceGetName(handle)), _text(pynvml.nvmlDeviceGetUUID(handle))
    return Gpu(index, name, uuid, pci, total, free)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def drm_bytes(pids: Iterable[int], proc: Path) -> int | None:
    """Device memory, by the kernel's DRM client statistics. Descriptors can be shared, so clients count once."""
    regions: dict[tuple[str, ...], int] = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.scandir(proc / str(pid) / "fd"):
                with contextlib.suppress(OSError, ValueError, KeyError):
                    if os.readlink(fd).startswith("/dev/dri/"):
                        regions.update(_drm_regions((proc / str(pid) / "fdinfo" / fd.name).read_text()))
    return sum(regions.values()) if regions else None


def _drm_regions(fdinfo: str) -> dict[tuple[str, ...], int]:
    fields = {key: value.strip() for key, _, value in (line.partition(":") for line in fdinfo.splitlines())}
    regions: dict[tuple[str, ...], int] = {}
    for key in sorted(fields):  # "resident" comes last, and so replaces its older alias "memory".
        if match := _DEVICE_MEMORY.fullmatch(key):
            number, _, unit = fields[key].partition(" ")
            regions[fields.get("drm-pdev", ""), fields["drm-client-id"], match[2]] = int(number) * _DRM_UNITS[unit]
    return regions
