"""The daemon's own log, for a terminal or for systemd's journal."""

import faulthandler
import logging
import os
import sys
import syslog

from simd.host.logs import excerpt

_MOST_CHARACTERS = 20_000
_PRIORITIES = {
    logging.DEBUG: syslog.LOG_DEBUG,
    logging.INFO: syslog.LOG_INFO,
    logging.WARNING: syslog.LOG_WARNING,
}


class _Formatter(logging.Formatter):
    """Envs and clients choose some of the text, and it must neither steer a terminal nor pass for another entry."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(excerpt(super().format(record), _MOST_CHARACTERS).splitlines())


class _JournalFormatter(_Formatter):
    """The journal adds the time, and reads a priority from the start of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _PRIORITIES.get(record.levelno, syslog.LOG_ERR)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def _stderr_is_the_journal() -> bool:
    # The variable is inherited even by processes whose output goes elsewhere.
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def start_logging(verbose: bool) -> None:
    handler = logging.StreamHandler()
    if _stderr_is_the_journal():
        handler.setFormatter(_JournalFormatter())
        faulthandler.enable()  # The watchdog sends SIGABRT, and the stacks then show where the daemon hung.
    else:
        handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("simd").setLevel(logging.DEBUG if verbose else logging.INFO)
