"""What each result changes in the client: its call, the env's latest result and condition, and the journal."""

from __future__ import annotations

from typing import Any, Protocol

from simd_client.core.calls import Request
from simd_client.core.env_state import Condition, Envs
from simd_client.core.journal import LIMIT_BYTES, Answered
from simd_client.core.journal_room import TOTAL_BYTES
from simd_client.making.recipe import Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block

_STEPS = frozenset({ops.STEPPED, ops.ENDED})


class Listener(Protocol):
    def hear(self, kind: str, news: Any) -> None:
        """Takes a NOTICE."""


class Recorder:
    def __init__(self, recipe: Recipe, envs: Envs, listener: Listener) -> None:
        self._name, self._replays, self._listener = recipe.env, recipe.replays, listener
        self._envs, self._latest = envs, envs.latest

    def accept(self, request: Request, results: list[Block]) -> None:
        for block in results:
            if block.code in _STEPS:
                self._latest.update(dict.fromkeys(block.rows, block))
                request.call.results.append(block)
                if self._replays:
                    self._record(request, block, ops.STEP)
            else:
                self._accept_other(request, block)

    def _accept_other(self, request: Request, block: Block) -> None:
        if block.code == ops.BEGAN:
            self._latest.update(dict.fromkeys(block.rows, block))
            for row in self._envs.unfit.intersection(block.rows):
                self._envs[row].become(Condition.READY)
            request.call.results.append(block)
            self._record(request, block, ops.RESET)
        elif block.code == ops.VALUE:
            request.call.results.append(block)
            self._record(request, block, request.call.op)
        elif block.code == ops.STATE:
            for row in block.rows:
                self._envs[row].journal.add_state(block.layout, bytes(block.data_of(row)))
        elif block.code == ops.NOTICE:
            for kind, news in block.values(self._envs.permission):
                self._listener.hear(kind, news)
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
            answered = Answered(op, asked, result, self._replays)
            for row in result.rows:
                if not self._envs[row].journal.record(answered, row):
                    self._listener.hear("cannot_move", "")
                    self._listener.hear(
                        "warning",
                        f"an episode of {self._name} has outgrown its journal's {LIMIT_BYTES // 10**6} MB, or the "
                        f"{TOTAL_BYTES // 10**6} MB of all journals, so such an episode cannot be replayed or saved",
                    )
