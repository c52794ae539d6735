"""The RAM and the cores that this process may use, within whatever limits a container or a service puts on it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The limit, the usage, and the statistic for cache that the kernel can take back, in cgroup v2 and v1.
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


class Memory(NamedTuple):
    total: int
    available: int


def read_memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder, is_v1 in own_cgroups(root, "memory"):
        limit_file, usage_file, cache_keys = _V1 if is_v1 else _V2
        with contextlib.suppress(OSError, ValueError):  # No such controller here, or the limit is "max".
            limit = int((folder / limit_file).read_text())
            if limit < machine.total:
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - sum(int(stats.get(key, 0)) for key in cache_keys)
                total, available = min(total, limit), min(available, limit - used)
    return Memory(total, max(available, 0))


def own_cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's cgroup and all above it, and whether each is v1. In a container, only the top may be visible."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield mount / level, bool(controllers)


def usable_cores(root: Path = Path("/")) -> int:
    """Its affinity, within whatever quota a container or a service puts on it."""
    cores = len(os.sched_getaffinity(0))
    for folder, is_v1 in own_cgroups(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):  # No such controller here, or the quota is "max".
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
