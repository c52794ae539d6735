"""The RAM and cores that cgroups leave the daemon, and a cgroup for each instance where systemd delegates one."""

import contextlib
import logging
import math
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

logger = logging.getLogger(__name__)

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ASK_SECONDS = 30.0


class Memory(NamedTuple):
    total: int
    available: int


def read_memory(root: Path = Path("/")) -> Memory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for folder, is_v1 in own_cgroups(root, "memory"):
        with contextlib.suppress(OSError, ValueError):  # No such controller here, or the limit is "max".
            limit = int((folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text())
            if limit < machine.total:
                total, available = min(total, limit), min(available, limit - _memory_in_use(folder, is_v1))
    return Memory(total, max(available, 0))


def _memory_in_use(folder: Path, is_v1: bool = False) -> int:
    """What is charged to a cgroup, less the file cache that the kernel can take back."""
    usage, prefix = ("memory.usage_in_bytes", "total_") if is_v1 else ("memory.current", "")
    stats = _fields(folder / "memory.stat")
    cache = stats.get(f"{prefix}inactive_file", 0) + stats.get(f"{prefix}active_file", 0)
    return int((folder / usage).read_text()) - cache


def _fields(file: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, file.read_text().splitlines())}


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


class Cgroup:
    def __init__(self, path: Path, memory_limit: int | None) -> None:
        self.path = path
        path.mkdir()
        (path / "memory.oom.group").write_text("1")
        if memory_limit is not None:
            (path / "memory.max").write_text(str(memory_limit))
            with contextlib.suppress(OSError):  # The kernel has no swap accounting.
                (path / "memory.swap.max").write_text("0")

    def ram(self) -> int | None:
        with contextlib.suppress(OSError):
            return _memory_in_use(self.path)
        return None

    def oom_reason(self) -> str | None:
        """Why the kernel killed it, if it did."""
        with contextlib.suppress(OSError):
            if (events := _fields(self.path / "memory.events")).get("oom_kill"):
                return "memory_limit" if events.get("oom") else "host_memory"
        return None

    def remove(self) -> None:
        """Blocks briefly, if a process is still in it."""
        with contextlib.suppress(OSError):
            (self.path / "cgroup.kill").write_text("1")
        for _ in range(100):
            with contextlib.suppress(OSError):
                self.path.rmdir()
                return
            time.sleep(0.02)
        logger.warning("%s stays, because a process in it has not ended yet", self.path)


def take_delegated() -> Path | None:
    """This process's cgroup, if systemd itself says that it delegated it to this very process. No other is touched."""
    try:
        root = _delegated_folder()
        # A cgroup that hands a controller to its children may hold no process itself.
        (root / "daemon").mkdir(exist_ok=True)
        (root / "daemon/cgroup.procs").write_text("0")
        (root / "cgroup.subtree_control").write_text("+memory")
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.info("memory limits are kept by polling: %s", error)
        return None
    logger.info("each instance gets a cgroup, under %s", root)
    return root


def _delegated_folder() -> Path:
    """Only reads. Raises OSError with the reason why there is none."""
    if not (_MOUNT / "cgroup.controllers").exists():
        raise OSError("this host does not use cgroup v2")
    own = _MEMBERSHIP.read_text().rpartition("0::")[2].strip()
    folder = _MOUNT / own.lstrip("/")
    if folder.suffix != ".service" or (folder / "cgroup.procs").read_text().split() != [str(os.getpid())]:
        raise OSError("the daemon is not the only process of a systemd service")
    # Write access proves nothing: root, and a user under their own manager, have it without delegation.
    wanted = {"Delegate": "yes", "MainPID": str(os.getpid()), "ControlGroup": own}
    manager = "--user" if "/user@" in own else "--system"
    command = ["systemctl", manager, "show", f"--property={','.join(wanted)}", "--", folder.name]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=_ASK_SECONDS)
    if answer.returncode:
        raise OSError(f"systemd could not be asked about {folder.name}: {answer.stderr.strip()}")
    if set(answer.stdout.splitlines()) != {f"{name}={value}" for name, value in wanted.items()}:
        raise OSError(f"{folder.name} does not delegate its cgroup to the daemon (Delegate=yes)")
    if "memory" not in (folder / "cgroup.controllers").read_text().split():
        raise OSError(f"the memory controller is not delegated to {folder.name}")
    return folder
