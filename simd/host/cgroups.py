"""A cgroup for each instance, where systemd has delegated one to the daemon. No other cgroup is touched."""

import contextlib
import logging
import os
import time
from pathlib import Path

logger = logging.getLogger(__name__)

_MOUNT = Path("/sys/fs/cgroup")


class Cgroup:
    def __init__(self, path: Path, memory_limit: int | None) -> None:
        self.path = path
        path.mkdir()
        (path / "memory.oom.group").write_text("1")
        if memory_limit is not None:
            (path / "memory.max").write_text(str(memory_limit))
            with contextlib.suppress(OSError):  # The kernel has no swap accounting.
                (path / "memory.swap.max").write_text("0")

    def _fields(self, name: str) -> dict[str, int]:
        with contextlib.suppress(OSError):
            return {key: int(value) for key, value in map(str.split, (self.path / name).read_text().splitlines())}
        return {}

    def ram(self) -> int | None:
        """What is charged to it, less the file cache that the kernel can take back."""
        stat = self._fields("memory.stat")
        with contextlib.suppress(OSError, KeyError):
            return int((self.path / "memory.current").read_text()) - stat["inactive_file"] - stat["active_file"]
        return None

    def oom_reason(self) -> str | None:
        """Why the kernel killed it, if it did."""
        events = self._fields("memory.events")
        return None if not events.get("oom_kill") else "memory_limit" if events.get("oom") else "host_memory"

    def remove(self) -> None:
        """Blocks briefly, if a process is still in it."""
        with contextlib.suppress(OSError):
            (self.path / "cgroup.kill").write_text("1")
        for _ in range(100):
            with contextlib.suppress(OSError):
                self.path.rmdir()
                return
            time.sleep(0.02)


class Cgroups:
    """Without a `root`, instances get no cgroup, and polling alone measures and bounds them."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root

    @classmethod
    def take_delegated(cls) -> "Cgroups":
        """Only for the main process of a unit with Delegate=yes."""
        try:
            own = next(line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line[:3] == "0::")
            root = _MOUNT / own.lstrip("/")
            if (root / "cgroup.procs").read_text().split() != [str(os.getpid())]:
                raise OSError("other processes share it")
            (root / "daemon").mkdir(exist_ok=True)
            (root / "daemon/cgroup.procs").write_text("0")
            (root / "cgroup.subtree_control").write_text("+memory")
        except (OSError, StopIteration) as error:
            logger.info("memory limits are kept by polling, since the cgroup cannot be used: %s", error)
            return cls()
        return cls(root)

    def create(self, name: str, memory_limit: int | None) -> Cgroup | None:
        return Cgroup(self.root / name, memory_limit) if self.root else None
