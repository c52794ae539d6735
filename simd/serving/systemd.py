"""The daemon as a service: it reloads its config, and tells systemd its readiness, its status and that it lives."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable

from simd.config.models import Config, Resources, Server
from simd.errors import SetupError
from simd.host.notify import Notifier
from simd.supervision.manager import Manager
from simd_client.daemons.address import Address
from simd_client.text.units import format_size

logger = logging.getLogger(__name__)

_STATUS_SECONDS = 2.0
# The first sizes a semaphore that is in use, and raising the second would shed running instances.
_FIXED_RESOURCES = ("max_starting", "min_free")


class Heartbeat:
    def __init__(self, notifier: Notifier, manager: Manager, address: Address) -> None:
        self._notifier, self._manager, self._address = notifier, manager, address
        self._config_is_stale = False

    def ready(self) -> None:
        self._notifier.send(READY=1, STATUS=self._status())

    def stopping(self) -> None:
        self._notifier.send(STOPPING=1, STATUS="Stopping")

    def reload(self, read_config: Callable[[], Config]) -> None:
        self._notifier.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        try:
            self._config_is_stale = not _reload_config(self._manager, read_config)
        finally:
            self.ready()

    async def beat(self) -> None:
        """Runs on the event loop, so that the watchdog goes hungry when the loop is stuck."""
        patience = self._notifier.watchdog_seconds
        while self._notifier.address:
            self._notifier.send(STATUS=self._status(), **({"WATCHDOG": 1} if patience else {}))
            await asyncio.sleep(min(patience / 3 or _STATUS_SECONDS, _STATUS_SECONDS))

    def _status(self) -> str:
        manager, live = self._manager, self._manager.live.values()
        states = sorted(Counter(instance.group.state.value for instance in live).items())
        instances = ", ".join(f"{count} {state}" for state, count in states) or "no instances"
        used = format_size(sum(group.usage.ram or 0 for group in manager.groups))
        accounting = "cgroup" if manager.services.cgroups.root else "polling"
        parts = [instances, f"RAM {used} of {format_size(manager.budgets.budget)}", f"limits kept by {accounting}"]
        if self._config_is_stale:
            parts.append("the last reload failed")
        return f"{self._address}: {'; '.join(parts)}"


def _reload_config(manager: Manager, read_config: Callable[[], Config]) -> bool:
    """Says whether the file was good. If not, nothing changes. Instances keep the settings that they began with."""
    try:
        new = read_config()
    except SetupError as error:
        logger.error("the reload failed, and the old config stays: %s", error)
        return False
    old = manager.config
    resources = new.resources.model_copy(update={key: getattr(old.resources, key) for key in _FIXED_RESOURCES})
    manager.config = new.model_copy(update={"server": old.server, "resources": resources})
    manager.budgets.configure(resources)
    logger.info("reloaded the config: %s", "; ".join(_changes(old, manager.config)) or "nothing to apply")
    waiting = [
        *_differing("server", old.server, new.server),
        *_differing("resources", resources, new.resources),
    ]
    if waiting:
        logger.warning("these changes need a restart: %s", ", ".join(waiting))
    return True


def _changes(old: Config, new: Config) -> list[str]:
    changed = [
        *(["restrict"] if old.restrict != new.restrict else []),
        *_differing("resources", old.resources, new.resources),
        *(["defaults"] if old.defaults != new.defaults else []),
        *(f"envs.{name}" for name, env in new.envs.items() if old.envs.get(name, env) != env),
    ]
    added = [f"envs.{name}" for name in new.envs if name not in old.envs]
    removed = [f"envs.{name}" for name in old.envs if name not in new.envs]
    groups = {"added": added, "changed": changed, "removed": removed}
    return [f"{verb} {', '.join(keys)}" for verb, keys in groups.items() if keys]


def _differing(section: str, old: Server | Resources, new: Server | Resources) -> list[str]:
    return [f"{section}.{key}" for key, value in new if getattr(old, key) != value]
