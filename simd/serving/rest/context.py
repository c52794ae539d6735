"""What a route has to work with."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from simd.serving.identity import Identity
from simd.serving.rest import models, views
from simd.serving.rest.connections import ClientConnection
from simd.serving.rest.leases import GrantedLease
from simd.supervision.instance import Instance
from simd.supervision.manager import Manager
from simd.supervision.worker_group import WorkerGroup
from simd_client.daemons.address import Address, join_host_port

_leases: dict[str, GrantedLease] = {}


@dataclass
class _Context:
    manager: Manager
    identity: Identity
    connection: ClientConnection
    leases: dict[str, GrantedLease]
    """Those that can be taken up again."""
    host: str
    """As this client knows it. Behind a mapped port or a tunnel, the daemon's own idea of it is no use."""

    def show(self, instance: Instance, history: bool = False, exits: bool = True) -> models.InstanceInfo:
        endpoint = join_host_port(self.host, self.identity.grpc_port)
        return views.instance_info(instance, self.manager, endpoint, history, exits)

    def show_all(self, groups: Iterable[WorkerGroup]) -> list[models.InstanceInfo]:
        return [self.show(Instance(group, place), exits=False) for group in groups for place in range(len(group.ids))]

    @property
    def daemon(self) -> models.DaemonInfo:
        return views.daemon_info(self.identity, self.manager)


async def _context(request: Request) -> _Context:
    daemon, connection = request.app.state, request.state.connection
    host = connection.server[0] if connection.server else daemon.identity.host
    with contextlib.suppress(ValueError):
        host = Address.parse(request.headers.get("host", "")).host
    return _Context(daemon.manager, daemon.identity, connection, _leases, host)


Context = Annotated[_Context, Depends(_context)]
