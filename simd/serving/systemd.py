"""The daemon as a service: it reloads its config, and tells systemd its readiness, its status and that it lives."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping

from simd.config.models import Config
from simd.errors import SetupError
from simd.supervision.manager import Manager
from simd_client.daemons.address import Address
from simd_client.text import format_size

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 2.0
# The first sizes a semaphore that is in use, and raising the second would evict running instances.
_FIXED_RESOURCES = ("max_starting", "min_free")


class Notifier:
    """Sends datagrams of NAME=VALUE lines to the socket that NOTIFY_SOCKET names, if it names one."""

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


class Service:
    def __init__(self, notifier: Notifier, manager: Manager, address: Address) -> None:
        self._notifier, self._manager, self._address = notifier, manager, address
        self._config_is_stale = False

    def ready(self) -> None:
        self._notifier.send(READY=1, STATUS=self._status())

    def reload(self, read_config: Callable[[], Config]) -> None:
        """If the file is bad, nothing changes."""
        self._notifier.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        try:
            _apply(self._manager, read_config())
            self._config_is_stale = False
        except SetupError as error:
            logger.error("the reload failed, and the old config stays: %s", error)
            self._config_is_stale = True
        finally:
            self.ready()

    async def keep_reporting(self) -> None:
        """Runs on the event loop, so that the watchdog fires when the loop is stuck."""
        watchdog = self._notifier.watchdog_seconds
        while self._notifier.address:
            self._notifier.send(STATUS=self._status(), **({"WATCHDOG": 1} if watchdog else {}))
            await asyncio.sleep(min(watchdog / 3 or _STATUS_SECONDS, _STATUS_SECONDS))

    def _status(self) -> str:
        manager = self._manager
        instances = ", ".join(f"{count} {state}" for state, count in sorted(manager.states.items())) or "no instances"
        used = format_size(sum(group.usage.ram or 0 for group in manager.groups))
        budget = format_size(manager.budgets.budget)
        failure = "; the last reload failed" if self._config_is_stale else ""
        return f"{self._address}: {instances}; RAM {used} of {budget}; limits kept by {manager.accounting}{failure}"


def _apply(manager: Manager, new: Config) -> None:
    """Instances keep the settings that they began with."""
    old = manager.config
    resources = new.resources.model_copy(update={key: getattr(old.resources, key) for key in _FIXED_RESOURCES})
    manager.config = new.model_copy(update={"server": old.server, "resources": resources})
    manager.budgets.configure(resources)
    before, now = _settings(old), _settings(manager.config)
    changes = {
        "added": [key for key in now if key not in before],
        "changed": [key for key, value in now.items() if before.get(key, value) != value],
        "removed": [key for key in before if key not in now],
    }
    told = "; ".join(f"{verb} {', '.join(keys)}" for verb, keys in changes.items() if keys)
    logger.info("reloaded the config: %s", told or "nothing to apply")
    if waiting := [key for key, value in _settings(new).items() if now[key] != value]:
        logger.warning("these changes need a restart: %s", ", ".join(waiting))


def _settings(config: Config) -> dict[str, object]:
    """By the names that the log gives them."""
    tables = {"server": dict(config.server), "resources": dict(config.resources), "envs": config.envs}
    keys = {f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()}
    return {"restrict": config.restrict, "defaults": config.defaults, **keys}
