"""The wrappers that config keys ask for. They are simd's own so that they work on every Gymnasium and gym."""

from __future__ import annotations

import copy
import importlib
import math
from typing import Any

import numpy as np

from simd.worker.building.compat import Wrapper, gym
from simd.worker.counters import restart_deadline
from simd.worker.faults import Unbuildable
from simd.worker.skipping.blanks import without_pictures
from simd.worker.skipping.skipper import Skipper, run_drawing_all
from simd_client.success import reported_success
from simd_client.video import frame_of
from simd_client.wire import trees


class Forwarding(Wrapper):
    """Passes arguments on as they came. Old gym's Wrapper would add its own, and some envs take no options."""

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(**arguments)

    def render(self) -> Any:
        return self.env.render()


class TimeLimit(Forwarding):
    def __init__(self, env: Any, max_episode_steps: int) -> None:
        super().__init__(env)
        self._max_episode_steps, self._elapsed_steps = max_episode_steps, 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0
        return super().reset(**arguments)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        return observation, reward, terminated, truncated or self._elapsed_steps >= self._max_episode_steps, info


class _SeveralSteps(Forwarding):
    """Each of its steps is several of the env's. With `draw_last`, the frames of all but so many are skipped."""

    def __init__(self, env: Any, draw_last: int | None) -> None:
        super().__init__(env)
        self._skipper = Skipper(env, draw_last) if draw_last else None
        self._run = self._skipper.run if self._skipper else run_drawing_all

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        if self._skipper:
            self._skipper.note_reset()
        return super().reset(**arguments)

    def close(self) -> None:
        try:
            if self._skipper:
                self._skipper.refuse_kept_blanks()
        finally:
            self.env.close()


class ActionRepeat(_SeveralSteps):
    """Repeats an action, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Any, times: int, draw_last: int | None) -> None:
        super().__init__(env, draw_last)
        self.action_repeat = times

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        rewards: list[Any] = []

        def step(action: Any) -> Any:
            result = self.env.step(copy.deepcopy(action))
            rewards.append(copy.deepcopy(result[1]))
            return result

        observation, _, terminated, truncated, info = self._run(step, [action] * self.action_repeat)
        return observation, sum(rewards[1:], rewards[0]), terminated, truncated, info


class Pixels(Forwarding):
    """Observes the rendered frame, alone or beside the state, in the form of Gymnasium's AddRenderObservation."""

    def __init__(self, env: Any, keep_state: bool) -> None:
        super().__init__(env)
        frame = _first_frame(env)  # Only a frame tells its shape.
        if not isinstance(frame, np.ndarray):
            raise Unbuildable(f"`pixels` needs render() to return an array, but it returned {type(frame).__name__}")
        self._keep_state, self._merge = keep_state, isinstance(env.observation_space, gym.spaces.Dict)
        pixels: Any = gym.spaces.Box(0, 255, frame.shape, np.uint8)
        if keep_state:
            state = env.observation_space.spaces if self._merge else {"state": env.observation_space}
            pixels = gym.spaces.Dict({"pixels": pixels, **state})
        self.observation_space = pixels

    def _observe(self, state: Any) -> Any:
        frame = self.env.render()
        if not self._keep_state:
            return frame
        return {"pixels": frame, **state} if self._merge else {"state": state, "pixels": frame}

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        state, info = super().reset(**arguments)
        return self._observe(state), info

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(state), reward, terminated, truncated, info


def _first_frame(env: Any) -> Any:
    core = env.unwrapped
    if "mujoco_renderer" not in vars(core):
        env.reset()
        return env.render()
    # MuJoCo's free camera aims at wherever the robot is in the first frame. Unseeded, no two instances
    # would give the same pixels.
    generator = {name: vars(core).get(name) for name in ("_np_random", "_np_random_seed")}
    env.reset(seed=0)
    vars(core).update(generator)
    return env.render()


class ActionChunk(_SeveralSteps):
    """A step takes up to `size` actions, and stops at the episode's end. It is the outermost wrapper."""

    def __init__(self, env: Any, size: int, draw_last: int | None) -> None:
        super().__init__(env, draw_last)
        self._size = size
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
        result = super().reset(**arguments)
        self._follow_action_space()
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
        observation, _, terminated, truncated, info = self._run(step, actions)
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
