"""Routes that start, show and end instances."""

import asyncio
import io
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from PIL import Image

from simd.errors import Conflict
from simd.serving.rest import models
from simd.serving.rest.context import Context
from simd.serving.rest.problems import problems
from simd.supervision.policy.states import ENDED
from simd.supervision.spawn_request import SpawnRequest
from simd_client.daemons.address import socket_name
from simd_client.wire.packing import unpack

router = APIRouter(prefix="/v1", tags=["instances"], responses=problems(401))

_BY_ID = problems(404, 409, 422)
_PICTURE = {200: {"content": {"image/png": {}, "image/jpeg": {}}}, **_BY_ID}


@router.post("/instances", status_code=201, responses=problems(400, 403, 413, 422, 429, 503))
async def spawn(request: SpawnRequest, context: Context) -> models.Spawned:
    """Starts `count` instances, all or none, and answers once they are ready. Hanging up cancels it."""
    manager, connection = context.manager, context.connection
    timeout = manager.config.server.lease_timeout
    connection.watch_peer(timeout)
    spawning: asyncio.Future[Any] = asyncio.create_task(manager.spawn(request))
    await asyncio.wait([spawning, connection.lost], return_when=asyncio.FIRST_COMPLETED)
    if not spawning.done():
        spawning.cancel()
        await asyncio.wait([spawning])
        raise Conflict("the client hung up")
    instances, lease = spawning.result(), None
    if request.lease:
        connection.leased += instances
        direct = request.client_socket in ("", socket_name(connection.client or ("", 0)))
        lease = models.LeaseInfo(timeout=timeout, heartbeat=not direct)
        if connection.lost.done():
            await release(context)
        elif not direct:
            connection.expect_heartbeats(timeout)
    return models.Spawned(
        instances=[context.show(instance) for instance in instances],
        daemon=context.daemon,
        warnings=instances[0].blueprint.warnings,
        lease=lease,
        descriptions=list(dict.fromkeys(instance.description for instance in instances)) if lease else [],
    )


@router.put("/lease", status_code=204, response_class=Response, responses=problems(409))
async def heartbeat(context: Context) -> None:
    """Keeps this connection's lease alive."""
    if not context.connection.leased:
        raise Conflict("this connection holds no lease; a proxy on the way must keep each client on one connection")
    context.connection.beat()


@router.delete("/lease", status_code=204, response_class=Response)
async def release(context: Context) -> None:
    """Ends this connection's leased instances, and answers once they are gone."""
    leased, context.connection.leased = context.connection.leased, []
    await context.manager.stop(leased, "released", "was closed by its client")


@router.get("/instances", responses=problems(422))
async def list_instances(context: Context, all: bool = False, history: bool = False) -> models.InstanceList:
    """The live instances, and with `all` the recently ended ones too."""
    manager = context.manager
    instances = [*manager.live.values(), *(manager.ended.values() if all else ())]
    return models.InstanceList(instances=[context.show(instance, history) for instance in instances])


@router.get("/instances/{id}", responses=_BY_ID)
async def get_instance(id: str, context: Context, history: bool = False) -> models.InstanceInfo:
    """Here and below, a unique prefix of the id will do."""
    return context.show(context.manager.find(id), history)


@router.delete("/instances/{id}", responses=_BY_ID)
async def kill(id: str, context: Context) -> models.InstanceInfo:
    """Ends the instance, and answers once nothing of it is left."""
    instance = context.manager.find(id)
    await context.manager.stop([instance], "killed", "was killed by an operator")
    return context.show(instance)


@router.post("/instances/{id}/restart", responses=_BY_ID)
async def restart(id: str, context: Context) -> models.InstanceInfo:
    """Replaces the process, and answers once the new one is ready."""
    instance = context.manager.find(id)
    await instance.restart()
    await context.manager.measure([instance])
    return context.show(instance)


@router.get("/instances/{id}/logs", responses=_BY_ID)
async def logs(id: str, context: Context, offset: Annotated[int, Query(ge=0)] = 0) -> models.LogText:
    """What its processes printed. To follow it, pass each answer's `next_offset` as the next `offset`."""
    log = context.manager.find(id).log
    return models.LogText(text=log.text(offset), next_offset=log.end)


@router.get("/instances/{id}/description", responses=_BY_ID)
async def description(id: str, context: Context) -> models.DescriptionInfo:
    """What a client needs in order to attach."""
    instance = context.manager.find(id)
    if instance.state in ENDED or not instance.description:
        raise Conflict(f"{instance} is {instance.state.value}")
    request = instance.blueprint.request
    return models.DescriptionInfo(
        id=instance.id,
        env=request.env,
        kwargs=request.kwargs,
        packed_kwargs=request.packed_kwargs,
        description=instance.description,
        daemon=context.daemon,
    )


@router.get("/instances/{id}/frame", response_class=Response, responses=_PICTURE)
async def frame(id: str, context: Context, format: Literal["png", "jpeg"] = "png") -> Response:
    """Its current picture. Looking never changes a run."""
    packed = await context.manager.find(id).frame()
    return Response(await asyncio.to_thread(_encode, packed, format), media_type=f"image/{format}")


def _encode(packed: str, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(unpack(packed)).save(file, format, compress_level=1, quality=90)
    return file.getvalue()
