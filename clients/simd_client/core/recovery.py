"""What becomes of envs and their calls when a process is lost: a replay, another try, a truncation or an error."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium.error import ResetNeeded

from simd_client.core import saving
from simd_client.core.calls import Call, Request, loss_error, loss_note, remote_error
from simd_client.core.env_state import EnvState, Worker
from simd_client.core.instances import Instances
from simd_client.core.journal import Entry, as_block
from simd_client.errors import InstanceLost, SimdError, SimdWarning
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block, select
from simd_client.wire.decoding import plan_for
from simd_client.wire.reasons import Episode, Reason, Sequel
from simd_client.wire.simd_pb2 import Loss

# The daemon's restart budget usually ends a crash loop first.
_MOST_ATTEMPTS = 25
_MOST_FAILED_REPLAYS = 5
_RESTORING_BYTES = 4 * 10**6


class Recovery:
    def __init__(self, recipe: Recipe, envs: list[EnvState], instances: Instances) -> None:
        self._recipe, self._envs, self._instances = recipe, envs, instances
        self.unfit_rows: set[int] = set()
        """The rows that may not be fit to take a call as it is."""
        self.interrupts = 0
        """How often the calls that were under way have been given up."""

    def require_reset(self, cause: str) -> None:
        for env in self._envs:
            env.unready, env.replaying = cause, None
            self.unfit_rows.add(env.index)
            if env.observed:
                env.journal.forget_episode()
                env.observed.data = bytes(env.observed.data)

    def give_up_calls(self) -> None:
        self.interrupts += 1
        for worker in self._instances.workers.values():
            worker.is_new |= any(request.call is None for request, _ in worker.queue)
            for request, _ in worker.queue:
                if call := request.call:
                    rows = request.among(worker.rows)
                    call.errors.update(
                        dict.fromkeys(rows, SimdError("the call was interrupted, and its result is lost"))
                    )
                    call.unanswered = 0
            worker.queue.clear()
        self.require_reset("a call was interrupted, and its result is lost")

    def refuse_unready(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            for row in self.unfit_rows.intersection(block.rows) if block.code in ops.NEED_AN_EPISODE else ():
                env = self._envs[row]
                if env.unready and (block.code != ops.RENDER or env.worker is None):
                    raise ResetNeeded(f"call reset() first: {env.unready}")

    def screen(self, call: Call, blocks: list[Block]) -> list[Block]:
        """What can be sent of `blocks`. Envs that have no instance get one, and the other rows fail here."""
        envs = self._envs
        self.unfit_rows = {
            row for row in self.unfit_rows if envs[row].loss or envs[row].unready or not envs[row].worker
        }
        fit = select(blocks, {row for block in blocks for row in block.rows} - self.unfit_rows)
        doubtful = [block.only(row) for block in blocks for row in block.rows if row in self.unfit_rows]
        doubtful = [mended for block in doubtful if (mended := self._mend(call, block))]
        if any(envs[block.rows[0]].worker is None for block in doubtful):
            try:
                self._instances.fill([env for env in envs if env.worker is None])
            except SimdError as error:
                for block in doubtful:
                    self._fail_for_want_of_an_instance(call, block, error)
        return fit + [block for block in doubtful if envs[block.rows[0]].worker]

    def _mend(self, call: Call, block: Block) -> Block | None:
        env, op = self._envs[block.rows[0]], block.code
        if env.loss is None:
            return block
        if op == ops.RESET:
            return _reset_after_loss(env, env.loss, block.values()[0] or {})
        if op not in ops.NEED_AN_EPISODE:
            return block
        if not (op in ops.AUTORESETTING and env.over):
            self.fail(call, env, op, loss_error(env.loss, env.instance_id, env.crash_report))
            # A truncated episode ends like any other, so where resets come in the same step, one is due now.
            if op != ops.STEP_AND_RESET or env.index in call.errors:
                return None
        return _reset_after_loss(env, env.loss, {})

    def _fail_for_want_of_an_instance(self, call: Call, block: Block, error: SimdError) -> None:
        env = self._envs[block.rows[0]]
        if env.worker is None:
            if cause := env.replaying:
                self._give_up_episode(env, cause, f"It cannot be replayed: {error}")
                if env.loss and block.code in ops.NEED_AN_EPISODE:
                    error = loss_error(env.loss, env.instance_id, env.crash_report)
            self.fail(call, env, block.code, error)

    def fail(self, call: Call, env: EnvState, op: int, error: Exception) -> None:
        """Gives the row an error, or a truncation in its place, and a result that keeps the others' batch whole."""
        loss = env.loss if isinstance(error, InstanceLost) else None
        env.loss_is_told |= bool(loss)
        if loss and op in ops.STEPPING and env.observed and self._recipe.truncates:
            warnings.warn(f"{loss.message} The episode is truncated.", SimdWarning, stacklevel=2)
        else:
            call.errors[env.index] = error
        if call.observes:
            env.over |= bool(loss) or op == ops.RESET
            if env.observed and not any(env.index in block.rows for block in call.results):
                result = (env.observation(), 0.0, False, bool(loss), {"simd": loss_note(loss)} if loss else {})
                call.results.append(Block.of(ops.ENDED if loss else ops.STEPPED, env.index, result))
                call.invented.append(env.index)
        if call.arrivals is not None and (env.index in call.errors or op != ops.STEP_AND_RESET):
            call.arrivals.append(env.index)

    def lose(self, worker: Worker, loss: Loss, results: list[Block]) -> list[Request]:
        """Takes the loss of a process, which left `results` of its last request. Returns what is to be sent again."""
        again = list(self._lose(worker, loss, results))
        if loss.reason == Reason.DAEMON_LOST:
            self._instances.borrowed = False  # An operator's instance went with the daemon.
            for other in self._instances.neighbours(worker):
                theirs = Loss(reason=loss.reason, message=loss.message, in_call=loss.in_call and bool(other.queue))
                again += self._lose(other, theirs, [])
        return again

    def _lose(self, worker: Worker, loss: Loss, results: list[Block]) -> Iterator[Request]:
        fate, requests = Reason(loss.reason).fate, worker.withdraw()
        if not fate.is_final:
            worker.generation, worker.is_new = loss.generation + 1, True
        is_hopeless = fate.sequel is Sequel.NOTHING or (
            fate.is_final and self._instances.borrowed and loss.reason != Reason.DAEMON_LOST
        )
        if fate.is_final and not is_hopeless:
            self._instances.dissolve(worker)
        begun = requests[0] if requests and loss.in_call else None
        if begun and not (fate.orderly or fate.is_final):
            begun.deaths += tuple(env.index for env in worker.envs if loss.running in ("", env.instance_id))
        for env in worker.envs:
            self._lose_episode(env, loss, begun, results)
        for request in requests:
            if call := request.call:
                call.unanswered -= 1
                request.attempts += 1
                blocks = self._remainder(request, call, results if request is begun else [])
                if is_hopeless or request.attempts >= _MOST_ATTEMPTS:
                    blocks = [block for block in blocks if self._fail_row(call, block, loss)]
                blocks = [block for block in blocks if self._may_repeat(call, block, loss, request is begun)]
                yield Request(call, blocks, request.attempts, request.deaths)

    def _lose_episode(self, env: EnvState, loss: Loss, begun: Request | None, results: list[Block]) -> None:
        self.unfit_rows.add(env.index)
        episode, journal = Reason(loss.reason).fate.episode, env.journal
        deaths = begun.deaths.count(env.index) if begun else 0
        env.failed_replays += bool(begun and begun.call is None and deaths)
        if episode is Episode.UNTOUCHED and (
            journal.is_between_episodes or not env.observed or env.unready or env.loss
        ):
            return
        if episode is Episode.LOST or not journal.is_whole or env.loss:
            self._give_up_episode(env, loss)
        elif begun and begun.call and deaths > 1:
            self._give_up_episode(env, loss, "The same call has ended two processes, so it is not tried again.", begun)
        elif env.failed_replays >= _MOST_FAILED_REPLAYS:
            self._give_up_episode(env, loss, f"{env.failed_replays} processes have ended while they replayed it.")
        else:
            env.replaying = env.replaying or loss

    def _give_up_episode(self, env: EnvState, loss: Loss, why: str = "", fatal: Request | None = None) -> None:
        env.loss, env.loss_is_told, env.replaying, env.failed_replays = Loss(), False, None, 0
        env.loss.CopyFrom(loss)
        if why:
            env.loss.message += f" {why} The error's `journal` can be saved to a file for `simd replay`."
            last = select(fatal.blocks, {env.index}) if fatal else []
            env.crash_report = saving.crash_report(self._recipe, env, last)
        if not env.journal.is_between_episodes:
            env.journal.forget_episode()
        self.unfit_rows.add(env.index)

    def _remainder(self, request: Request, call: Call, results: list[Block]) -> list[Block]:
        """The calls of `request` that have no result yet, a block for each."""
        answered = {
            row: block.code for block in results if block.code not in (ops.STATE, ops.NOTICE) for row in block.rows
        }
        blocks = []
        for block in request.blocks:
            for row in block.rows:
                status, over = answered.get(row), self._envs[row].over
                if (status == ops.ENDED and block.code == ops.STEP_AND_RESET) or (
                    status is None and over and block.code in ops.AUTORESETTING
                ):
                    blocks.append(Block(ops.RESET, (row,)))
                elif status is None:
                    blocks.append(block.only(row))
                elif call.arrivals is not None and row not in call.errors:
                    call.arrivals.append(row)
        return blocks

    def _may_repeat(self, call: Call, block: Block, loss: Loss, begun: bool) -> bool:
        env = self._envs[block.rows[0]]
        if env.loss is None or block.code in ops.NEED_AN_EPISODE:  # The latter fail when they are screened.
            return True
        if Reason(loss.reason).fate.episode is Episode.UNTOUCHED:
            return True
        if block.code != ops.RESET:
            return not begun or self._fail_row(call, block, env.loss)
        if begun and not self._recipe.truncates and loss.reason != Reason.DAEMON_LOST:
            return self._fail_row(call, block, env.loss)
        return True

    def _fail_row(self, call: Call, block: Block, loss: Loss) -> bool:
        env = self._envs[block.rows[0]]
        if env.loss is None:
            self._give_up_episode(env, loss)
        op = ops.STEP if block.code in ops.STEPPING else block.code  # No reset is to follow.
        self.fail(call, env, op, loss_error(loss, env.instance_id, env.crash_report))
        return False

    def restoration(self, worker: Worker) -> list[Request]:
        """The requests that run its envs' journals in a new process. Each is small enough to answer in one piece."""
        requests: list[Request] = []
        worker.is_new, size = False, 0
        most = min(_RESTORING_BYTES, worker.limit // 2)
        for env in worker.envs:
            episode = env.replaying is not None and not env.journal.is_between_episodes
            for entry in env.journal.to_restore(episode):
                weight = len(entry.layout) + len(entry.data) + 32
                # The size of a result that is not checked is not known, so such a call goes by itself.
                weight += len(entry.result_layout) + plan_for(entry.result_layout).size if entry.status else most
                if not requests or size + weight > most:
                    requests.append(Request(None, []))
                    size = 0
                requests[-1].blocks.append(as_block(entry, env.index))
                requests[-1].entries.append(entry)
                size += weight
        if not requests:
            self._announce_replays(worker)
        return requests

    def check(self, worker: Worker, request: Request, results: list[Block]) -> list[Request]:
        """Holds the results of a restoration against the journals. Returns the calls that must be screened again."""
        for entry, result in zip(request.entries, (block for block in results if block.code != ops.NOTICE)):
            self._check_entry(self._envs[result.rows[0]], entry, result)
        if len(worker.queue) > 1 and worker.queue[1][0].call is None:
            return []
        self._announce_replays(worker)
        waiting = worker.withdraw(first=1)
        for later in waiting:
            assert later.call
            later.call.unanswered -= 1
        return waiting

    def _check_entry(self, env: EnvState, entry: Entry, result: Block) -> None:
        raised = result.code == ops.RAISED
        if not entry.status:
            if raised:
                what = f"{ops.op_name(entry.op)} {entry.path if entry.op in (ops.SET, ops.CALL) else ''}".strip()
                error = remote_error(result.values()[0], env.instance_id)
                warnings.warn(f"env {env.index}'s new process failed to {what}: {error}", SimdWarning, stacklevel=2)
            return
        if env.replaying is None:
            return
        difference = entry.difference_from(result)
        if difference and entry.op == ops.CALL and not raised:  # Such as its pid. The steps show if that matters.
            warnings.warn(
                f"env {env.index}'s {entry.path} gave another result in the replay", SimdWarning, stacklevel=2
            )
        elif difference:
            where = env.journal.describe(entry)
            why = f"The env did not repeat its episode: {where} differed in {difference}."
            self._give_up_episode(env, env.replaying, why)
        elif entry.op in ops.OBSERVING and not raised:
            env.replayed = result

    def _announce_replays(self, worker: Worker) -> None:
        replayed = [env for env in worker.envs if env.replaying]
        cause = replayed[0].replaying if replayed else None
        for env in replayed:
            env.observed, env.replaying, env.failed_replays = env.observed or env.replayed, None, 0
        for env in worker.envs:
            env.replayed = None
        if cause and Reason(cause.reason).fate.episode is not Episode.UNTOUCHED:
            what = cause.message.partition(" reset() starts")[0]
            rows = f"env {replayed[0].index}" if len(replayed) == 1 else f"envs {[env.index for env in replayed]}"
            warnings.warn(f"{what} A new process has replayed {rows} exactly.", SimdWarning, stacklevel=2)


def _reset_after_loss(env: EnvState, loss: Loss, arguments: dict[str, Any]) -> Block:
    """From here on the run differs from one with no fault, so a loss that no call has raised is told now."""
    if arguments.get("seed") is None:
        arguments["seed"] = env.next_seed()
    if not env.loss_is_told:
        env.loss_is_told, arguments["note"] = True, loss_note(loss)
        warnings.warn(loss.message, SimdWarning, stacklevel=2)
    return Block.of(ops.RESET, env.index, arguments)
