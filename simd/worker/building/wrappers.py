"""The wrappers that config keys ask for. They are simd's own so that they work on every Gymnasium and gym."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from simd.worker.building.compat import Wrapper, gym
from simd.worker.faults import Unbuildable
from simd.worker.skipping.skipper import Skipper, run_drawing_all


class Forwarding(Wrapper):
    """Old gym's Wrapper would add arguments of its own."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        return self.env.render()


class TimeLimit(Forwarding):
    def __init__(self, env: Any, max_episode_steps: int) -> None:
        super().__init__(env)
        self._max_episode_steps, self._elapsed_steps = max_episode_steps, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._elapsed_steps = 0
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        return (
            observation,
            reward,
            terminated,
            truncated or self._elapsed_steps >= self._max_episode_steps,
            info,
        )


class ActionRepeat(Forwarding):
    """Repeats an action, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Any, times: int, skipper: Skipper | None = None) -> None:
        super().__init__(env)
        self.action_repeat, self._skipper = times, skipper
        self._run = skipper.run if skipper else run_drawing_all

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._skipper:
            self._skipper.note_reset()
        return super().reset(seed=seed, options=options)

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

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        state, info = super().reset(seed=seed, options=options)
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
