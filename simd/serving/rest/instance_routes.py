"""Routes that start, show and end instances."""

import asyncio
import io
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image

from simd.errors import Conflict, NotFound, SpawnFailed
from simd.serving.rest import models
from simd.serving.rest.context import Context
from simd.serving.rest.leases import GrantedLease
from simd.serving.rest.problems import problems
from simd.supervision.policy.states import ENDED
from simd.supervision.spawn_request import SpawnRequest
from simd.supervision.trainers import Evaluation, identify
from simd.supervision.worker_group import WorkerGroup
from simd_client.daemons.address import socket_name
from simd_client.daemons.host import other_release
from simd_client.wire import link
from simd_client.wire.decoding import from_base64
from simd_client.wire.reasons import Reason

router = APIRouter(prefix="/v1", tags=["instances"], responses=problems(401))

_BY_ID = problems(404, 409, 422)
_WARNINGS: dict[int | str, dict[str, Any]] = {
    200: {"description": "An env's close() did not finish; `warnings` says why.", "content": {"application/json": {}}}
}
_PICTURE = {200: {"content": {"image/png": {}, "image/jpeg": {}}}, **_BY_ID}


async def _same_release(http: Request) -> None:
    """Ahead of the check of the fields, which another release's client would fail for no clear reason."""
    body = await http.json() if await http.body() else None
    if isinstance(body, dict) and body.get("link") not in (None, link.VERSION):
        raise SpawnFailed(other_release("this client"))


@router.post(
    "/instances",
    status_code=201,
    responses=problems(400, 403, 413, 422, 429, 503),
    dependencies=[Depends(_same_release)],
)
async def spawn(request: SpawnRequest, context: Context) -> models.Spawned:
    """Starts `count` instances, all or none, and answers once they are ready. Hanging up cancels it."""
    manager, connection = context.manager, context.connection
    timeout = manager.config.server.lease_timeout
    connection.watch_peer(timeout)
    peer = connection.client or ("", 0)
    trainer = identify(request.trainer, (request.owner or socket_name(peer)) if request.lease else None, peer[0])
    spawning: asyncio.Future[Any] = asyncio.create_task(manager.spawn(request, trainer))
    await asyncio.wait([spawning, connection.lost], return_when=asyncio.FIRST_COMPLETED)
    if not spawning.done():
        spawning.cancel()
        await asyncio.wait([spawning])
        raise Conflict("the client hung up")
    error = spawning.exception()
    if isinstance(error, SpawnFailed) and (raised := (error.exception or {}).get("for_the_trainer")):
        error.args, error.exception = (f"{request.env} could not start: {raised['message']}",), raised
    groups, lease = spawning.result(), None
    texts = [text for group in groups for text in group.descriptions] if request.lease else []
    distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    if request.lease:
        lease = _hold(groups, request, context)
    return models.Spawned(
        instances=context.show_all(groups),
        daemon=context.daemon,
        warnings=groups[0].spec.warnings,
        lease=models.LeaseInfo(timeout=timeout, heartbeat=not lease.is_direct) if lease else None,
        lease_id=lease.id if lease else None,
        descriptions=list(distinct),
        description_indices=[distinct[text] for text in texts],
    )


def _hold(groups: list[WorkerGroup], request: SpawnRequest, context: Context) -> GrantedLease:
    connection, timeout = context.connection, context.manager.config.server.lease_timeout
    client, server = connection.client or ("", 0), connection.server or ("", 0)
    direct = request.client_socket in ("", socket_name(client))
    lease = connection.lease = connection.lease or GrantedLease(timeout, direct, connection.hang_up)
    lease.groups += groups
    # Nothing can cut a direct connection on this host, so its end is its client's.
    if request.link and not (direct and (client[0] == server[0] or client[0].startswith("127."))):
        lease.allow_resuming(context.leases)
    lease.beat()
    if connection.lost.done():
        lease.end("was closed by its client")
    return lease


@router.put("/lease", status_code=204, response_class=Response, responses=problems(409))
async def heartbeat(context: Context) -> None:
    """Keeps this connection's lease alive."""
    if not context.connection.lease:
        raise Conflict("this connection holds no lease; a proxy on the way must keep each client on one connection")
    context.connection.lease.beat()


@router.put("/leases/{id}", status_code=204, response_class=Response, responses=_BY_ID)
async def resume(id: str, context: Context) -> None:
    """Has this connection hold a lease whose own was cut."""
    connection, lease = context.connection, context.leases.get(id)
    if lease is None:
        raise NotFound("no lease has that id; it may have lapsed")
    if connection.lease:
        raise Conflict("this connection holds a lease already")
    connection.lease = lease
    connection.watch_peer(lease.timeout)
    lease.move_to(connection.hang_up)


@router.delete("/lease", status_code=204, response_class=Response, responses={**_WARNINGS, **problems(422)})
async def release(context: Context, wait: bool = True) -> Response:
    """Ends this connection's leased instances, and with `wait` answers once they are gone."""
    lease, context.connection.lease = context.connection.lease, None
    groups = lease.end("was closed by its client") if lease else []
    if groups and wait:
        await asyncio.wait([group.task for group in groups])
    faults = {group: group.last_exit.close_fault for group in groups if group.last_exit and group.last_exit.close_fault}
    kept = [text for group in groups if group.last_exit for text in group.last_exit.kept_files]
    if not (faults or kept):
        return Response(status_code=204)
    types = min((fault.types for fault in faults.values()), default=())  # Empty if any process had to be killed.
    texts = [f"{group}: {fault.detail}" for group, fault in faults.items()]
    return JSONResponse({"warnings": texts, "types": types, "kept_files": kept})


@router.get("/instances", responses=problems(422))
async def list_instances(context: Context, all: bool = False, history: bool = False) -> models.InstanceList:
    """The live instances, and with `all` the recently ended ones too."""
    manager = context.manager
    instances = [*manager.live.values(), *(manager.ended.values() if all else ())]
    return models.InstanceList(instances=[context.show(instance, history, exits=False) for instance in instances])


@router.get("/instances/{id}", responses=_BY_ID)
async def get_instance(id: str, context: Context, history: bool = False) -> models.InstanceInfo:
    """Here and below, a unique prefix of the id will do."""
    return context.show(context.manager.find(id), history)


@router.delete("/instances/{id}", responses=_BY_ID)
async def kill(id: str, context: Context) -> models.InstanceInfo:
    """Ends the instance and any that share its process, and answers once nothing of them is left."""
    instance = context.manager.find(id)
    await context.manager.stop([instance.group], Reason.KILLED, "was killed by an operator")
    return context.show(instance)


@router.delete("/trainers/{id}", responses=problems(404, 422))
async def kill_trainer(id: str, context: Context) -> models.InstanceList:
    """Ends all the live instances of the trainer with this whole id, and answers once nothing of them is left."""
    groups = context.manager.groups_of(id)
    summary = "was killed by an operator, with all of its trainer's"
    await context.manager.stop(groups, Reason.KILLED, summary, kills_all=True)
    return models.InstanceList(instances=context.show_all(groups))


@router.put("/evaluations", status_code=204, response_class=Response, responses=problems(400, 413, 422))
async def note_evaluations(by_instance: dict[str, Evaluation], context: Context) -> None:
    """Says, by whole instance id, how far each one's evaluation is. Ids that are not live are passed over."""
    for id in by_instance.keys() & context.manager.live.keys():
        context.manager.live[id].group.evaluation = by_instance[id]


@router.post("/instances/{id}/restart", responses=_BY_ID)
async def restart(id: str, context: Context) -> models.InstanceInfo:
    """Replaces the process, and answers once the new one is ready."""
    instance = context.manager.find(id)
    await instance.group.restart()
    await context.manager.measure([instance.group])
    return context.show(instance)


@router.get("/instances/{id}/logs", responses=_BY_ID)
async def logs(id: str, context: Context, offset: Annotated[int, Query(ge=0)] = 0) -> models.LogText:
    """What its processes printed. To follow it, pass each answer's `next_offset` as the next `offset`."""
    log = context.manager.find(id).group.log
    return models.LogText(text=log.text(offset), next_offset=log.end)


@router.get("/instances/{id}/description", responses=_BY_ID)
async def description(id: str, context: Context) -> models.DescriptionInfo:
    """What a client needs in order to attach."""
    instance = context.manager.find(id)
    group = instance.group
    if group.state in ENDED or not group.descriptions:
        raise Conflict(f"{instance} is {group.state.value}")
    request = group.spec.request
    if request.code:
        raise Conflict(f"{instance} runs a callable, which only the program that sent it can use")
    return models.DescriptionInfo(
        id=instance.id,
        env=request.env,
        kwargs=request.kwargs,
        packed_kwargs=request.packed_kwargs,
        description=group.descriptions[instance.place],
        daemon=context.daemon,
    )


@router.get("/instances/{id}/frame", response_class=Response, responses=_PICTURE)
async def frame(id: str, context: Context, format: Literal["png", "jpeg"] = "png") -> Response:
    """Its current picture. Looking never changes a run."""
    frame = await context.manager.find(id).frame()
    return Response(await asyncio.to_thread(_encode, frame, format), media_type=f"image/{format}")


def _encode(frame: str, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(from_base64(frame)).save(file, format, compress_level=1, quality=90)
    return file.getvalue()
