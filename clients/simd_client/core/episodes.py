"""What the loss of its process does to an env's episode: nothing, a replay, or its end."""

from __future__ import annotations

from collections.abc import Sequence

from simd_client.core import saving
from simd_client.core.calls import Request
from simd_client.core.env_state import Condition, EnvState, Setback
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, select
from simd_client.wire.reasons import Episode, Reason
from simd_client.wire.simd_pb2 import Loss

_MOST_FAILED_REPLAYS = 5


def lose_episode(recipe: Recipe, env: EnvState, loss: Loss, begun: Request | None) -> None:
    """`begun` is the request that the process was running."""
    episode, journal = Reason(loss.reason).fate.episode, env.journal
    has_episode = env.condition in (Condition.READY, Condition.REPLAYING)
    deaths = begun.deaths.count(env.index) if begun else 0
    in_replay = begun is not None and begun.call.op == ops.RESTORE
    failed_replays = env.setback.failed_replays + bool(in_replay and deaths)
    if episode is Episode.UNTOUCHED and not (has_episode and env.observed and not journal.is_between_episodes):
        return
    if episode is Episode.LOST or not journal.is_whole or env.loss:
        give_up_episode(recipe, env, loss)
    elif begun and not in_replay and deaths > 1:
        why = "The same call has ended two processes, so it is not tried again."
        give_up_episode(recipe, env, loss, why, select(begun.blocks, {env.index}))
    elif failed_replays >= _MOST_FAILED_REPLAYS:
        give_up_episode(recipe, env, loss, f"{failed_replays} processes have ended while they replayed it.")
    elif has_episode:
        env.become(Condition.REPLAYING, Setback(env.setback.loss or loss, failed_replays=failed_replays))


def give_up_episode(
    recipe: Recipe, env: EnvState, loss: Loss, why: str = "", fatal: Sequence[Block] = (), difference: str = ""
) -> None:
    """`why` says why a replay did not save it, and `fatal` is a call that it could not get past."""
    own, report = Loss(), None
    own.CopyFrom(loss)
    if why:
        own.cause = f"{loss.cause or loss.message} {why}"
        own.message += f" {why} The error's `journal` can be saved to a file for `simd replay`."
        report = saving.crash_report(recipe, env, fatal)
    condition = Condition.NEEDS_RESET if env.condition is Condition.NEEDS_RESET else Condition.LOST_UNTOLD
    env.become(condition, Setback(own, env.setback.why_reset, difference, report))
    if not env.journal.is_between_episodes:
        env.journal.forget_episode()
