"""What a route has to work with."""

import contextlib
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from simd.serving.identity import Identity
from simd.serving.rest import models, views
from simd.serving.rest.connections import Connection
from simd.supervision.instance import Instance
from simd.supervision.manager import Manager
from simd_client.daemons.address import Address, join_host_port


@dataclass
class _Context:
    manager: Manager
    identity: Identity
    connection: Connection
    host: str
    """As this client knows it. Behind a mapped port or a tunnel, the daemon's own idea of it is no use."""

    def show(self, instance: Instance, history: bool = False) -> models.InstanceInfo:
        return views.instance_info(instance, self.manager, join_host_port(self.host, self.identity.grpc_port), history)

    @property
    def daemon(self) -> models.DaemonInfo:
        return views.daemon_info(self.identity, self.manager)


async def _context(request: Request) -> _Context:
    daemon, connection = request.app.state, request.state.connection
    host = connection.server[0] if connection.server else daemon.identity.host
    with contextlib.suppress(ValueError):
        host = Address.parse(request.headers.get("host", "")).host
    return _Context(daemon.manager, daemon.identity, connection, host)


Context = Annotated[_Context, Depends(_context)]
