"""A cgroup for each instance, where systemd has delegated one to the daemon. No other cgroup is touched."""

import contextlib
import logging
import os
import subprocess
import time
from pathlib import Path

logger = logging.getLogger(__name__)

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ASK_SECONDS = 30.0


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
        logger.warning("%s stays, because a process in it has not ended yet", self.path)


class Cgroups:
    """Without a `root`, instances get no cgroup, and polling alone measures and bounds them."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root

    @classmethod
    def take_delegated(cls) -> "Cgroups":
        """Takes this process's cgroup, if systemd itself says that it delegated it to this very process."""
        try:
            root = _delegated_folder()
            # A cgroup that hands a controller to its children may hold no process itself.
            (root / "daemon").mkdir(exist_ok=True)
            (root / "daemon/cgroup.procs").write_text("0")
            (root / "cgroup.subtree_control").write_text("+memory")
        except (OSError, subprocess.TimeoutExpired) as error:
            logger.info("memory limits are kept by polling: %s", error)
            return cls()
        logger.info("each instance gets a cgroup, under %s", root)
        return cls(root)

    def create(self, name: str, memory_limit: int | None) -> Cgroup | None:
        return Cgroup(self.root / name, memory_limit) if self.root else None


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
