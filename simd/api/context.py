"""What a route has to work with."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from simd.api import models, views
from simd.api.connections import Connection
from simd.identity import Identity
from simd.instance import Instance
from simd.manager import Manager
from simd_client.address import join_host_port


@dataclass
class _Context:
    manager: Manager
    identity: Identity
    connection: Connection

    def show(self, instance: Instance, history: bool = False) -> models.InstanceInfo:
        # The address that this client reached says more than a bind address such as 0.0.0.0.
        host = self.connection.server[0] if self.connection.server else self.identity.host
        return views.instance_info(instance, self.manager, join_host_port(host, self.identity.grpc_port), history)

    @property
    def daemon(self) -> models.DaemonInfo:
        return views.daemon_info(self.identity, self.manager)


async def _context(request: Request) -> _Context:
    return _Context(request.app.state.manager, request.app.state.identity, request.state.connection)


Context = Annotated[_Context, Depends(_context)]


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI spec."""
    return {status: {"model": models.Problem} for status in statuses}
