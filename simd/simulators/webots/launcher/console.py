"""Reads Webots' output for what it reports and then runs on with: a lost node, a dead controller, other errors."""

import re
from collections.abc import Callable

from simd.errors import SpawnFailed
from simd.host.logs import Log
from simd.host.process import Process
from simd_client.text import printable

_LONGEST_LINE = 1000
_MOST_LINES = 10
_LINE = re.compile(rb"^(?:ERROR: |WARNING: |ipc://).*", re.MULTILINE)
_CONTROLLER_ADVICE = "Its output is in the log. A Python controller runs in the env's `python`."
# What ends the instance: the sign, what it means, and the remedy.
_FATAL = (
    (r"Failed to load due to", "could not load the world", ""),
    (
        r"Error downloading EXTERNPROTO",
        "loaded the world without a PROTO",
        "Run `simd check` once with a network, as the daemon's user, or point the EXTERNPROTO at a local file.",
    ),
    (
        r"Skipped unknown '.*' node or PROTO|Skipped PROTO",
        "loaded the world without a node",
        "Declare it with EXTERNPROTO, or before R2022b put it in the project's protos folder, and check that the "
        "world is for this release.",
    ),
    (r"' controller (crashed|exited with status)", "lost another robot's controller", _CONTROLLER_ADVICE),
    (
        r"Could not find (the )?controller (file|directory)|: failed to start: ",
        "could not start another robot's controller",
        "Build it, or put it in the project's controllers folder.",
    ),
)


class Console(Log):
    """Takes the place of the process's own log, so that no flood of output can push a line past it."""

    def __init__(self, webots: Process, extern_robots: int, warn: Callable[[str], None]) -> None:
        super().__init__(64 * 1024)
        self._webots, self._extern_robots, self._warn = webots, extern_robots, warn
        self._unfinished = b""
        self._warned: set[str] = set()
        self._urls: set[str] = set()
        self._fault: str | None = None
        self._started = False
        webots.output.own = self

    def write(self, chunk: bytes) -> None:
        super().write(chunk)
        lines, _, rest = (self._unfinished + chunk).rpartition(b"\n")
        self._unfinished = rest[:_LONGEST_LINE]
        for line in _LINE.findall(lines):
            self._read(printable(line[:_LONGEST_LINE].decode(errors="replace")))
        if self._fault and self._started:
            self._webots.end(self._fault)

    def check(self) -> None:
        if self._fault:
            raise SpawnFailed(f"Webots {self._fault}")

    def start_ending_on_faults(self) -> None:
        self.check()
        self._started = True

    def _read(self, line: str) -> None:
        message = line.partition(": ")[2]
        for sign, meaning, remedy in _FATAL:
            if re.search(sign, line):
                self._fault = self._fault or f"{meaning}: {message} {remedy}".strip()
                return
        if line.startswith("ipc://"):
            self._urls.add(line)
            if len(self._urls) > self._extern_robots:  # One that a PROTO made, which the world file does not show.
                names = ", ".join(sorted(url.rpartition("/")[2] for url in self._urls)[:_MOST_LINES])
                self._warn_once(f"Webots waits for each synchronous extern robot, and has several: {names}.")
        elif line.startswith("ERROR: ") or "Cannot download" in line:
            self._warn_once(f"Webots reports: {message}")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_LINES:
            self._warned.add(text)
            self._warn(text)
