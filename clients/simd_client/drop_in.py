"""Gymnasium's own vector classes, served by simd."""

from __future__ import annotations

import math
import multiprocessing
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector.async_vector_env import AsyncState

from simd_client.core import attributes, results
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import IS_029, OWN_MODE
from simd_client.core.session import Session, delivers, start_callables
from simd_client.errors import reporting_env_errors
from simd_client.making.options import is_observation_mode
from simd_client.vector import AutoresetMode, FirstReady, RemoteVectorEnv, Results, parse_mode
from simd_client.wire.columns import Block

_NOT_BY_CALL = ("reset", "step", "close", "_setattr", "_check_spaces")


def _start(env_fns: Any, observation_mode: Any, keywords: dict[str, Any]) -> tuple[Session, Description]:
    if not is_observation_mode(observation_mode):
        kind = TypeError if isinstance(observation_mode, tuple) and len(observation_mode) == 2 else ValueError
        raise kind(f"`observation_mode` is 'same', 'different' or a tuple of two Spaces, not {observation_mode!r}")
    return start_callables(env_fns, keywords, observation_mode)


class AsyncVectorEnv(RemoteVectorEnv, gymnasium.vector.AsyncVectorEnv):
    """Takes the arguments of Gymnasium's class, and the keywords of `make`."""

    _may_step_ended_envs = True
    _state = AsyncState.DEFAULT
    max_concurrency: int | None = None

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Any = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = OWN_MODE,
        max_concurrency: int | None = None,
        **keywords: Any,
    ) -> None:
        self.closed = True  # Until there is something to close.
        if worker is not None:
            raise ValueError("a custom `worker` speaks over Gymnasium's pipes, which simd has not; use a wrapper")
        if max_concurrency is not None and not (isinstance(max_concurrency, (int, np.integer)) and max_concurrency > 0):
            raise ValueError(f"`max_concurrency` must be a positive integer or None, not {max_concurrency!r}")
        if context is not None:
            multiprocessing.get_context(context)
        self.env_fns, self.shared_memory, self.copy, self.context = env_fns, shared_memory, copy, context
        self.daemon, self.worker, self.max_concurrency = daemon, worker, max_concurrency
        mode = parse_mode(autoreset_mode)
        RemoteVectorEnv.__init__(self, *_start(env_fns, observation_mode, keywords), mode)
        self.closed = False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    @delivers
    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        self._check_idle("reset_async")
        self._begin(AsyncState.WAITING_RESET, self._resets(seed, options), self.max_concurrency)

    @delivers
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        self.observations, infos = self._reset_results(self._wait(AsyncState.WAITING_RESET, timeout))
        return self.observations, infos

    def step(self, actions: Any) -> Results:
        self.step_async(actions)
        return self.step_wait()

    @delivers
    def step_async(self, actions: Any) -> None:
        self._check_idle("step_async")
        if self._first_ready.awaited:
            raise AlreadyPendingCallError("recv() the results that are on their way, or reset()", "send")
        self._begin(AsyncState.WAITING_STEP, self._steps(self._simd_session.rows, actions), self.max_concurrency)

    @delivers
    def step_wait(self, timeout: float | None = None) -> Results:
        found = self._results(self._wait(AsyncState.WAITING_STEP, timeout))
        self.observations = found[0]
        return found

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        session = self._simd_session
        with session.lock:
            self._check_idle("call_async")
            if name in _NOT_BY_CALL:
                raise ValueError(f"`call` cannot run `{name}`; use `{name}` directly")
            blocks, self._finish_call = attributes.prepare_call(session, session.rows, name, args, kwargs)
            self._begin(AsyncState.WAITING_CALL, blocks, None)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        with self._simd_session.lock:
            call = self._wait(AsyncState.WAITING_CALL, timeout)
            return tuple(self._finish_call(call))

    def set_attr(self, name: str, values: Any) -> None:
        self._check_idle("set_attr")
        super().set_attr(name, values)

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        session = self._simd_session
        try:
            if self._state != AsyncState.DEFAULT:
                gymnasium.logger.warn(f"`close` was called while a call to `{self._state.value}` was pending.")
                with session.lock:
                    self._wait(self._state, 0 if terminate else timeout)
        except multiprocessing.TimeoutError:
            terminate = True
        finally:
            with reporting_env_errors():
                session.close(wait=not terminate, kill=terminate)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"this {type(self).__name__} is closed")

    def _check_idle(self, method: str) -> None:
        self._check_open()
        if self._state != AsyncState.DEFAULT:
            pending = self._state.value
            raise AlreadyPendingCallError(f"`{method}` was called while a call to `{pending}` is pending", pending)

    def _begin(self, state: AsyncState, blocks: list[Block], most: int | None) -> None:
        self._pending = FirstReady(self._simd_session, most)
        self._pending.send(blocks, one_by_one=False)
        self._state = state

    def _wait(self, state: AsyncState, timeout: float | None) -> Call:
        self._check_open()
        if self._state != state:
            raise NoAsyncCallError(f"`{state.value}_wait` was called without `{state.value}_async`", state.value)
        self._state = AsyncState.DEFAULT
        call = self._pending.take_all(math.inf if timeout is None else time.monotonic() + timeout)
        if call is None:
            raise multiprocessing.TimeoutError(f"`{state.value}_wait` has timed out after {timeout} second(s)")
        return call

    def _simd_saved_view(self) -> dict[str, Any]:
        self._check_idle("save")
        return {**super()._simd_saved_view(), "kind": "async"}


class SyncVectorEnv(RemoteVectorEnv, gymnasium.vector.SyncVectorEnv):
    """What `simd run --sync` puts in the place of Gymnasium's class."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        copy: bool = True,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = OWN_MODE,
        **keywords: Any,
    ) -> None:
        self.env_fns, self.copy, mode = env_fns, copy, parse_mode(autoreset_mode)
        RemoteVectorEnv.__init__(self, *_start(env_fns, observation_mode, keywords), mode)
        self.envs = attributes.handles(self._simd_session)


def _in_029_form(served: Any) -> type:
    """simd's subclass of one of Gymnasium's vector classes, with 0.29's arguments."""

    class Served(served):  # type: ignore[misc]
        def __init__(
            self, env_fns: Any, observation_space: Any = None, action_space: Any = None, *args: Any, **keywords: Any
        ) -> None:
            super().__init__(env_fns, *args, **keywords)
            for given, own in ((observation_space, "observation"), (action_space, "action")):
                if given is not None and given != getattr(self, f"single_{own}_space"):
                    self.close()
                    raise RuntimeError(f"Some environments have an {own} space different from `{given}`.")

    class ServedAsync(Served):
        def reset_wait(self, timeout: float | None = None, seed: Any = None, options: Any = None) -> Any:
            return super().reset_wait(timeout)

        def _results(self, call: Any, rows: Any = None) -> Any:
            """Its rewards keep the envs' own type."""
            observations, _, *rest = super()._results(call, rows)
            batch = results.Results(self._simd_session, call.results, rows)
            return (observations, np.array(batch.each(batch.steps + batch.finals, results.REWARD, 0.0)), *rest)

    form = ServedAsync if issubclass(served, gymnasium.vector.AsyncVectorEnv) else Served
    form.__name__ = form.__qualname__ = served.__name__
    form.__module__ = served.__module__
    return form


if IS_029 and not TYPE_CHECKING:
    AsyncVectorEnv, SyncVectorEnv = _in_029_form(AsyncVectorEnv), _in_029_form(SyncVectorEnv)
