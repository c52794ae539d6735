"""What the instances of a private daemon leave behind."""

import contextlib
import time
from pathlib import Path

import psutil

from simd.diagnostics.findings import Finding
from simd.private import PrivateDaemon

_SHARED_MEMORY = Path("/dev/shm")
_PATIENCE_SECONDS = 5.0


class Leftovers:
    def __init__(self, daemon: PrivateDaemon) -> None:
        self._daemon, self._shared_before = daemon, set(_SHARED_MEMORY.glob("*"))
        self._processes: set[psutil.Process] = set()

    def note_processes(self) -> None:
        self._processes.update(psutil.Process(self._daemon.pid).children(recursive=True))

    def stop_the_daemon(self) -> Finding:
        """Its instances must have been closed."""
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (folders := list(self._daemon.log_file.parent.glob("scratch/*"))) and time.monotonic() < give_up:
            time.sleep(0.05)
        self.note_processes()
        self._daemon.close()
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while (running := self._running()) and time.monotonic() < give_up:
            time.sleep(0.05)
        if running or folders:
            return Finding("cleanup", "failed", f"left behind: {', '.join(map(str, [*running, *folders]))}")
        if shared := sorted(map(str, set(_SHARED_MEMORY.glob("*")) - self._shared_before)):
            return Finding("cleanup", "warning", f"new, from this env or another program: {', '.join(shared[:5])}")
        return Finding("cleanup", "ok", f"all {len(self._processes)} processes are gone, and their files")

    def _running(self) -> list[str]:
        running = []
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    running.append(f"{process.name()} (pid {process.pid})")
        return running
