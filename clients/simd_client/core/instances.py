"""The instances that a session leases or borrows, and the transport that reaches their workers."""

from __future__ import annotations

import contextlib
import dataclasses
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

from simd_client.core.calls import Worker, Workers
from simd_client.core.description import Description
from simd_client.core.env_state import Envs, EnvState
from simd_client.daemons.host import Host
from simd_client.daemons.survey import absence
from simd_client.errors import (
    DaemonUnavailable,
    InstanceLost,
    RemoteError,
    SimdError,
    SimdWarning,
    SpawnFailed,
    from_exception,
)
from simd_client.making.recipe import Recipe
from simd_client.placement.lease import Lease, close_all
from simd_client.placement.placer import Placer, placer_for
from simd_client.transport import Transport
from simd_client.wire import columns, ops
from simd_client.wire.decoding import from_base64

if TYPE_CHECKING:
    from simd_client.transport.grpc import GrpcTransport

_CLOSE_SECONDS = 4.0
_DAEMON_RESTART_SECONDS = 30.0
_TO_REPLAY = ops.JOURNALING | ops.ASK_TO_MOVE

# What a child inherited and must never finalize: gRPC's objects take locks that the fork may have frozen.
_inherited: list[object] = []

# Gymnasium and SB3 define these as methods that only ask.
_QUERIES = ("action_masks", "get_wrapper_attr", "has_wrapper_attr")


class Instances(Workers):
    def __init__(self, recipe: Recipe, envs: Envs) -> None:
        if recipe.wire_compression == "lz4" and columns.lz4() is None:
            raise ImportError('wire_compression="lz4" needs lz4. Run: pip install lz4')
        super().__init__(envs, _TO_REPLAY * recipe.replays | ops.SHOW_OUTPUT * recipe.shows_output)
        self._recipe = recipe
        self.description: Description | None = None
        self.transport_name: str | None = None
        self._routes: dict[Worker, tuple[Host, float]] = {}
        """Each one's daemon, and how long that keeps it for a client that is cut off."""
        self._owner = secrets.token_hex(16)
        self._placers: dict[int, Placer] = {}
        """For each name or table, by its first row."""
        self._leases: list[Lease] = []
        self._first: tuple[str, str] | None = None
        self._transport: Transport | None = None
        self._grpc: GrpcTransport | None = None

    def fill(self, envs: Sequence[EnvState]) -> Description:
        """Leases an instance for each of `envs`."""
        if not self.by_id:
            self.disconnect()  # Its daemon may be gone, and the next may be reached another way.
        self._release_unused()
        held, wanted = len(self._leases), {env.index for env in envs}
        try:
            for recipe, rows in self._recipe.by_name(len(self.envs)):
                if lacking := [row for row in rows if row in wanted]:
                    self._leases += self._place(self._placer_for(recipe, rows), lacking)
            leases = sorted(self._leases[held:], key=lambda lease: lease.rows[0])
            takes_pickles = all(lease.takes_pickles for lease in self._leases)
            self.envs.permission = self.envs.permission._replace(load=takes_pickles)
            description = self.description = self._describe(leases)
            self.envs.episode_methods = {*_QUERIES, *description.metadata.get("simd_episode_methods", ())}
        except SimdError:
            self._release_unused()
            raise
        for lease in leases:
            for row, text in zip(lease.rows, lease.descriptions):
                self.envs[row].description = text
            waiting = (self.envs[row] for row in lease.rows)
            lease.on_cut = functools.partial(_sever, weakref.ref(self), lease.host)
            for ids, generation in lease.processes:
                self._add(list(itertools.islice(waiting, len(ids))), ids, generation, lease.host, lease.timeout)
        return description

    def _placer_for(self, recipe: Recipe, rows: Sequence[int]) -> Placer:
        placer = self._placers[rows[0]] = self._placers.get(rows[0]) or placer_for(recipe, len(rows))
        if recipe.transport == "local" and not placer.single_host:
            raise ValueError('transport="local" needs a single daemon; several hosts, and Ray, use gRPC')
        return placer

    def borrow(self, host: Host, instance_id: str) -> None:
        self.borrowed = True
        self._add(list(self.envs), [instance_id], 0, host, 0.0)

    def _add(self, envs: list[EnvState], ids: list[str], generation: int, host: Host, grace_seconds: float) -> None:
        worker = Worker(envs, ids, generation, host.daemon["id"], host.daemon["max_message_bytes"])
        self._routes[worker] = host, grace_seconds
        self.add(worker)
        if self._grpc:
            self._grpc.route(worker.id, worker.rows, host, grace_seconds)

    def dissolve(self, worker: Worker) -> None:
        super().dissolve(worker)
        del self._routes[worker]

    def _describe(self, leases: list[Lease]) -> Description:
        """Checks each lease's spaces against those of the first instance that this env ever had."""
        first_host, first = self._first or (str(leases[0].host.address), leases[0].descriptions[0])
        for lease in leases:
            try:
                description = Description.shared_by(
                    [first, *lease.descriptions], self._recipe.env, self._recipe.observation_mode, self.envs.permission
                )
            except SpawnFailed as error:
                if str(lease.host.address) == first_host:
                    raise
                raise SpawnFailed(f"the hosts {first_host} and {lease.host.address} disagree: {error}") from None
        self._first = first_host, first
        for text in {text for lease in leases for text in lease.descriptions} if self._recipe.code else ():
            self._recipe.note_specs(from_base64(text, self.envs.permission).get("specs_used"))
        return description

    def _place(self, placer: Placer, rows: Sequence[int]) -> list[Lease]:
        if self._first and placer.recipe.earlier_files == "overwrite":
            placer.recipe = dataclasses.replace(placer.recipe, earlier_files="keep")
        # A run that is meant to carry on gives a restarting daemon time to come back.
        patient = self._first and self._recipe.on_crash != "raise"
        give_up = time.monotonic() + (_DAEMON_RESTART_SECONDS if patient else 0)
        failed_starts = 0
        while True:
            try:
                return placer.place(rows, self._owner)
            except SpawnFailed as error:
                # The daemon takes it for a first start, but this env has run before.
                if not self._first or failed_starts >= error._retries:
                    raise
                time.sleep(min(0.1 * 2**failed_starts, 10.0))
                failed_starts += 1
            except DaemonUnavailable:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.5)

    def _release_unused(self) -> None:
        used = {env.instance_id for env in self.envs if env.worker}
        for lease in self._leases:
            lease.instance_ids = [instance_id for instance_id in lease.instance_ids if instance_id in used]
            if not lease.instance_ids:
                lease.close()
        self._leases = [lease for lease in self._leases if lease.instance_ids]

    def transport(self) -> Transport:
        if self._transport is None:
            self.flags &= _TO_REPLAY | ops.SHOW_OUTPUT
            self._transport = self._connect_locally() or self._connect_by_grpc()
        return self._transport

    def flush(self, eager: bool) -> None:
        if self._transport:
            self._transport.flush(eager)

    def _connect_locally(self) -> Transport | None:
        host = next(iter(self._routes.values()))[0]
        if self._recipe.transport == "grpc":
            return None
        try:
            if sys.platform != "linux" or not all(placer.single_host for placer in self._placers.values()):
                raise DaemonUnavailable('transport="local" needs a single daemon, on this Linux host')
            from simd_client.transport.local import LocalTransport

            transport = LocalTransport(host.daemon["socket"], host.daemon["id"], host.token, self._owner)
        except DaemonUnavailable:
            # gRPC tells a daemon that has gone from one that is merely elsewhere.
            if self._recipe.transport == "local" and not ((absent := absence(host)) and absent.is_final):
                raise
            return None
        self.transport_name = "local"
        spare_cores = len(os.sched_getaffinity(0)) - len(self.by_id)
        batch = self.description and self.description.batch
        transport.spins = spare_cores > 0 and not (batch and batch["has_threads"])
        self.flags |= ops.SPIN * (spare_cores >= 0)
        return transport

    def _connect_by_grpc(self) -> Transport:
        from simd_client.transport.grpc import GrpcTransport

        self._grpc, self.transport_name = GrpcTransport(self._owner), "grpc"
        for worker, route in self._routes.items():
            self._grpc.route(worker.id, worker.rows, *route)
        if columns.lz4():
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

    def close(self, wait: bool, kill: bool = False) -> None:
        if sys.is_finalizing():
            # Other threads are frozen by now, perhaps with one of gRPC's locks. The exit itself ends the leases.
            return
        patience = _CLOSE_SECONDS if wait else 0.0
        with contextlib.suppress(Exception):
            self.disconnect()
        leases, self._leases = self._leases, []
        for lease in leases:
            lease.kills = kill
        close_all(leases, patience)
        while self._placers:
            self._placers.popitem()[1].close(patience)
        answers = [lease.close_faults for lease in leases if lease.close_faults]
        for text in (text for answer in answers for text in answer["kept_files"]):
            warnings.warn(text, SimdWarning, stacklevel=2)
        if faults := [answer for answer in answers if answer["warnings"]]:
            message = "\n".join(text for one in faults for text in one["warnings"])
            types = min(one["types"] for one in faults)
            raise from_exception(RemoteError, types, message, "") if types else InstanceLost(message)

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
