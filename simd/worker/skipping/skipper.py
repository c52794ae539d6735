"""Runs a row of steps and draws only the frames that are seen, once a comparison has shown that to change nothing.

A simulator's `skipping` module may `intercept` its drawing, `stop_using_gl` in a copy of the process, say that an env
`keeps_time` for its own cameras, and then give the step of their `latest_sample`.
"""

from __future__ import annotations

import copy
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, Callable

from simd.simulators import all_of
from simd.worker import notices
from simd.worker.attributes import Attributes
from simd.worker.layers import layers
from simd.worker.skipping import blanks, comparison
from simd.worker.skipping.blanks import switch
from simd.worker.skipping.comparison import Failed
from simd_client.success import reported_success

Step = Callable[[Any], Any]
"""Takes an action, and gives a step's five results."""

# Stock wrappers that look further back than one frame: the attribute that says how far, and what to add to it.
_LOOK_BACK = {
    "FrameStackObservation": ("stack_size", -1),
    "FrameStack": ("num_stack", -1),
    "DelayObservation": ("delay", 0),
}
_PATIENCE_SECONDS = 5.0
_SHARE_FOR_SEARCHES = 0.02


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
        self.draw_last: float = max(draw_last, _frames_that_wrappers_use(env))
        self.keeps_steps = False
        """Each step's results are used, less their pictures. Otherwise only its reward, flags and success are."""
        self._compared_at: int | None = None
        self._episodes, self._can_draw_late = 0, False
        self._blank_sizes: set[tuple[int, ...]] = set()
        """Of the latest row's blanks, if that ended in real frames. Nothing should hold a blank then."""
        self._next_search = 0.0

    def note_reset(self) -> None:
        """A recorder may begin with a later episode, so episodes 1, 2, 4, 8 and so on are compared."""
        self._episodes += 1
        if not self._episodes & (self._episodes - 1):
            self._compared_at = None

    def run(self, step: Step, actions: Sequence[Any]) -> Any:
        """As `run_drawing_all`. The info gains `frame_drawn`."""
        _ask_simulators("intercept")
        if switch.is_running:  # A repeated action inside a chunk, which has the last word.
            return self._run(step, actions)
        try:
            switch.is_running, self._blank_sizes = True, set()
            switch.may_skip, began = self._may_skip(actions), time.monotonic()
            *results, info = self._run(step, actions)
            if switch.frames and not switch.may_skip:
                switch.drawn_seconds[id(self)] = time.monotonic() - began
            is_drawn = not (switch.ends_in_blank or switch.has_older_blank)
            if not is_drawn and not (results[2] or results[3]):
                self._give_up("did not draw in the last step")
                raise RuntimeError(
                    "skip_unseen_frames: the env did not draw in the last step, so this observation holds a frame that "
                    "was skipped. Set draw_last to the most steps that pass between two of its frames."
                )
            if is_drawn and self._compared_at is not None:
                self._blank_sizes = switch.blank_sizes
                if began >= self._next_search:
                    self.refuse_kept_blanks()
            if switch.ends_in_blank:
                (results[0], info), is_drawn = _draw_late((results[0], info))
                is_drawn &= self._can_draw_late and not switch.has_older_blank
            return (*results, {**info, "frame_drawn": is_drawn})
        finally:
            switch.clear()

    def refuse_kept_blanks(self) -> None:
        """A comparison covers one row, and a wrapper may begin to keep frames after it."""
        sizes, self._blank_sizes, began = self._blank_sizes, set(), time.monotonic()
        if not sizes:
            return
        if any(blanks.holds_a_blank(array, sizes) for array in comparison.arrays_held_by(self._env)):
            self.draw_last = math.inf
            raise RuntimeError(
                "skip_unseen_frames: the env or a wrapper has begun to keep frames, and holds blanks in place of those "
                "that were skipped. Turn skip_unseen_frames off for this env."
            )
        self._next_search = began + (time.monotonic() - began) / _SHARE_FOR_SEARCHES

    def _run(self, step: Step, actions: Sequence[Any]) -> Any:
        all_are_unseen, steps = switch.is_unseen, int(min(len(actions), _steps_left(self._env)))
        first_seen = int(max(steps - self.draw_last, 0)) if switch.may_skip else 0
        first_seen = min(_ask_simulators("latest_sample", self._env, first_seen))
        for index, action in enumerate(actions):
            switch.is_unseen, switch.latest = all_are_unseen or index < first_seen, []
            result = step(action)
            if result[2] or result[3]:
                looks_back = steps - first_seen - 1
                switch.has_older_blank |= bool(looks_back and first_seen and 0 < index < steps - 1)
                break
        switch.is_unseen = all_are_unseen
        return result

    def _may_skip(self, actions: Sequence[Any]) -> bool:
        if _is_simds_own(self._env) and self.draw_last < math.inf:
            self._can_draw_late = True
            return True
        if id(self) not in switch.drawn_seconds or self.draw_last == math.inf:
            return False
        if self._compared_at != len(Attributes.changes):
            try:
                seconds = _PATIENCE_SECONDS + 10 * switch.drawn_seconds[id(self)]
                can_draw_late = comparison.compare(lambda *how: self._play(actions, *how), seconds)
            except (Failed, OSError) as why:
                self._give_up(str(why) if isinstance(why, Failed) else f"could not be copied: {why}")
                return False
            if can_draw_late is None:
                return False
            self._compared_at, self._can_draw_late = len(Attributes.changes), can_draw_late
        return True

    def _give_up(self, why: str) -> None:
        advice = "If only the last k frames are used, set draw_last = k"
        notices.warn_trainer(f"skip_unseen_frames skips none, because the env {why}. {advice}")
        self.draw_last = math.inf

    def _play(self, actions: Sequence[Any], skips: bool, written: int) -> comparison.Outcome | None:
        """In a copy of the process. The row is made long enough to skip a few steps, and ends before a time limit."""
        _ask_simulators("stop_using_gl")
        switch.is_pretending, switch.may_skip, used, asked = True, skips, [], [switch.frames]

        def step(action: Any) -> Any:
            result = self._env.step(copy.deepcopy(action))
            kept = blanks.without_pictures(result) if self.keeps_steps else (result[1:4], reported_success(result[4]))
            used.append(comparison.digests(kept))
            asked.append(switch.frames)
            return result

        length = int(max(min(len(actions), _steps_left(self._env) - 2), self.draw_last + 2))
        last = self._run(step, list(itertools.islice(itertools.cycle(actions), length)))
        if last[2] or last[3]:
            return None
        if (
            len({b - a for a, b in zip(asked, asked[1:])}) > 1
            and self.draw_last == 1
            and not any(_ask_simulators("keeps_time", self._env))
        ):
            raise Failed("does not draw in every step")
        switch.until_cleared.close()
        results, held = sum(used, comparison.digests(last)), comparison.held_by(self._env, written)
        switch.is_unseen, switch.latest = skips, []
        late = _draw_late(self._env.step(actions[0])[::4])[0]
        return comparison.Outcome(results, held, comparison.digests(late))


def _ask_simulators(name: str, *arguments: Any) -> list[Any]:
    return [function(*arguments) for function in all_of("skipping", name).values()]


def _draw_late(results: Any) -> tuple[Any, bool]:
    """The episode has ended on a frame that was skipped. Says whether each of that step's frames was put in."""
    switch.is_unseen, all_found = False, bool(switch.latest)
    for skipped in switch.latest:
        any_found = False
        for number, frame in enumerate(skipped.draw() or [], skipped.first_number):
            results, found = blanks.replace(results, number, frame)
            any_found |= found  # Gymnasium reads depth that it does not use.
        all_found &= any_found
    return results, all_found


def _is_simds_own(env: Any) -> bool:
    """RLBench cannot run in a copy of the process, but simd's own code is all that sees its frames."""
    *wrappers, core = map(type, layers(env))
    known = (kind.__module__.startswith("simd.") or kind.__name__ in _LOOK_BACK for kind in wrappers)
    return getattr(core, "keeps_no_frames", False) and all(known)


def _frames_that_wrappers_use(env: Any) -> float:
    frames = 1
    for layer in layers(env):
        names = [kind.__name__ for kind in type(layer).__mro__]
        if "RecordVideo" in names:  # It may begin at any step.
            notices.warn_trainer(f"skip_unseen_frames skips none, because {names[0]} may use any frame")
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
