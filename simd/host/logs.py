"""The daemon's log, and what its processes print. That is kept in bounded memory, so no flood can fill a disk."""

import asyncio
import contextlib
import faulthandler
import fcntl
import logging
import os
import sys
import syslog
from collections.abc import Callable

from simd_client.text import printable

LOG_BYTES = 256 * 1024
_PIPE_BYTES = 2**20
_PAUSE_SECONDS = 0.01
_PRIORITIES = {logging.DEBUG: syslog.LOG_DEBUG, logging.INFO: syslog.LOG_INFO, logging.WARNING: syslog.LOG_WARNING}


def excerpt(text: str, most: int = 20_000) -> str:
    """Printable, and without its middle if it has more than `most` characters."""
    return printable(text if len(text) <= most else f"{text[: most // 2 - 3]}...{text[-most // 2 :]}")


class Log:
    """The last `capacity` bytes. Offsets count from the first byte ever written."""

    def __init__(self, capacity: int = LOG_BYTES) -> None:
        self._capacity = capacity
        self._bytes = bytearray()
        self.end = 0

    def write(self, chunk: bytes) -> None:
        self.end += len(chunk)
        self._bytes += chunk[-self._capacity :]
        del self._bytes[: -self._capacity]

    def note(self, line: str) -> None:
        """Adds a line of simd's own."""
        at_line_start = not self._bytes or self._bytes.endswith(b"\n")
        self.write(b"\n" * (not at_line_start) + f"[simd] {line}\n".encode(errors="replace"))

    def shrink(self, capacity: int) -> None:
        self._capacity = capacity
        self._bytes = self._bytes[-capacity:]

    def text(self, offset: int = 0) -> str:
        skip = max(offset - (self.end - len(self._bytes)), 0)
        return printable(self._bytes[skip:].decode(errors="replace"))

    def tail(self, offset: int = 0, lines: int = 30) -> str:
        text = self.text(max(offset, self.end - 16384))
        # faulthandler ends with a list of every loaded extension, which would crowd out the rest.
        kept = [line[:400] for line in text.splitlines() if line.strip() and not line.startswith("Extension modules:")]
        return "\n".join(kept[-lines:])


class OutputPipe:
    """Drains one process's output into a log."""

    def __init__(self, log: Log, label: str = "") -> None:
        self._log, self._label = log, f"[{label}] ".encode() if label else b""
        self._fd, self.write_fd = os.pipe()
        os.set_blocking(self._fd, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self._on_readable)
        self._at_line_start = True
        self._resume: asyncio.TimerHandle | None = None
        self.own = Log(64 * 1024)
        """This process's output alone, without labels."""
        self.readers: list[Callable[[bytes], None]] = []

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._fd)
        size = self.drain()
        if size and size >= 32768:
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if size != 0:  # The pause keeps a process that prints a lot from taking over the event loop.
            self._resume = self._loop.call_later(_PAUSE_SECONDS, self._loop.add_reader, self._fd, self._on_readable)

    def drain(self) -> int | None:
        """The number of bytes read: 0 at the end, None if there is nothing just now."""
        try:
            chunk = os.read(self._fd, _PIPE_BYTES)
        except OSError:
            return None
        if chunk:
            self.own.write(chunk)
            self._log.write(self._labelled(chunk[-LOG_BYTES:]) if self._label else chunk)
            for read in self.readers:
                read(chunk)
        return len(chunk)

    def _labelled(self, chunk: bytes) -> bytes:
        text = self._label * self._at_line_start + chunk[:-1].replace(b"\n", b"\n" + self._label) + chunk[-1:]
        self._at_line_start = chunk.endswith(b"\n")
        return text

    def close(self) -> None:
        if self._fd >= 0:
            self.drain()
            if self._resume:
                self._resume.cancel()
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1


class _Formatter(logging.Formatter):
    """Envs and clients choose some of the text, and it must neither steer a terminal nor pass for another entry."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(excerpt(super().format(record)).splitlines())


class _JournalFormatter(_Formatter):
    """The journal adds the time, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, syslog.LOG_ERR)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def start_logging(verbose: bool) -> None:
    handler, stream = logging.StreamHandler(), os.fstat(sys.stderr.fileno())
    # The variable is inherited even by processes whose output goes elsewhere.
    if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
        handler.setFormatter(_JournalFormatter())
        faulthandler.enable()  # The watchdog sends SIGABRT, and the stacks then show where the daemon hung.
    else:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("simd").setLevel(logging.DEBUG if verbose else logging.INFO)
