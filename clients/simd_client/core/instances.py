"""The instances that a client holds, and the transport that reaches them."""

from __future__ import annotations

import contextlib
import functools
import secrets
import sys
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from simd_client.core.description import Description
from simd_client.core.slots import Slot
from simd_client.daemons.host import Host
from simd_client.errors import DaemonUnavailable, SpawnFailed
from simd_client.placement.lease import Lease, close_all
from simd_client.placement.placer import Placer, placer_for
from simd_client.recipe import Recipe
from simd_client.transport.calls import Carrier

if TYPE_CHECKING:
    from simd_client.transport.grpc import Streams

_CLOSE_SECONDS = 4.0
_DAEMON_RESTART_SECONDS = 30.0

# What a child inherited and must never finalize: gRPC's objects take locks that the fork may have frozen.
_inherited: list[object] = []


class Holdings:
    def __init__(self, recipe: Recipe, slots: list[Slot]) -> None:
        self._recipe, self._slots = recipe, slots
        self._owner = secrets.token_hex(16)
        self._placer: Placer | None = None
        self._leases: list[Lease] = []
        self._first: tuple[str, str] | None = None
        self._carrier: Carrier | None = None
        self._streams: Streams | None = None
        self.transport: str | None = None

    def fill(self, slots: Sequence[Slot]) -> Description:
        """Leases an instance for each of `slots`."""
        self._placer = self._placer or placer_for(self._recipe, len(self._slots))
        if self._recipe.transport == "local" and not self._placer.single_host:
            raise ValueError('transport="local" needs a single daemon; several hosts, and Ray, use gRPC')
        self._release_unused()
        leases = self._place(self._placer, len(slots))
        self._leases += leases
        try:
            description = self._describe(leases)
        except SpawnFailed:
            self._release_unused()
            raise
        homes = [(lease, instance_id) for lease in leases for instance_id in lease.instance_ids]
        for slot, (lease, instance_id) in zip(slots, homes):
            slot.lease, slot.host, slot.instance_id = lease, lease.host, instance_id
            slot.must_rewrite = bool(slot.written)
            lease.on_cut = functools.partial(_sever, weakref.ref(self), lease.host)
            if self._streams:
                self._streams.route(instance_id, lease.host)
        return description

    def _describe(self, leases: list[Lease]) -> Description:
        """Checks each lease's spaces against those of the first instance that this env ever had."""
        first_host, first = self._first or (str(leases[0].host.address), leases[0].descriptions[0])
        for lease in leases:
            try:
                description = Description.shared_by([first, *lease.descriptions], self._recipe.env)
            except SpawnFailed as error:
                if str(lease.host.address) == first_host:
                    raise
                raise SpawnFailed(f"the hosts {first_host} and {lease.host.address} disagree: {error}") from None
        self._first = first_host, first
        return description

    def _place(self, placer: Placer, count: int) -> list[Lease]:
        # A run that is meant to carry on gives a restarting daemon time to come back.
        patient = self._first and self._recipe.on_crash == "truncate"
        give_up = time.monotonic() + (_DAEMON_RESTART_SECONDS if patient else 0)
        while True:
            try:
                return placer.place(count, self._owner)
            except DaemonUnavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.5)

    def _release_unused(self) -> None:
        used = {slot.instance_id for slot in self._slots if slot.lease}
        for lease in self._leases:
            lease.instance_ids = [instance_id for instance_id in lease.instance_ids if instance_id in used]
            if not lease.instance_ids:
                lease.close()
        self._leases = [lease for lease in self._leases if lease.instance_ids]

    def carrier(self) -> Carrier:
        if self._carrier is None:
            self._carrier = self._connect_locally() or self._connect_by_grpc()
        return self._carrier

    def _connect_locally(self) -> Carrier | None:
        host = next(slot.host for slot in self._slots if slot.host)
        if self._recipe.transport == "grpc":
            return None
        try:
            if sys.platform != "linux" or (self._placer and not self._placer.single_host):
                raise DaemonUnavailable('transport="local" needs a single daemon, on this Linux host')
            from simd_client.transport.local import Hub

            hub = Hub(host.daemon["socket"], host.daemon["id"], host.token, self._owner)
        except DaemonUnavailable:
            if self._recipe.transport == "local":
                raise
            return None
        self.transport = "local"
        return hub

    def _connect_by_grpc(self) -> Carrier:
        from simd_client.transport.grpc import Streams

        self._streams = Streams(self._owner)
        for slot in self._slots:
            if slot.host and slot.instance_id:
                self._streams.route(slot.instance_id, slot.host)
        self.transport = "grpc"
        return self._streams

    @property
    def uses_grpc(self) -> bool:
        return self._streams is not None

    def disconnect(self) -> None:
        """Drops the transport and every reply on its way. The instances stay."""
        carrier, self._carrier, self._streams = self._carrier, None, None
        if carrier:
            carrier.close()

    def close(self, wait: bool) -> None:
        if sys.is_finalizing():
            # Other threads are frozen by now, perhaps with one of gRPC's locks. The exit itself ends the leases.
            return
        give_up = time.monotonic() + (_CLOSE_SECONDS if wait else 0)
        with contextlib.suppress(Exception):
            self.disconnect()
        leases, self._leases = self._leases, []
        close_all(leases, max(give_up - time.monotonic(), 0))
        placer, self._placer = self._placer, None
        if placer:
            placer.close(max(give_up - time.monotonic(), 0))

    def abandon(self) -> None:
        """In a forked child: lets go of everything, and ends nothing."""
        _inherited.append((self._streams, self._placer, self._leases))
        if self._carrier and not self._streams:
            self._carrier.close()
        self._carrier, self._streams, self._placer, self._leases = None, None, None, []


def _sever(reference: weakref.ref[Holdings], host: Host) -> None:
    """A daemon keeps a silent lease while its instances are attached, so a client that is cut off detaches."""
    carrier = getattr(reference(), "_carrier", None)
    if carrier:
        carrier.sever(host)
