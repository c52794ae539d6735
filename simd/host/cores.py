"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path

from simd.host.memory import own_cgroups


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
