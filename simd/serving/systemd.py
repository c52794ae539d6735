"""Keeps systemd informed: readiness, a status line, reloads, and the watchdog."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from simd.config.models import Config
from simd.host.notify import Notifier
from simd.serving.reload import reload_config
from simd.supervision.manager import Manager
from simd_client.daemons.address import Address
from simd_client.text.units import format_size

_STATUS_SECONDS = 2.0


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
            self._config_is_stale = not reload_config(self._manager, read_config)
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
        parts = [instances, f"RAM {used} of {format_size(manager.ledger.budget)}", f"limits kept by {accounting}"]
        if self._config_is_stale:
            parts.append("the last reload failed")
        return f"{self._address}: {'; '.join(parts)}"
