"""Runs a row of steps, draws only the last, and sees to it that no blank is passed off as a frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

from simd.worker import notices
from simd.worker.attributes import layers
from simd.worker.skipping import blanks, mujoco_calls
from simd.worker.skipping.switch import switch

Step = Callable[[Any], Any]
"""Takes an action, and gives a step's five results."""

# Stock wrappers that look further back than one frame: the attribute that says how far, and what to add to it.
_LOOK_BACK = {
    "FrameStackObservation": ("stack_size", -1),
    "FrameStack": ("num_stack", -1),
    "DelayObservation": ("delay", 0),
}
_SEE_EVERY_FRAME = {"RecordVideo", "RenderCollection", "NormalizeObservation"}


def run_drawing_all(step: Step, actions: Sequence[Any]) -> Any:
    """The last step's results. It stops at the episode's end."""
    for action in actions:
        result = step(action)
        if result[2] or result[3]:
            break
    return result


class Skipper:
    def __init__(self, env: Any, draw_last: int) -> None:
        self._env = env
        self.draw_last = max(draw_last, _frames_that_wrappers_use(env))

    def run(self, step: Step, actions: Sequence[Any]) -> Any:
        """As `run_drawing_all`. The info gains `frame_drawn`."""
        mujoco_calls.intercept()
        if switch.is_running:  # A repeated action inside a chunk, which has the last word.
            return self._run(step, actions)
        try:
            switch.is_running = True
            observation, reward, terminated, truncated, info = self._run(step, actions)
            switch.skips, is_drawn = False, True
            if switch.blanks and (terminated or truncated):
                (observation, info), is_drawn = _draw_late((observation, info))
            elif switch.blanks and not switch.drew_a_white_frame and blanks.has_blank((observation, info)):
                raise RuntimeError(
                    "skip_unseen_frames: this observation holds a frame that was not drawn, so the env or a wrapper "
                    f"uses more than the last {self.draw_last}. Set draw_last to the number of frames that it uses."
                )
            return observation, reward, terminated, truncated, {**info, "frame_drawn": is_drawn}
        finally:
            switch.clear()

    def _run(self, step: Step, actions: Sequence[Any]) -> Any:
        all_are_unseen, first_seen = switch.skips, min(len(actions), _steps_left(self._env)) - self.draw_last
        for index, action in enumerate(actions):
            switch.skips, switch.latest = all_are_unseen or index < first_seen, []
            result = step(action)
            if result[2] or result[3]:
                break
        switch.skips = all_are_unseen
        return result


def _draw_late(results: Any) -> tuple[Any, bool]:
    """The episode has ended on a frame that was skipped. Says whether the results are now free of blanks."""
    all_found = True
    for skipped in switch.latest:
        frames, any_found = skipped.draw() or [], False
        switch.note_drawn(frames)
        for number, frame in enumerate(frames, skipped.first_number):
            results, found = blanks.replace(results, number, frame)
            any_found |= found  # Gymnasium reads depth that it does not use.
        all_found &= any_found
    return results, all_found and not blanks.has_blank(results, at_any_level=not switch.drew_a_flat_frame)


def _frames_that_wrappers_use(env: Any) -> float:
    frames = 1
    for layer in layers(env):
        names = [kind.__name__ for kind in type(layer).__mro__]
        if _SEE_EVERY_FRAME.intersection(names):
            notices.warn_trainer(f"{names[0]} uses every frame, so skip_unseen_frames skips none")
            return math.inf
        for attribute, offset in (_LOOK_BACK[name] for name in names if name in _LOOK_BACK):
            frames += vars(layer).get(attribute, -offset) + offset
    return frames


def _steps_left(env: Any) -> float:
    """Until a time limit. That end is known beforehand, so its frames are drawn in the ordinary way."""
    left, repeats = math.inf, 1
    for held in map(vars, layers(env)):
        limit, elapsed = held.get("_max_episode_steps"), held.get("_elapsed_steps")
        if isinstance(limit, int) and isinstance(elapsed, int):
            left = min(left, math.ceil((limit - elapsed) / repeats))
        if "env" in held and isinstance(held.get("action_repeat"), int):
            repeats *= held["action_repeat"]
    return left
