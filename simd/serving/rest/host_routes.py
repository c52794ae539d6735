"""Routes about the daemon and its host."""

import ipaddress
import sys
from typing import Annotated

from fastapi import APIRouter, Query, Response

from simd.serving.rest import metrics, models, views
from simd.serving.rest.context import Context
from simd.serving.rest.problems import problems
from simd_client.daemons import tokens
from simd_client.daemons.address import socket_name

router = APIRouter(tags=["host"])


@router.get("/healthz", response_model_exclude_none=True, openapi_extra={"security": []}, responses=problems(422))
async def health(context: Context, challenge: Annotated[str, Query(max_length=64)] = "") -> models.HealthInfo:
    """Needs no token. Given a `challenge` from this host, it proves that it holds the token in `token_file`."""
    identity, client, server = context.identity, context.connection.client, context.connection.server
    answer = models.HealthInfo(id=identity.id)
    if challenge and identity.token_file and client and server:
        peer = ipaddress.ip_address(client[0].removeprefix("::ffff:"))
        if client[0] == server[0] or peer.is_loopback:
            answer.token_file = str(identity.token_file)
            answer.proof = tokens.proof(identity.token, socket_name(server), challenge)
    return answer


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}, **problems(401)})
async def scrape(context: Context) -> Response:
    """Metrics, in Prometheus's text format."""
    return Response(metrics.exposition(context.manager, context.identity), media_type=metrics.MEDIA_TYPE)


@router.get("/v1/status", responses=problems(401))
async def status(context: Context) -> models.Status:
    """The host's budgets and GPUs."""
    return views.status(context.identity, context.manager)


@router.get("/v1/envs", responses=problems(401))
async def envs(context: Context) -> models.EnvList:
    """What can be spawned."""
    import gymnasium  # Here, to shorten the daemon's start.

    config = context.manager.config
    fields = ("max_episode_steps", "reward_threshold", "nondeterministic")
    specs = () if config.restrict else gymnasium.registry.values()
    return models.EnvList(
        envs=[views.env_info(name, env) for name, env in config.envs.items()],
        gymnasium={spec.id: {name: getattr(spec, name) for name in fields} for spec in specs},
        python_prefix=None if config.restrict else sys.prefix,
    )
