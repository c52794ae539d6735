"""What the loss of its process does to an env's episode: nothing, a replay, or its end."""

from __future__ import annotations

from collections.abc import Sequence

from simd_client.core import saving
from simd_client.core.calls import Request
from simd_client.core.env_state import Condition, EnvState, Plan, Problem
from simd_client.core.journal import Route
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, select
from simd_client.wire.reasons import EpisodeOutcome, Reason
from simd_client.wire.simd_pb2 import Loss

_MOST_FAILED_REPLAYS = 5
# The history would build up again the very leak that these got rid of.
_AGAINST_LEAKS = (Reason.RECYCLED, Reason.MEMORY_LIMIT, Reason.VRAM_LIMIT)


def lose_episode(recipe: Recipe, env: EnvState, loss: Loss, begun: Request | None) -> None:
    """`begun` is the request that the process was running."""
    episode, journal = Reason(loss.reason).consequences.episode, env.journal
    has_episode = env.condition in (Condition.READY, Condition.REPLAYING)
    deaths = begun.deaths.count(env.index) if begun else 0
    in_replay = begun is not None and begun.call.op == ops.RESTORE
    failed_replays = env.problem.failed_replays + bool(in_replay and deaths)
    if episode is EpisodeOutcome.UNTOUCHED and not (has_episode and env.observed and not journal.is_between_episodes):
        return
    if failed_replays >= _MOST_FAILED_REPLAYS:
        give_up_episode(recipe, env, loss, f"{failed_replays} processes have ended while they replayed it.")
        journal.drop_state()
    elif episode is EpisodeOutcome.LOST or not has_episode or not (recipe.replays or env.problem.plan):
        give_up_episode(recipe, env, loss)
        env.become(env.condition, env.problem._replace(failed_replays=failed_replays))
    elif begun and not in_replay and deaths > 1:
        why = "The same call has ended two processes, so it is not tried again."
        give_up_episode(recipe, env, loss, why, select(begun.blocks, {env.index}))
    elif env.problem.plan:
        env.become(Condition.REPLAYING, env.problem._replace(failed_replays=failed_replays))
    else:
        begin_replay(recipe, env, loss)


def begin_replay(recipe: Recipe, env: EnvState, loss: Loss) -> None:
    drops_leaks = loss.reason in _AGAINST_LEAKS
    if routes := env.journal.routes(drops_leaks):
        env.become(Condition.REPLAYING, Problem(loss, plan=Plan(routes, drops_leaks)))
    else:
        give_up_episode(recipe, env, loss, f"It cannot be replayed: {env.journal.why_no_route}.")


def give_up_episode(
    recipe: Recipe,
    env: EnvState,
    loss: Loss,
    why: str = "",
    fatal: Sequence[Block] = (),
    difference: str = "",
    route: Route | None = None,
) -> None:
    """`why` says why a replay along `route` did not save it, and `fatal` is a call that it could not get past."""
    own, report = Loss(), None
    own.CopyFrom(loss)
    if why:
        own.cause = f"{loss.cause or loss.message} {why}"
        own.message += f" {why}"
        if route := route or next(iter(env.journal.routes()), None):
            own.message += " The error's `journal` can be saved to a file for `simd replay`."
            report = saving.crash_report(recipe, env, route, fatal)
    elif recipe.on_crash == "raise" and not Reason(loss.reason).consequences.is_final and env.observed:
        own.message += " Your writes and calls are repeated there, but all else that the env kept starts afresh."
    condition = Condition.NEEDS_RESET if env.condition is Condition.NEEDS_RESET else Condition.LOST_UNTOLD
    env.become(condition, Problem(own, env.problem.why_reset, difference, report))
    env.journal.episode_start = None
