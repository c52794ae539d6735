"""Every route of the API."""

import asyncio
import io
import itertools
import sys
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from prometheus_client import generate_latest

from simd.errors import Conflict, NotFound, SpawnFailed
from simd.serving.rest import metrics, models, views
from simd.serving.rest.problems import problems
from simd.serving.rest.views import View
from simd.supervision.events import OPERATOR, Evaluation, Event, identify
from simd.supervision.policy import ENDED
from simd.supervision.spawn_request import SpawnRequest
from simd_client.daemons import tokens
from simd_client.daemons.address import is_loopback, socket_name
from simd_client.daemons.challenge import OPERATORS_CERTIFICATE, PLAIN_TEXT, claim_for
from simd_client.daemons.host import other_release
from simd_client.wire import link
from simd_client.wire.decoding import from_base64
from simd_client.wire.reasons import Reason

_host = APIRouter(tags=["host"])
_instances = APIRouter(prefix="/v1", tags=["instances"], responses=problems(401))
_events = APIRouter(prefix="/v1", tags=["events"], responses=problems(401))

_BY_ID = problems(404, 409, 422)
_WARNINGS: dict[int | str, dict[str, Any]] = {
    200: {"description": "An env's close() did not finish; `warnings` says why.", "content": {"application/json": {}}}
}
_PICTURE = {200: {"content": {"image/png": {}, "image/jpeg": {}}}, **_BY_ID}


async def _view(request: Request) -> View:
    return View(request)  # Given the class itself, FastAPI would call it on another thread.


_View = Annotated[View, Depends(_view)]


@_host.get("/healthz", response_model_exclude_none=True, openapi_extra={"security": []}, responses=problems(422))
async def health(view: _View, challenge: Annotated[str, Query(max_length=64)] = "") -> models.HealthInfo:
    """Needs no token. Given a `challenge`, it proves that it holds the token, and what it claims of the connection."""
    identity, client, server = view.identity, view.connection.peer, view.connection.own_end
    answer = models.HealthInfo(id=identity.id, link=link.VERSION)
    if challenge and client[0] and server[0]:
        if identity.tls and identity.tls.own_certificate:
            answer.claim = claim_for(identity.tls.own_certificate)
        elif identity.tls:
            answer.claim = OPERATORS_CERTIFICATE + socket_name(server)
        else:
            answer.claim = (PLAIN_TEXT if view.manager.config.server.tls is False else "") + socket_name(server)
        answer.proof = tokens.proof(identity.token, answer.claim, challenge)
        if identity.token_file and (client[0] == server[0] or is_loopback(client[0])):
            answer.token_file = str(identity.token_file)
    return answer


@_host.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}, **problems(401)})
async def scrape(view: _View) -> Response:
    """Metrics, in Prometheus's text format."""
    return Response(generate_latest(metrics.Metrics(view)), media_type=metrics.MEDIA_TYPE)


@_host.get("/v1/status", responses=problems(401))
async def status(view: _View) -> models.Status:
    """The host's budgets and GPUs."""
    return view.status()


@_host.get("/v1/envs", responses=problems(401))
async def envs(view: _View) -> models.EnvList:
    """What can be spawned."""
    import gymnasium  # Here, to shorten the daemon's start.

    config = view.manager.config
    fields = ("max_episode_steps", "reward_threshold", "nondeterministic")
    specs = () if config.restrict else gymnasium.registry.values()
    return models.EnvList(
        envs=[views.env_info(name, env) for name, env in config.envs.items()],
        gymnasium={spec.id: {name: getattr(spec, name) for name in fields} for spec in specs},
        python_prefix=None if config.restrict else sys.prefix,
    )


async def _same_release(http: Request) -> None:
    """Ahead of the check of the fields, which another release's client would fail for no clear reason."""
    body = await http.json() if await http.body() else None
    if isinstance(body, dict) and body.get("link") not in (None, link.VERSION):
        raise SpawnFailed(other_release("this client"))


@_instances.post(
    "/instances",
    status_code=201,
    responses=problems(400, 403, 413, 422, 429, 503),
    dependencies=[Depends(_same_release)],
)
async def spawn(request: SpawnRequest, view: _View) -> models.Spawned:
    """Starts `count` instances, all or none, and answers once they are ready. Hanging up cancels it."""
    manager, connection = view.manager, view.connection
    timeout = manager.config.server.lease_timeout
    connection.watch_peer(timeout)
    peer = connection.peer
    trainer = identify(request.trainer, (request.owner or socket_name(peer)) if request.lease else None, peer[0])
    spawning: asyncio.Future[Any] = asyncio.create_task(manager.spawn(request, trainer))
    await asyncio.wait([spawning, connection.lost], return_when=asyncio.FIRST_COMPLETED)
    if not spawning.done():
        spawning.cancel()
        await asyncio.wait([spawning])
        raise Conflict("the client hung up")
    error = spawning.exception()
    if isinstance(error, SpawnFailed) and (raised := (error.details.get("exception") or {}).get("for_the_trainer")):
        error.args, error.details["exception"] = (f"{request.env} could not start: {raised['message']}",), raised
    groups = spawning.result()
    texts = [text for group in groups for text in group.descriptions] if request.lease else []
    distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    lease = connection.hold(groups, request, timeout) if request.lease else None
    return models.Spawned(
        instances=view.instances(groups),
        daemon=view.daemon(),
        warnings=groups[0].spec.warnings,
        lease=models.LeaseInfo(timeout=timeout, heartbeat=not lease.is_direct) if lease else None,
        lease_id=lease.id if lease else None,
        descriptions=list(distinct),
        description_indices=[distinct[text] for text in texts],
    )


@_instances.put("/lease", status_code=204, response_class=Response, responses=problems(409))
async def heartbeat(view: _View) -> None:
    """Keeps this connection's lease alive."""
    if not view.connection.lease:
        raise Conflict("this connection holds no lease; a proxy on the way must keep each client on one connection")
    view.connection.lease.beat()


@_instances.put("/leases/{id}", status_code=204, response_class=Response, responses=_BY_ID)
async def resume(id: str, view: _View) -> None:
    """Has this connection hold a lease whose own was cut."""
    view.connection.resume(id)


@_instances.delete("/lease", status_code=204, response_class=Response, responses={**_WARNINGS, **problems(422)})
async def release(view: _View, wait: bool = True, kill: bool = False) -> Response:
    """Ends this connection's leased instances, and with `wait` answers once they are gone.

    With `kill`, a call that is under way does not get to finish.
    """
    lease, view.connection.lease = view.connection.lease, None
    groups = lease.end("was closed by its client", Reason.KILLED if kill else Reason.RELEASED) if lease else []
    if groups and wait:
        await asyncio.wait([group.task for group in groups])
    faults = {group: group.last_exit.close_fault for group in groups if group.last_exit and group.last_exit.close_fault}
    kept = [text for group in groups if group.last_exit for text in group.last_exit.kept_files]
    if not (faults or kept):
        return Response(status_code=204)
    types = min((fault.types for fault in faults.values()), default=())  # Empty if any process had to be killed.
    texts = [f"{group}: {fault.detail}" for group, fault in faults.items()]
    return JSONResponse({"warnings": texts, "types": types, "kept_files": kept})


@_instances.get("/instances", responses=problems(422))
async def list_instances(view: _View, all: bool = False, history: bool = False) -> models.InstanceList:
    """The live instances, and with `all` the recently ended ones too."""
    manager = view.manager
    instances = [*manager.live.values(), *(manager.ended.values() if all else ())]
    return models.InstanceList(instances=[view.instance(instance, history, exits=False) for instance in instances])


@_instances.get("/instances/{id}", responses=_BY_ID)
async def get_instance(id: str, view: _View, history: bool = False) -> models.InstanceInfo:
    """Here and below, a unique prefix of the id will do."""
    return view.instance(view.manager.find(id), history)


@_instances.delete("/instances/{id}", responses=_BY_ID)
async def kill(id: str, view: _View) -> models.InstanceInfo:
    """Ends the instance and any that share its process, and answers once nothing of them is left."""
    instance = view.manager.find(id)
    await view.manager.stop([instance.group], Reason.KILLED, "was killed by an operator")
    return view.instance(instance)


@_instances.delete("/trainers/{id}", responses=problems(404, 422))
async def kill_trainer(id: str, view: _View) -> models.InstanceList:
    """Ends all the live instances of the trainer with this whole id, and answers once nothing of them is left."""
    groups = [group for group in view.manager.groups if group.spec.trainer.id == id]
    if not groups:
        raise NotFound(f"no live instance has the trainer {id[:80]!r}; `simd ps` lists them")
    summary = "was killed by an operator, with all of its trainer's"
    await view.manager.stop(groups, Reason.KILLED, summary, kills_all=True)
    return models.InstanceList(instances=view.instances(groups))


@_instances.put("/evaluations", status_code=204, response_class=Response, responses=problems(400, 413, 422))
async def note_evaluations(by_instance: dict[str, Evaluation], view: _View) -> None:
    """Says, by whole instance id, how far each one's evaluation is. Ids that are not live are passed over."""
    for id in by_instance.keys() & view.manager.live.keys():
        view.manager.live[id].group.evaluation = by_instance[id]


@_instances.post("/instances/{id}/restart", responses=_BY_ID)
async def restart(id: str, view: _View) -> models.InstanceInfo:
    """Replaces the process, and answers once the new one is ready."""
    instance = view.manager.find(id)
    await instance.group.restart()
    await view.manager.measure([instance.group])
    return view.instance(instance)


@_instances.get("/instances/{id}/logs", responses=_BY_ID)
async def logs(id: str, view: _View, offset: Annotated[int, Query(ge=0)] = 0) -> models.LogText:
    """What its processes printed. To follow it, pass each answer's `next_offset` as the next `offset`."""
    log = view.manager.find(id).group.log
    return models.LogText(text=log.text(offset), next_offset=log.end)


@_instances.get("/instances/{id}/description", responses=_BY_ID)
async def description(id: str, view: _View) -> models.DescriptionInfo:
    """What a client needs in order to attach."""
    instance = view.manager.find(id)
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
        daemon=view.daemon(),
    )


@_instances.get("/instances/{id}/frame", response_class=Response, responses=_PICTURE)
async def frame(id: str, view: _View, format: Literal["png", "jpeg"] = "png") -> Response:
    """Its current picture. Looking never changes a run."""
    frame = await view.manager.find(id).frame()
    return Response(await asyncio.to_thread(_encode, frame, format), media_type=f"image/{format}")


def _encode(frame: str, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(from_base64(frame)).save(file, format, compress_level=1, quality=90)
    return file.getvalue()


@_events.get("/events", responses=problems(422))
async def events(
    view: _View,
    limit: Annotated[int, Query(ge=1, le=10**6)] = 100,
    faults: Annotated[bool, Query(description="Only what went wrong.")] = False,
    instance: Annotated[str, Query(max_length=64, description="An id, or the start of one.")] = "",
    trainer: Annotated[str, Query(max_length=64, description="An id, or the start of one.")] = "",
    failed_spawns: Annotated[bool, Query(description="False leaves out the spawns that failed.")] = True,
    search: Annotated[str, Query(max_length=200, description="Words that an event must all hold, in any case.")] = "",
) -> models.EventList:
    """Starts, exits, replays and refusals, newest first. They outlast their instances, and the daemon."""
    words = set(search.lower().split())
    found = (
        event
        for event in view.manager.services.history.newest_first()
        if (event.fault or not faults)
        and (failed_spawns or not event.failed_spawn)
        and event.trainer.id.startswith(trainer)
        and (not instance or any(id_.startswith(instance) for id_ in event.instances))
        and (not words or _holds(event, words))
    )
    return models.EventList(events=list(itertools.islice(found, limit)))


def _holds(event: Event, words: set[str]) -> bool:
    """In its fields, or in the words that the dashboard puts around them."""
    who = event.trainer
    trainer = "an operator" if who == OPERATOR else f"trainer {who.id}"
    parts = [event.kind, event.fault and "fault", event.signal, event.env, *event.instances, trainer, who.program]
    parts += [f"{who.user or ''}@{who.host or ''}", bool(who.pid) and f"pid {who.pid}", event.message, event.log_tail]
    text = " ".join(part for part in parts if part).lower()
    return all(word in text for word in words)


ROUTERS = (_host, _instances, _events)
