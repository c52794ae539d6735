"""The route to the daemon's history."""

import itertools
from typing import Annotated

from fastapi import APIRouter, Query

from simd.serving.rest import models
from simd.serving.rest.context import Context
from simd.serving.rest.problems import problems
from simd.supervision.events import Event
from simd.supervision.trainers import OPERATOR

router = APIRouter(prefix="/v1", tags=["events"], responses=problems(401, 422))


@router.get("/events")
async def events(
    context: Context,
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
        for event in context.manager.services.history.newest_first()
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
