"""What each result changes in the client: its call, the env's latest result and condition, and the journal."""

from __future__ import annotations

from typing import Any, Protocol

from simd_client.core.call_log import Entry
from simd_client.core.calls import Request
from simd_client.core.env_state import Condition, Envs
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block

_STEPS = frozenset({ops.STEPPED, ops.ENDED})


class Listener(Protocol):
    def hear(self, kind: str, news: Any) -> None:
        """Takes a NOTICE."""


class Recorder:
    def __init__(self, recipe: Recipe, envs: Envs, listener: Listener) -> None:
        self._name, self._listener, self._envs, self._latest = recipe.env, listener, envs, envs.latest
        self._log = envs.log if recipe.replays else None
        self.flags = ops.CARRYING if recipe.on_crash != "raise" and not recipe.batch else 0
        """For each request."""

    def accept(self, request: Request, results: list[Block]) -> None:
        for block in results:
            if block.code in _STEPS:
                self._latest.update(dict.fromkeys(block.rows, block))
                request.call.results.append(block)
                if self._log and len(request.blocks) > 1:
                    self._record(request, block, ops.STEP)
                elif self._log and self._log.add(request.blocks[0], block):
                    self._tidy()
            else:
                self._accept_other(request, block)

    def _accept_other(self, request: Request, block: Block) -> None:
        if block.code == ops.BEGAN:
            self._latest.update(dict.fromkeys(block.rows, block))
            for row in self._envs.unready.intersection(block.rows):
                self._envs[row].become(Condition.READY)
            request.call.results.append(block)
            self._record(request, block, ops.RESET)
        elif block.code == ops.VALUE:
            request.call.results.append(block)
            self._record(request, block, request.call.op)
        elif block.code == ops.STATE:
            for row in block.rows:
                self._envs[row].journal.add_state(Entry(ops.RESTORE, block.layout, bytes(block.data_of(row))))
        elif block.code == ops.NOTICE:
            self.hear(block)
        else:
            for row in block.rows:
                self._accept_error(request, block.only(row))

    def _accept_error(self, request: Request, block: Block) -> None:
        env = self._envs[block.rows[0]]
        op = ops.as_run(request.block_for(env.index).code, env.over)
        self._record(request, block, op)
        request.call.raised(env, block.values()[0])
        if op == ops.RESET:
            env.end_episode()

    def _record(self, request: Request, results: Block, op: int) -> None:
        for result in [results] if len(request.blocks) == 1 else map(results.only, results.rows):
            asked = request.block_for(result.rows[0])
            if op == ops.RESET and asked.code != op:  # An automatic reset has no arguments.
                asked = Block(op, result.rows)
            self.record(asked, result)

    def record(self, asked: Block, result: Block) -> None:
        if asked.code == ops.GET:
            return
        for row in result.rows if result.code in (ops.BEGAN, ops.VALUE) else ():
            journal = self._envs[row].journal
            journal.note(Entry(asked.code, asked.layout, bytes(asked.data_of(row)) if asked.data else b""))
            if result.code == ops.BEGAN and not self.flags & ops.CARRYING:
                journal.drop_state()
        if self._log and self._log.add(asked, result):
            self._tidy()

    def _tidy(self) -> None:
        assert self._log
        self.flags ^= ops.CHECK_TIME
        replaying = (route.start for env in self._envs if env.problem.plan for route in env.problem.plan.routes)
        try:
            self._log.tidy(min(*replaying, self._log.end, *(env.journal.needed_from for env in self._envs)))
        except OSError as error:
            had_history = any(env.journal.history for env in self._envs)
            for env in self._envs:
                self._outgrow(env.index, not had_history, f"cannot be stored, since {error}")

    def hear(self, notices: Block) -> None:
        for kind, news in notices.values(self._envs.permission):
            if kind == "too_long":
                self._outgrow(*news)
            else:
                self._listener.hear(kind, news)

    def _outgrow(self, row: int, is_episode: bool, why: str) -> None:
        journal = self._envs[row].journal
        if is_episode and journal.episode_start is not None:
            journal.episode_start = None
            self._listener.hear("cannot_move", "")
            self._listener.hear("warning", f"an episode of {self._name} {why}, so it cannot be replayed or saved")
        elif journal.history:
            lacking = journal.about_state("missing") or journal.about_state("unread")
            rest = f"which lacks {lacking}, so it may fail" if lacking else "in which nothing is known to be missing"
            text = f"the history of {self._name} {why}. From now on a replay has only the carried state, {rest}."
            self._listener.hear("warning", text)
        journal.forget_history(why)
