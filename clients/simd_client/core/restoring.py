"""Runs the journals in a new process, and holds the results against them."""

from __future__ import annotations

from simd_client.core.calls import Call, Request, remote_error
from simd_client.core.env_state import Condition, Envs, EnvState
from simd_client.core.episodes import give_up_episode
from simd_client.core.journal import Entry, as_block
from simd_client.core.recording import Listener
from simd_client.core.workers import Worker
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import plan_for
from simd_client.wire.reasons import Episode, Reason

_MOST_BYTES = 4 * 10**6


class Restoration(Call):
    """A piece of one worker's journals, small enough to be answered in one reply."""

    flags = ops.REPLAYING

    def __init__(self, observed: dict[int, Block]) -> None:
        super().__init__(ops.RESTORE)
        self.entries: list[Entry] = []
        self.observed = observed
        """The latest step or reset that each env has replayed. The pieces share it."""


class Restorer:
    def __init__(self, recipe: Recipe, envs: Envs, listener: Listener) -> None:
        self._recipe, self._envs, self._listener = recipe, envs, listener

    def requests_for(self, worker: Worker) -> list[Request]:
        """To go ahead of a new process's first call."""
        requests: list[Request] = []
        observed: dict[int, Block] = {}
        worker.is_new, size, most = False, 0, min(_MOST_BYTES, worker.limit // 2)
        for env in worker.envs:
            episode = env.condition is Condition.REPLAYING and not env.journal.is_between_episodes
            entries = env.journal.to_restore(episode)
            begun = next((place for place, entry in enumerate(entries) if entry.status == ops.BEGAN), None)
            has_state = begun is None or any(entry.op == ops.RESTORE for entry in entries[:begun])
            env.left_out = [] if has_state else ["its whole state"]
            for entry in entries:
                weight = len(entry.layout) + len(entry.data) + 32
                # The size of a result that is not checked is not known, so such a call goes by itself.
                weight += len(entry.result_layout) + plan_for(entry.result_layout).size if entry.status else most
                if not requests or size + weight > most:
                    piece, size = Restoration(observed), 0
                    requests.append(Request(piece, []))
                requests[-1].blocks.append(as_block(entry, env.index))
                piece.entries.append(entry)
                size += weight
        if not requests:
            self._finish(worker, observed)
        return requests

    def check(self, worker: Worker, piece: Restoration, results: list[Block]) -> bool:
        """Says whether that was the last piece."""
        for entry, result in zip(piece.entries, (block for block in results if block.code != ops.NOTICE)):
            env = self._envs[result.rows[0]]
            if not entry.status:
                self._note_unchecked(env, entry, result)
            elif env.condition is Condition.REPLAYING:
                self._compare(env, entry, result)
                if entry.op in ops.OBSERVING and result.code != ops.RAISED:
                    piece.observed[env.index] = result
        is_last = not (worker.queue and isinstance(worker.queue[0].call, Restoration))
        if is_last:
            self._finish(worker, piece.observed)
        return is_last

    def _note_unchecked(self, env: EnvState, entry: Entry, result: Block) -> None:
        if result.code == ops.RAISED:
            what = f"{ops.op_name(entry.op)} {entry.path if entry.op in (ops.SET, ops.CALL) else ''}".strip()
            error = remote_error(result.values()[0], env)
            self._listener.hear("replay", f"env {env.index}'s new process failed to {what}: {error}")
            env.left_out += ["its whole state"] if entry.op == ops.RESTORE else []
        elif entry.op == ops.RESTORE:
            env.left_out += map(str, result.values()[0] or ())

    def _compare(self, env: EnvState, entry: Entry, result: Block) -> None:
        difference = entry.difference_from(result)
        if difference and entry.op == ops.CALL and result.code != ops.RAISED:
            # Such as its pid. The steps show if that matters.
            self._listener.hear("replay", f"env {env.index}'s {entry.path} gave another result in the replay")
        elif difference:
            assert env.setback.loss
            where = f"{env.journal.describe(entry)} differed in {difference}"
            where += f" (not carried: {', '.join(env.left_out)})" if env.left_out else ""
            why = f"The env did not repeat its episode: {where}."
            if env.setback.loss.reason != Reason.REFRESHED:
                self._listener.hear("cannot_move", why if env.setback.loss.reason == Reason.RECYCLED else "")
            give_up_episode(self._recipe, env, env.setback.loss, why, difference=where)

    def _finish(self, worker: Worker, observed: dict[int, Block]) -> None:
        replayed = [env for env in worker.envs if env.condition is Condition.REPLAYING]
        loss = replayed[0].setback.loss if replayed else None
        for env in replayed:
            if not env.observed and env.index in observed:  # It was loaded.
                was_over, self._envs.latest[env.index] = env.over, observed[env.index]
                if was_over:
                    env.end_episode()
            env.become(Condition.READY)
        if loss and Reason(loss.reason).fate.episode is not Episode.UNTOUCHED:
            rows = f"env {replayed[0].index}" if len(replayed) == 1 else f"envs {[env.index for env in replayed]}"
            names = [name for env in replayed for name in env.left_out]
            verdict = f", with the same results so far. But {not_carried(names)}" if names else " exactly."
            self._listener.hear("replay", f"{loss.cause or loss.message} A new process has replayed {rows}{verdict}")
        elif names := [name for env in worker.envs for name in env.left_out]:
            self._listener.hear("warning", f"{self._recipe.env} goes on in a new process, but {not_carried(names)}")


def not_carried(names: list[str]) -> str:
    return (
        f"these may have changed and could not be carried, so later results may differ: "
        f"{', '.join(sorted(set(names)))}. simd_get_state() and simd_set_state() can carry them."
    )
