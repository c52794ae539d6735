"""Routes about the daemon and its host."""

import sys
from typing import Annotated

from fastapi import APIRouter, Query, Response

from simd.serving.rest import metrics, models, views
from simd.serving.rest.context import Context
from simd.serving.rest.problems import problems
from simd_client.daemons import tokens
from simd_client.daemons.address import is_loopback, socket_name
from simd_client.daemons.challenge import OPERATORS_CERTIFICATE, PLAIN_TEXT, claim_for
from simd_client.wire import link

router = APIRouter(tags=["host"])


@router.get("/healthz", response_model_exclude_none=True, openapi_extra={"security": []}, responses=problems(422))
async def health(context: Context, challenge: Annotated[str, Query(max_length=64)] = "") -> models.HealthInfo:
    """Needs no token. Given a `challenge`, it proves that it holds the token, and what it claims of the connection."""
    identity, client, server = context.identity, context.connection.client, context.connection.server
    answer = models.HealthInfo(id=identity.id, link=link.VERSION)
    if challenge and client and server:
        if identity.tls and identity.tls.own_certificate:
            answer.claim = claim_for(identity.tls.own_certificate)
        elif identity.tls:
            answer.claim = OPERATORS_CERTIFICATE + socket_name(server)
        else:
            answer.claim = (PLAIN_TEXT if context.manager.config.server.tls is False else "") + socket_name(server)
        answer.proof = tokens.proof(identity.token, answer.claim, challenge)
        if identity.token_file and (client[0] == server[0] or is_loopback(client[0])):
            answer.token_file = str(identity.token_file)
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
