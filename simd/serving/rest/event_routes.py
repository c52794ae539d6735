"""The route to the daemon's history."""

import itertools
from typing import Annotated

from fastapi import APIRouter, Query

from simd.serving.rest import models
from simd.serving.rest.context import Context
from simd.serving.rest.problems import problems

router = APIRouter(prefix="/v1", tags=["events"], responses=problems(401, 422))


@router.get("/events")
async def events(
    context: Context,
    limit: Annotated[int, Query(ge=1, le=10**6)] = 100,
    faults: Annotated[bool, Query(description="Only what went wrong.")] = False,
    instance: Annotated[str, Query(max_length=64, description="An id, or the start of one.")] = "",
    trainer: Annotated[str, Query(max_length=64, description="An id, or the start of one.")] = "",
) -> models.EventList:
    """Starts, exits, replays and refusals, newest first. They outlast their instances, and the daemon."""
    found = (
        event
        for event in context.manager.services.history.newest_first()
        if (event.fault or not faults)
        and event.trainer.id.startswith(trainer)
        and (not instance or any(id_.startswith(instance) for id_ in event.instances))
    )
    return models.EventList(events=list(itertools.islice(found, limit)))
