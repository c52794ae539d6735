"""Stands in for NVML, which needs a GPU. The folder in FAKE_NVML describes the machine.

It has two cards of 8 GB. Each file named PID.json there is a process: {"gpu", "bytes", "lists", "foreign"}.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

TOTAL = 8 * 10**9


class NVMLError(Exception):
    pass


def _processes(gpu):
    for path in Path(os.environ["FAKE_NVML"]).glob("*.json"):
        entry = json.loads(path.read_text())
        if entry["gpu"] == gpu and (entry.get("foreign") or os.path.exists(f"/proc/{path.stem}")):
            yield SimpleNamespace(
                pid=int(path.stem), usedGpuMemory=entry["bytes"], lists=entry.get("lists", "graphics")
            )


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 2


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(gpu):
    return f"Card {'AB'[gpu]}"


def nvmlDeviceGetUUID(gpu):
    return f"GPU-{'ab'[gpu] * 8}"


def nvmlDeviceGetPciInfo(gpu):
    return SimpleNamespace(busId=f"00000000:0{gpu + 1}:00.0")


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(total=TOTAL, free=TOTAL - sum(process.usedGpuMemory or 0 for process in _processes(gpu)))


def nvmlDeviceGetGraphicsRunningProcesses(gpu):
    return [process for process in _processes(gpu) if "graphics" in process.lists]


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [process for process in _processes(gpu) if "compute" in process.lists]
