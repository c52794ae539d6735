"""SB3's step in two halves, for any view of a session."""

from __future__ import annotations

from typing import Any

from gymnasium.error import NoAsyncCallError
from stable_baselines3.common import vec_env

from simd_client.core.calls import Call
from simd_client.core.session import Session, delivers
from simd_client.wire.columns import Block


class SteppingVecEnv(vec_env.VecEnv):
    _simd_session: Session
    _under_way: Call | None = None

    def _step_blocks(self, actions: Any) -> list[Block]:
        raise NotImplementedError

    @delivers
    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    @delivers
    def step_async(self, actions: Any) -> None:
        # Whoever started the last step never got its result.
        self._simd_session.interrupted |= self._under_way is not None
        self._under_way = None
        self._under_way = self._simd_session.send(self._step_blocks(actions))

    def _finished_step(self) -> Call:
        if self._under_way is None:
            raise NoAsyncCallError("step_wait() was called without step_async()", "step")
        self._simd_session.wait(call := self._under_way)
        self._under_way = None
        return call
