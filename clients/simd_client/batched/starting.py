"""Leases a vector env's instances: one for each env or, for a batched simulator, one for each process."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from simd_client.batched.rows import BatchRows
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import OWN_MODE, AutoresetMode
from simd_client.core.rows import Rows
from simd_client.core.session import Session
from simd_client.errors import Batched
from simd_client.making.batch_plan import BatchPlan
from simd_client.making.recipe import Recipe

_MOST_INSTANCES = 4096


def lease(recipe: Recipe, count: int, mode: Any, preferred_mode: str | None = None) -> tuple[Session, Description]:
    """The session's recipe has a `batch` if it is one. Of a name only the daemon knows that, and tells by refusing."""
    Session.check_count(count)
    told = {**(recipe.table or {}), **recipe.limits}
    most = told.get("envs_per_process")
    if told.get("batched") is not True:
        with contextlib.suppress(Batched):
            if count > _MOST_INSTANCES and len(recipe.addresses) == 1 and not recipe.uses_ray:
                _leased(recipe, 1)[0].close()  # A request for so many is turned down before its name is looked up.
            return _leased(recipe, count)
    _refuse_what_no_batch_can(recipe)
    plan = BatchPlan(
        int(count), most if type(most) is int and most > 0 else int(count), mode and mode.value, preferred_mode
    )
    while True:
        try:
            return _leased(dataclasses.replace(recipe, batch=plan, prefer_rgb_array=False), len(plan.spans))
        except Batched as refusal:
            if not 0 < refusal.most < plan.most:
                raise
            plan = plan._replace(most=refusal.most)


def rows_for(session: Session, description: Description, mode: AutoresetMode | None, observation_space: Any) -> Rows:
    """`mode` is by default Gymnasium's, or a batched simulator's own."""
    if not session.recipe.batch:
        return Rows(session, len(session.rows), mode or OWN_MODE, (observation_space, description.action_space))
    rows = BatchRows(session, description)
    if mode not in (None, rows.mode):
        session.close()
        raise ValueError(
            f"{session.recipe.env} is batched, and resets its envs itself: its autoreset mode is "
            f'"{rows.mode.name.lower()}", and it lacks "{mode and mode.name.lower()}". Leave autoreset_mode out.'
        )
    return rows


def _leased(recipe: Recipe, count: int) -> tuple[Session, Description]:
    session = Session(recipe, count)
    return session, session.lease()


def _refuse_what_no_batch_can(recipe: Recipe) -> None:
    if recipe.replays:
        raise ValueError(
            f'{recipe.env} is batched, so it cannot have on_crash="{recipe.on_crash}": a simulator that steps all its '
            'envs at once cannot replay one of them. Use "truncate".'
        )
    if len(recipe.members) > 1:
        raise ValueError(
            f"{recipe.env} is batched, so one call builds all its envs, and it takes no list of envs or of kwargs"
        )
    if recipe.observation_mode != "same":
        raise ValueError(f"{recipe.env} is batched, so its envs have one space, and it takes no observation_mode")
