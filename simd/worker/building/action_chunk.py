"""`action_chunk`: several actions for one wake-up of the worker."""

from __future__ import annotations

import copy
import importlib
import math
from time import monotonic_ns
from typing import Any, ClassVar

import numpy as np

from simd.worker.building.compat import gym
from simd.worker.building.wrappers import Forwarding
from simd.worker.skipping.blanks import without_pictures
from simd.worker.skipping.skipper import Skipper, run_drawing_all
from simd_client.success import reported_success
from simd_client.video import frame_of
from simd_client.wire import trees
from simd_client.wire.memory import STARTED


class ActionChunk(Forwarding):
    """A step takes up to `size` actions, and stops at the episode's end. It is the outermost wrapper."""

    board: ClassVar[Any] = {}
    """The process's, once it serves. Each action starts its deadline anew there."""

    def __init__(self, env: Any, size: int, skipper: Skipper | None) -> None:
        super().__init__(env)
        self._size, self._skipper = size, skipper
        self._single_space: Any = None
        self._film: list[Any] | None = None
        self.metadata = {**env.metadata, "action_chunk": size}
        self.chunk_keeps_steps = False
        """A client sets this to get `chunk_earlier_steps`."""
        self._follow_action_space()

    def _follow_action_space(self) -> None:
        if self.env.action_space is not self._single_space:
            self._single_space = self.env.action_space
            utils = importlib.import_module(f"{gym.__name__}.vector.utils")
            self.action_space = utils.batch_space(self._single_space, self._size)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**arguments)  # As they came, since some envs take no options.
        self._follow_action_space()
        if self._skipper:
            self._skipper.note_reset()
        return result

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        actions = trees.split(self._single_space, action, _actions_in)
        if not 0 < len(actions) <= self._size:
            raise ValueError(
                f"with action_chunk = {self._size}, a step takes 1 to {self._size} actions, not {len(actions)}"
            )
        rewards: list[Any] = []
        successes, kept = [], []

        def step(one: Any) -> Any:
            restart_deadline()
            result = self.env.step(one)
            rewards.append(copy.deepcopy(result[1]))
            successes.append(reported_success(result[4]))
            if self.chunk_keeps_steps:
                kept.append(copy.deepcopy(without_pictures(tuple(result)) if self._skipper else tuple(result)))
            if self._film is not None:
                self._film.append(copy.copy(frame_of(self.env, result[0])))
            return result

        if self._skipper:
            self._skipper.keeps_steps = self.chunk_keeps_steps
        run = self._skipper.run if self._skipper else run_drawing_all
        observation, _, terminated, truncated, info = run(step, actions)
        # Of one length in every step, so that a vector env can batch them.
        info = {**info, "chunk_steps": len(rewards), "chunk_rewards": self._padded(rewards, np.float64)}
        if successes.count(None) < len(successes):
            info["chunk_success"] = self._padded(successes, bool)
        if self.chunk_keeps_steps:
            info["chunk_earlier_steps"] = kept[:-1]
        return observation, sum(rewards[1:], rewards[0]), terminated, truncated, info

    def _padded(self, values: list[Any], dtype: Any) -> Any:
        given = np.array(values, dtype)
        missing = self._size - len(values)
        return np.concatenate([given, np.zeros((missing, *given.shape[1:]), dtype)]) if missing else given

    def take_chunk_frames(self) -> list[Any]:
        """A frame for each action since the last call. From the first call on, none is skipped."""
        frames, self._film = self._film or [], []
        if self._skipper:
            self._skipper.draw_last = math.inf
        return frames


def restart_deadline() -> None:
    ActionChunk.board[STARTED] = monotonic_ns()


def with_chunks(env: Any, size: int, draw_last: int | None) -> ActionChunk:
    """For a config's `wrappers`, where `simd check` needs it below another. With `draw_last`, frames are skipped."""
    return ActionChunk(env, size, Skipper(env, draw_last, restart_deadline) if draw_last else None)


def _actions_in(space: Any, chunk: Any) -> list[Any]:
    """A chunk is a list of actions, or has the form of a batch of them."""
    shape = getattr(space, "shape", None)
    if shape is None and isinstance(chunk, (list, tuple)):
        return list(chunk)
    if shape is None or np.ndim(chunk) != len(shape) + 1:
        wanted = "a list of them" if shape is None else f"an array of shape {('n', *shape)}".replace("'", "")
        given = f"a {type(chunk).__name__}" if shape is None else f"shape {np.shape(chunk)}"
        raise ValueError(f"with action_chunk, a step takes n actions as {wanted}, not {given}")
    return list(chunk)
