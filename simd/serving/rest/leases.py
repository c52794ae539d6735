"""Leases. Each is held by one connection, and its instances end with it unless its client comes back in time."""

import asyncio
import secrets
from collections.abc import Callable

from simd.supervision.policy.states import ENDED
from simd.supervision.worker_group import WorkerGroup
from simd_client.wire.reasons import Reason

_RECHECK_SECONDS = 0.25


class GrantedLease:
    def __init__(self, timeout: float, is_direct: bool, hang_up: Callable[[], None]) -> None:
        self.id: str | None = None
        """Set if the client may take it up again."""
        self.groups: list[WorkerGroup] = []
        self.timeout, self.is_direct = timeout, is_direct
        self._hang_up = hang_up
        self._timer: asyncio.TimerHandle | None = None
        self._register: dict[str, GrantedLease] = {}

    def allow_resuming(self, register: dict[str, "GrantedLease"]) -> None:
        self.id, self._register = self.id or secrets.token_hex(16), register
        register[self.id] = self

    def move_to(self, hang_up: Callable[[], None]) -> None:
        """Another connection holds it from now on."""
        hang_up_the_old, self._hang_up = self._hang_up, hang_up
        hang_up_the_old()
        self.beat()

    def is_held_by(self, hang_up: Callable[[], None]) -> bool:
        return self._hang_up == hang_up

    def beat(self) -> None:
        """Behind a proxy, whose kernel would answer for a client that is long gone, these must keep coming."""
        self._lapse_in(None if self.is_direct else self.timeout)

    def connection_lost(self, error: Exception | None) -> None:
        client_ended = self.is_direct and error is None
        if self.id is None or client_ended or isinstance(error, TimeoutError):
            self.end("was ended, because its client's connection ended")
        else:
            self._lapse_in(self.timeout)

    def end(self, summary: str) -> list[WorkerGroup]:
        self._lapse_in(None)
        self._register.pop(self.id or "", None)
        groups, self.groups, self.id = self.groups, [], None
        for group in groups:
            group.stop(Reason.RELEASED, summary)
        return groups

    def _lapse(self) -> None:
        # A client that holds the GIL sends no heartbeat, but gRPC's own threads keep its stream alive.
        if any(group.client and group.state not in ENDED for group in self.groups):
            self._lapse_in(_RECHECK_SECONDS)
        else:
            self.end("was ended, because its client's connection ended")
            self._hang_up()

    def _lapse_in(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._lapse)
