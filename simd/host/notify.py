"""systemd's notification protocol: a datagram of NAME=VALUE lines, to the socket that NOTIFY_SOCKET names."""

import logging
import os
import socket
from collections.abc import Mapping

logger = logging.getLogger(__name__)


class Notifier:
    """Does nothing unless `environ` names a socket."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self.address = "\0" + address[1:] if address.startswith("@") else address
        period, watched = environ.get("WATCHDOG_USEC", ""), environ.get("WATCHDOG_PID") or str(os.getpid())
        self.watchdog_seconds = int(period) / 1e6 if period.isdecimal() and watched == str(os.getpid()) else 0.0
        """Zero if this process is not being watched."""
        self._warned = False

    def send(self, **fields: object) -> None:
        if not self.address:
            return
        text = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.sendto(text.encode(errors="replace"), socket.MSG_DONTWAIT, self.address)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("cannot notify the service manager through NOTIFY_SOCKET: %s", error)
