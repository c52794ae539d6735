"""Stands in for NVML, which needs a GPU. The folder in FAKE_NVML describes the machine.

It has two cards of 8 GB. Each file named PID.json there is a process: {"gpu", "bytes", "lists", "foreign"}.
A file named no-driver, lost-N, mig-N, unlisted-N or sizeless-N gives the host, or card N, that fault.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

TOTAL = 8 * 10**9
_started = []


class NVMLError(Exception):
    pass


def _processes(gpu):
    for path in Path(os.environ["FAKE_NVML"]).glob("*.json"):
        entry = json.loads(path.read_text())
        if entry["gpu"] == gpu and (entry.get("foreign") or os.path.exists(f"/proc/{path.stem}")):
            yield SimpleNamespace(
                pid=int(path.stem), usedGpuMemory=entry["bytes"], lists=entry.get("lists", "graphics")
            )


def _has(fault):
    return Path(os.environ["FAKE_NVML"], fault).exists()


def _fail_if(*faults):
    if fault := next(filter(_has, faults), None):
        raise NVMLError(fault)


def nvmlInit():
    _fail_if("no-driver")
    _started.append(True)


def nvmlShutdown():
    _started.clear()


def nvmlDeviceGetCount():
    _fail_if("no-driver")
    if not _started:
        raise NVMLError("Uninitialized")
    return 2


def nvmlDeviceGetHandleByIndex(index):
    _fail_if(f"lost-{index}")
    return index


def nvmlDeviceGetMigMode(gpu):
    if not _has(f"mig-{gpu}"):
        raise NVMLError("Not Supported")
    return [1, 1]


def nvmlDeviceGetName(gpu):
    return f"Card {'AB'[gpu]}"


def nvmlDeviceGetUUID(gpu):
    return f"GPU-{'ab'[gpu] * 8}"


def nvmlDeviceGetPciInfo(gpu):
    return SimpleNamespace(busId=f"00000000:0{gpu + 1}:00.0")


def nvmlDeviceGetMemoryInfo(gpu):
    _fail_if(f"mig-{gpu}", f"sizeless-{gpu}")
    return SimpleNamespace(total=TOTAL, free=TOTAL - sum(process.usedGpuMemory or 0 for process in _processes(gpu)))


def nvmlDeviceGetGraphicsRunningProcesses(gpu):
    _fail_if(f"mig-{gpu}", f"unlisted-{gpu}")
    return [process for process in _processes(gpu) if "graphics" in process.lists]


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [process for process in _processes(gpu) if "compute" in process.lists]


def nvmlDeviceGetMPSComputeRunningProcesses(gpu):
    if gpu:
        raise NVMLError("Not Supported")
    return [process for process in _processes(gpu) if "mps" in process.lists]
