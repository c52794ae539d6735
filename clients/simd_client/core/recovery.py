"""What becomes of a call when a process is lost, or when an env is not ready for it.

There are two ways in. `lose` takes a loss, and returns what is left of the worker's requests. `prepare` then decides
each of those rows, as it does for any later call: it is sent, sent as a reset, or failed.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from gymnasium.error import ResetNeeded

from simd_client.core import saving
from simd_client.core.calls import Call, Request, Worker, Workers, loss_note
from simd_client.core.env_state import Condition, EnvState, Plan, Problem
from simd_client.core.journal import Route
from simd_client.errors import SimdError, SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, select
from simd_client.wire.objects import Permission
from simd_client.wire.reasons import EpisodeOutcome, Reason, Restart
from simd_client.wire.simd_pb2 import Loss

# The daemon's restart budget usually ends a crash loop first.
_MOST_ATTEMPTS = 25
_MOST_FAILED_REPLAYS = 5
# The history would build up again the very leak that these got rid of.
_AGAINST_LEAKS = (Reason.RECYCLED, Reason.MEMORY_LIMIT, Reason.VRAM_LIMIT)


class Recovery:
    def __init__(self, recipe: Recipe, workers: Workers, recovers: bool) -> None:
        """Without `recovers`, each loss is the answer to a call, and the rest is up to the caller."""
        self._recipe, self._workers, self._envs, self._recovers = recipe, workers, workers.envs, recovers

    def require_reset(self, why: str) -> None:
        """Also forgets every request."""
        for worker in self._workers.by_id.values():
            worker.must_be_replaced, worker.restoration = worker.must_be_replaced or bool(worker.restoration), None
            worker.queue.clear()
        for env in self._envs:
            env.become(Condition.NEEDS_RESET, Problem(env.loss, why))
            env.journal.episode_start = None
            env.journal.forget_history(f"is incomplete, since {why}")
            if env.observed:
                env.observed.data = bytes(env.observed.data)

    def refuse_unready(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            for row in self._envs.unready.intersection(block.rows) if block.code in ops.NEED_AN_EPISODE else ():
                env = self._envs[row]
                if env.condition is Condition.NEEDS_RESET and (block.code != ops.RENDER or env.worker is None):
                    raise ResetNeeded(f"call reset() first: {env.problem.why_reset}")

    def prepare(self, request: Request) -> Request:
        """What can be sent of it. Envs that have no instance get one, and the other rows fail here."""
        envs, call, unready = self._envs, request.call, self._envs.unready
        unready -= {row for row in unready if envs[row].is_ready}
        doubtful = [block.only(row) for block in request.blocks for row in block.rows if row in unready]
        if not doubtful:
            return request
        prepared = [sendable for block in doubtful if (sendable := self._prepare_row(call, block))]
        self._replace_instances(call, [block for block in prepared if envs[block.rows[0]].worker is None])
        ready = select(request.blocks, {row for block in request.blocks for row in block.rows} - unready)
        return request.with_blocks(ready + [block for block in prepared if envs[block.rows[0]].worker])

    def _prepare_row(self, call: Call, block: Block) -> Block | None:
        """What to send for one row, or None if it has failed."""
        env, op = self._envs[block.rows[0]], block.code
        if env.untold:
            error, env.untold = env.untold, None
            call.fail(env, error)
            if op == ops.RESET:
                env.end_episode()
            return None
        if env.loss is None:
            return block
        if call.op != ops.RESET and self._is_final(env.loss) and (op in ops.NEED_AN_EPISODE or not env.worker):
            self._tell(call, env, op, env.loss)
            return None
        if ops.as_run(op, env.over) == ops.RESET:
            return self._reset_after_loss(env, env.loss, block if op == ops.RESET else Block(ops.RESET, block.rows))
        if op not in ops.NEED_AN_EPISODE:
            return block
        if not self._tell(call, env, op, env.loss):
            return None
        # A truncated episode ends like any other, so where resets come in the same step, one is due now.
        if op == ops.STEP_AND_RESET:
            return self._reset_after_loss(env, env.loss, Block(ops.RESET, block.rows))
        call.arrive(block.rows)
        return None

    def _is_final(self, loss: Loss) -> bool:
        """Nothing but the caller's own reset may undo it."""
        return loss.kills_all or not self._recovers

    def _reset_after_loss(self, env: EnvState, loss: Loss, reset: Block) -> Block:
        """From here on the run differs from one with no fault, so a loss that no call has raised is told now."""
        if not self._recovers:
            return reset
        arguments = reset.values(Permission(load=True))[0] or {}  # This program has just encoded them.
        if arguments.get("seed") is None:
            arguments["seed"] = env.next_seed()
        if "global_seeds" not in arguments:
            arguments["global_seeds"] = env.next_global_seeds(self._recipe.snapshot.seeds(())["seeds"])
        if env.condition is not Condition.LOST:
            env.become(Condition.LOST, env.problem)
            arguments["note"] = loss_note(loss)
            warnings.warn(loss.message, SimdWarning, stacklevel=2)
        return Block.of(ops.RESET, env.index, arguments, permission=env.permission)

    def _replace_instances(self, call: Call, blocks: list[Block]) -> None:
        """`blocks` are the rows that need one now. Others get theirs along with them, which is quicker."""
        if not blocks:
            return
        needed = {block.rows[0] for block in blocks}
        lacking = (env for env in self._envs if env.worker is None)
        try:
            self._workers.fill([env for env in lacking if env.index in needed or not (env.loss and env.loss.kills_all)])
        except SimdError as error:
            for block in blocks:
                self._fail_for_want_of_an_instance(call, block, error)

    def _fail_for_want_of_an_instance(self, call: Call, block: Block, error: SimdError) -> None:
        env = self._envs[block.rows[0]]
        lost_with = env.problem.loss if env.condition is Condition.REPLAYING else None
        if lost_with:
            give_up_episode(self._recipe, env, lost_with, f"It cannot be replayed: {error}")
        if lost_with and block.code in ops.NEED_AN_EPISODE:
            self._fail_row(call, block, lost_with)
            return
        call.fail(env, error)
        if block.code == ops.RESET:
            env.end_episode()

    def _tell(self, call: Call, env: EnvState, op: int, loss: Loss) -> bool:
        """Fails the row with the loss. Where the user asked for that, truncates its episode instead, and says so."""
        env.become(Condition.LOST, env.problem)
        may_truncate = self._recipe.truncates or loss.reason == Reason.RECYCLED  # A routine must not end a run.
        truncates = bool(may_truncate and op in ops.STEPPING and env.observed and not self._is_final(loss))
        if truncates:
            warnings.warn(f"{loss.message} The episode is truncated.", SimdWarning, stacklevel=2)
            call.stand_in(env, loss)
        else:
            call.lost(env, loss)
        if call.op in ops.OBSERVING:
            env.end_episode()
        return truncates

    def lose(self, worker: Worker, loss: Loss, results: list[Block]) -> list[Request]:
        """Takes the loss of a process, which left `results` of its last request. Returns what is to be sent again."""
        again = self._lose(worker, loss, results)
        if loss.reason == Reason.DAEMON_LOST:
            self._workers.borrowed = False  # An operator's instance went with the daemon.
            for other in list(self._workers.by_id.values()):
                if other is not worker and other.daemon_id == worker.daemon_id:
                    theirs = Loss(reason=loss.reason, message=loss.message, cause=loss.cause)
                    theirs.in_call = loss.in_call and bool(other.queue)
                    again += self._lose(other, theirs, [])
        return again

    def _lose(self, worker: Worker, loss: Loss, results: list[Block]) -> list[Request]:
        consequences, requests = Reason(loss.reason).consequences, worker.withdraw()
        is_irreplaceable = self._workers.borrowed and loss.reason != Reason.DAEMON_LOST
        is_hopeless = consequences.restart is Restart.NEVER or (consequences.is_final and is_irreplaceable)
        self._envs.unready.update(worker.rows)
        worker.must_be_replaced, worker.restoration = False, None
        if not consequences.is_final:
            worker.generation, worker.is_new = loss.generation + 1, True
        elif not is_hopeless:
            self._workers.dissolve(worker)
        begun = requests[0] if requests and loss.in_call else None
        if begun and not (consequences.orderly or consequences.is_final):
            begun.deaths += tuple(env.index for env in worker.envs if loss.running in ("", env.instance_id))
        for env in worker.envs:
            lose_episode(self._recipe, env, loss, begun)
        again = []
        for request in requests:
            if request.call.op != ops.RESTORE:  # The next process gets a restoration of its own.
                request.attempts += 1
                gives_up, blocks = is_hopeless or request.attempts >= _MOST_ATTEMPTS, []
                for block in self._unanswered(request, results if request is begun else []):
                    if not gives_up and self._may_go_on(request.call, block, loss, request is begun):
                        blocks.append(block)
                    else:
                        self._fail_row(request.call, block, loss)
                again.append(request.with_blocks(blocks))
        return again

    def _unanswered(self, request: Request, results: list[Block]) -> list[Block]:
        """What each row of `request` has yet to run, a block for each."""
        last = {row: block.code for block in results if block.code not in (ops.STATE, ops.NOTICE) for row in block.rows}
        blocks = []
        for block in request.blocks:
            for row in block.rows:
                if row not in last and ops.as_run(block.code, self._envs[row].over) != ops.RESET:
                    blocks.append(block.only(row))
                elif row not in last or (last[row] == ops.ENDED and block.code == ops.STEP_AND_RESET):
                    blocks.append(block.only(row) if block.code == ops.RESET else Block(ops.RESET, (row,)))
                else:
                    request.call.arrive([row])
        return blocks

    def _may_go_on(self, call: Call, block: Block, loss: Loss, was_begun: bool) -> bool:
        """Whether the row goes on to `prepare`. No call runs twice unless the user asked for that."""
        is_untouched = Reason(loss.reason).consequences.episode is EpisodeOutcome.UNTOUCHED
        if is_untouched or self._envs[block.rows[0]].loss is None:
            return True
        if self._is_final(loss):
            return self._recovers and call.op == ops.RESET and not was_begun
        if block.code in ops.NEED_AN_EPISODE or not was_begun:
            return True
        return block.code == ops.RESET and (self._recipe.truncates or loss.reason == Reason.DAEMON_LOST)

    def _fail_row(self, call: Call, block: Block, loss: Loss) -> None:
        env = self._envs[block.rows[0]]
        if env.loss is None:
            give_up_episode(self._recipe, env, loss)
        if self._tell(call, env, block.code, env.loss or loss):
            call.arrive(block.rows)


def lose_episode(recipe: Recipe, env: EnvState, loss: Loss, begun: Request | None) -> None:
    """`begun` is the request that the process was running."""
    episode, journal = Reason(loss.reason).consequences.episode, env.journal
    deaths = begun.deaths.count(env.index) if begun else 0
    in_replay = begun is not None and begun.call.op == ops.RESTORE
    failed_replays = env.problem.failed_replays + bool(in_replay and deaths)
    if episode is EpisodeOutcome.UNTOUCHED and not (
        env.has_episode and env.observed and not journal.is_between_episodes
    ):
        return
    if failed_replays >= _MOST_FAILED_REPLAYS:
        give_up_episode(recipe, env, loss, f"{failed_replays} processes have ended while they replayed it.")
        journal.drop_state()
    elif episode is EpisodeOutcome.LOST or not env.has_episode or not (recipe.replays or env.problem.plan):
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
        calls = "latest calls" if env.journal.without_the_episode().gaps else "calls"
        own.message += f" Your writes and {calls} are repeated there, but all else that the env kept starts afresh."
    condition = Condition.NEEDS_RESET if env.condition is Condition.NEEDS_RESET else Condition.LOST_UNTOLD
    env.become(condition, Problem(own, env.problem.why_reset, difference, report))
    env.journal.episode_start = None
