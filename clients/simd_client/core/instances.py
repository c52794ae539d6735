"""The instances that a session holds, the workers that they run in, and the transport that reaches those."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
import sys
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from simd_client.core.description import Description
from simd_client.core.env_state import EnvState, Worker
from simd_client.daemons.host import Host
from simd_client.daemons.presence import Presence, presence
from simd_client.errors import DaemonUnavailable, SimdError, SimdWarning, SpawnFailed
from simd_client.making.recipe import Recipe
from simd_client.placement.lease import Lease, close_all
from simd_client.placement.placer import Placer, placer_for
from simd_client.transport import Transport
from simd_client.wire import compression, objects, ops
from simd_client.wire.columns import Block, pack_label

if TYPE_CHECKING:
    from simd_client.transport.grpc import GrpcTransport

_CLOSE_SECONDS = 4.0
_DAEMON_RESTART_SECONDS = 30.0

# What a child inherited and must never finalize: gRPC's objects take locks that the fork may have frozen.
_inherited: list[object] = []

_Cut = tuple[Worker, bytes, slice]
"""Neighbouring rows of a block that go to one worker: their label, and where their data lies."""


class Instances:
    def __init__(self, recipe: Recipe, envs: list[EnvState], gate: objects.Gate | None) -> None:
        if recipe.wire_compression == "lz4" and compression.lz4() is None:
            raise ImportError('wire_compression="lz4" needs lz4. Run: pip install lz4')
        self._recipe, self._envs, self._gate = recipe, envs, gate
        self.workers: dict[str, Worker] = {}
        self.description: Description | None = None
        self.borrowed = False
        """The instance is an operator's, which this session neither owns nor replaces."""
        self.transport_name: str | None = None
        self.flags = ops.JOURNALING * recipe.replays | ops.SHOW_OUTPUT * recipe.shows_output
        """For each request."""
        self._owner = secrets.token_hex(16)
        self._placers: dict[str, Placer] = {}
        """By the name of the env."""
        self._leases: list[Lease] = []
        self._first: tuple[str, str] | None = None
        self._transport: Transport | None = None
        self._grpc: GrpcTransport | None = None
        self._last_cuts: tuple[object, list[_Cut]] = (None, [])

    def fill(self, envs: Sequence[EnvState]) -> Description:
        """Leases an instance for each of `envs`."""
        if not self.workers:
            self.disconnect()  # Its daemon may be gone, and the next may be reached another way.
        self._release_unused()
        held, wanted = len(self._leases), {env.index for env in envs}
        try:
            for recipe, rows in self._recipe.by_name(len(self._envs)):
                if lacking := [row for row in rows if row in wanted]:
                    self._leases += self._place(self._placer_for(recipe, len(rows)), lacking)
            leases = sorted(self._leases[held:], key=lambda lease: lease.rows[0])
            if self._gate:
                is_whole = all(lease.is_whole for lease in self._leases)
                self._gate.permit(objects.Permission(dump=self._recipe.is_callable, load=is_whole))
            description = self.description = self._describe(leases)
        except SimdError:
            self._release_unused()
            raise
        for lease in leases:
            for row, text in zip(lease.rows, lease.descriptions):
                self._envs[row].description = text
            waiting = (self._envs[row] for row in lease.rows)
            lease.on_cut = functools.partial(_sever, weakref.ref(self), lease.host)
            for ids, generation in lease.processes:
                self._add(Worker(list(itertools.islice(waiting, len(ids))), ids, generation, lease.host, lease))
        return description

    def _placer_for(self, recipe: Recipe, size: int) -> Placer:
        placer = self._placers[recipe.env] = self._placers.get(recipe.env) or placer_for(recipe, size)
        if recipe.transport == "local" and not placer.single_host:
            raise ValueError('transport="local" needs a single daemon; several hosts, and Ray, use gRPC')
        return placer

    def borrow(self, host: Host, instance_id: str) -> None:
        self.borrowed = True
        self._add(Worker(self._envs, [instance_id], 0, host, None))

    def _add(self, worker: Worker) -> None:
        self.workers[worker.id], self._last_cuts = worker, (None, [])
        if self._grpc:
            self._grpc.route(worker.id, worker.rows, worker.host, worker.lease.timeout if worker.lease else 0.0)

    def dissolve(self, worker: Worker) -> None:
        """Its instances are gone for good."""
        del self.workers[worker.id]
        for env in worker.envs:
            env.worker = None

    def neighbours(self, worker: Worker) -> list[Worker]:
        """The other workers of its daemon."""
        daemon_id = worker.host.daemon["id"]
        return [
            other for other in self.workers.values() if other is not worker and other.host.daemon["id"] == daemon_id
        ]

    @property
    def is_busy(self) -> bool:
        return any(worker.queue for worker in self.workers.values())

    def split(self, blocks: Sequence[Block]) -> dict[Worker, bytes]:
        """Each worker's rows, packed."""
        parts: dict[Worker, bytes] = {}
        more: dict[Worker, list[bytes]] = {}
        for block in blocks:
            data, form = block.data, (block.code, block.rows, block.layout)
            if form != self._last_cuts[0]:
                self._last_cuts = form, self._cuts(block)
            for worker, label, span in self._last_cuts[1]:
                if worker in parts:
                    more.setdefault(worker, []).append(label + data[span])
                else:
                    parts[worker] = label + data[span]
        for worker in more:
            parts[worker] += b"".join(more[worker])
        return parts

    def _cuts(self, block: Block) -> list[_Cut]:
        cuts, start, size = [], 0, len(block.data) // len(block.rows)
        for worker, run in itertools.groupby(block.rows, lambda row: self._envs[row].worker):
            assert worker
            rows = tuple(run)
            stop = start + size * len(rows)
            cuts.append((worker, pack_label(block.code, rows, block.layout, stop - start), slice(start, stop)))
            start = stop
        return cuts

    def timeout_for(self, op: int) -> float:
        """For a borrowed instance. A leased one was given its deadlines when it was spawned."""
        setting = "step_timeout" if op in ops.STEPPING else "reset_timeout"
        return float(self._recipe.limits.get(setting, 0.0))

    def _describe(self, leases: list[Lease]) -> Description:
        """Checks each lease's spaces against those of the first instance that this env ever had."""
        first_host, first = self._first or (str(leases[0].host.address), leases[0].descriptions[0])
        for lease in leases:
            try:
                description = Description.shared_by(
                    [first, *lease.descriptions], self._recipe.env, self._recipe.observation_mode
                )
            except SpawnFailed as error:
                if str(lease.host.address) == first_host:
                    raise
                raise SpawnFailed(f"the hosts {first_host} and {lease.host.address} disagree: {error}") from None
        self._first = first_host, first
        return description

    def _place(self, placer: Placer, rows: Sequence[int]) -> list[Lease]:
        # A run that is meant to carry on gives a restarting daemon time to come back.
        patient = self._first and self._recipe.on_crash != "raise"
        give_up = time.monotonic() + (_DAEMON_RESTART_SECONDS if patient else 0)
        while True:
            try:
                return placer.place(rows, self._owner)
            except DaemonUnavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.5)

    def _release_unused(self) -> None:
        used = {env.instance_id for env in self._envs if env.worker}
        for lease in self._leases:
            lease.instance_ids = [instance_id for instance_id in lease.instance_ids if instance_id in used]
            if not lease.instance_ids:
                lease.close()
        self._leases = [lease for lease in self._leases if lease.instance_ids]

    def transport(self) -> Transport:
        if self._transport is None:
            self.flags &= ops.JOURNALING | ops.SHOW_OUTPUT
            self._transport = self._connect_locally() or self._connect_by_grpc()
        return self._transport

    def flush(self, eager: bool) -> None:
        if self._transport:
            self._transport.flush(eager)

    def _connect_locally(self) -> Transport | None:
        host = next(iter(self.workers.values())).host
        if self._recipe.transport == "grpc":
            return None
        try:
            if sys.platform != "linux" or not all(placer.single_host for placer in self._placers.values()):
                raise DaemonUnavailable('transport="local" needs a single daemon, on this Linux host')
            from simd_client.transport.local import LocalTransport

            transport = LocalTransport(host.daemon["socket"], host.daemon["id"], host.token, self._owner)
        except DaemonUnavailable:
            # gRPC tells a daemon that has gone from one that is merely elsewhere.
            if self._recipe.transport == "local" and presence(host).state is not Presence.GONE:
                raise
            return None
        self.transport_name = "local"
        spare_cores = len(os.sched_getaffinity(0)) - len(self.workers)
        transport.lingers = spare_cores > 0
        self.flags |= ops.LINGER * (spare_cores >= 0)
        return transport

    def _connect_by_grpc(self) -> Transport:
        from simd_client.transport.grpc import GrpcTransport

        self._grpc, self.transport_name = GrpcTransport(self._owner), "grpc"
        for worker in list(self.workers.values()):
            self._add(worker)
        if compression.lz4():
            self.flags |= {"auto": ops.COMPRESS, "lz4": ops.ALWAYS_COMPRESS, "none": 0}[self._recipe.wire_compression]
        return self._grpc

    @property
    def uses_grpc(self) -> bool:
        return self._grpc is not None

    def disconnect(self) -> None:
        """Drops the transport and every reply on its way. The instances stay."""
        transport, self._transport, self._grpc = self._transport, None, None
        if transport:
            transport.close()

    def close(self, wait: bool) -> None:
        if sys.is_finalizing():
            # Other threads are frozen by now, perhaps with one of gRPC's locks. The exit itself ends the leases.
            return
        patience = _CLOSE_SECONDS if wait else 0.0
        with contextlib.suppress(Exception):
            self.disconnect()
        leases, self._leases = self._leases, []
        close_all(leases, patience)
        while self._placers:
            self._placers.popitem()[1].close(patience)
        for fault in (fault for lease in leases for fault in lease.close_faults):
            warnings.warn(fault, SimdWarning, stacklevel=2)

    def abandon(self) -> None:
        """In a forked child: lets go of everything, and ends nothing."""
        _inherited.append((self._grpc, self._placers, self._leases))
        if self._transport and not self._grpc:
            self._transport.close()
        self._transport, self._grpc, self._placers, self._leases = None, None, {}, []


def _sever(reference: weakref.ref[Instances], host: Host) -> None:
    """A daemon keeps a silent lease while its instances are attached, so a client that is cut off detaches."""
    transport = getattr(reference(), "_transport", None)
    if transport:
        transport.sever(host)
