"""Replays one env in a spare process, to learn in time what a load or a recycle would come to."""

from __future__ import annotations

import dataclasses
import math
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Callable, NamedTuple

from simd_client.core.env_state import Condition, Setback
from simd_client.core.journal import Entry, Journal
from simd_client.errors import InstanceLost, RemoteError, SimdError, SimdWarning
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.reasons import Reason
from simd_client.wire.simd_pb2 import Loss

if TYPE_CHECKING:
    from simd_client.core.session import Session

_RETRY_SECONDS = 10.0


class Outcome(NamedTuple):
    failure: str
    """Why it does not replay, if it does not."""
    left_out: list[str]


def replay(session: Session, journals: Sequence[list[Entry]], failure: Callable[[int], str]) -> None:
    """In a new session's instances. An env that fails then has a `loss`, whose text begins with `failure`."""
    for env, entries in zip(session.envs, journals):
        env.journal = Journal(True, entries)
        loss = Loss(reason=Reason.REFRESHED.value, message=failure(env.index))
        env.become(Condition.REPLAYING, Setback(loss))
    with session.lock:  # Any call has the journals run first.
        errors = session.run([Block.of(ops.GET, row, "render_mode") for row in session.rows]).errors
    # A restricted env refuses that call, and was restored all the same.
    for error in errors.values():
        if not isinstance(error, RemoteError):
            raise error


def try_in_a_spare_process(session: Session, row: int, entries: list[Entry]) -> Outcome | None:
    """None if no such process can be had now. It changes no file that exists."""
    if session.instances.borrowed:
        return None
    recipe = session.recipe.of(row)
    limits = {**recipe.limits, "wait": 0.0}
    spare = session.__class__(dataclasses.replace(recipe, limits=limits, earlier_files="leave", env_output="hide"), 1)
    spare.notices.is_silent = True
    try:
        spare.lease()
        replay(spare, [entries], lambda _: "")
    except InstanceLost as error:
        return Outcome(str(error).partition("\n")[0], [])
    except SimdError:
        return None
    finally:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SimdWarning)
            spare.close()
    env = spare.envs[0]
    return Outcome((env.loss.cause or env.loss.message).strip() if env.loss else "", env.left_out)


class Moves:
    """Whether a shared process may be recycled while some of its envs are in mid-episode, which takes a replay.

    Not until one whole episode has been replayed in a spare process, and never again once a replay has failed.
    """

    def __init__(self, session: Session) -> None:
        self._session: Session = weakref.proxy(session)
        self._next_try = 0.0

    def consider(self, row: int) -> None:
        """A worker asks, before it resets that env."""
        instances, journal = self._session.instances, self._session.envs[row].journal
        if instances.flags & ops.ASK_TO_MOVE and journal.is_whole and time.monotonic() >= self._next_try:
            outcome = try_in_a_spare_process(self._session, row, list(journal.entries))
            self._next_try = time.monotonic() + _RETRY_SECONDS
            if outcome and outcome.failure:
                self.forbid(outcome.failure)
            elif outcome:
                instances.flags &= ~ops.ASK_TO_MOVE

    def forbid(self, why: str) -> None:
        self._next_try = math.inf
        self._session.instances.flags |= ops.ASK_TO_MOVE
        if why:
            text = f"{why} So a process that envs share is recycled only when all of them are reset together."
            self._session.notices.hear("warning", text)
