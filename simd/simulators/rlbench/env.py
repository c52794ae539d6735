"""RLBench's Environment and TaskEnvironment behind Gymnasium's interface."""

from __future__ import annotations

import dataclasses
import numbers
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.simulators.rlbench import installed, observations
from simd.simulators.rlbench.actions import INVALID_ACTION, Actions
from simd.simulators.rlbench.settings import Settings, parse_variation
from simd.simulators.rlbench.simulator import Simulator, exit_on_native_failure
from simd.worker.building.compat import Env, gym, legacy_seed, space_of
from simd.worker.skipping.blanks import switch

_OPTIONS = ("task", "variation", "reset_to_demo")
_DEMO_START = {"task", "variation", "random_seed", "num_reset_attempts"}


class RLBenchEnv(Env):
    """Reset options hold for one episode. The attributes `task` and `variation` hold for all that follow.

    Only attributes are written again to a replaced process, so an option that lasted would be lost in silence.
    """

    keeps_no_frames = True

    def __init__(self, settings: Settings, task: str, dataset_root: str) -> None:
        self._settings, self._task, self._variation = settings, task, settings.variation
        installed.require(settings)
        self._actions = Actions(settings)
        self._simulator = Simulator(settings, self._actions.mode, dataset_root)
        self._recording: observations.Reader | None = None
        self._in_episode = self._has_blanks = False
        self.action_space = self._actions.space(self._simulator.action_size)
        self._simulator.load(task)
        # Only an observation tells the shapes, and a broken GL shows only once a camera draws.
        self._observed = observations.as_arrays(self._simulator.reset(self._variation)[1], settings)
        self.observation_space = space_of(dict(sorted(self._observed.items())))
        self.render_mode = settings.render_mode
        self.metadata = {
            "simd_episode_methods": ["record_demo", "read_demo"],
            "render_modes": ["rgb_array"],
            "render_fps": 20,  # A physics step is 50 ms.
            "rlbench": {
                **dataclasses.asdict(settings),
                "variation_count": self.variation_count,
                "task_name": self.task_env.get_name(),
                "fork": installed.FORK,
            },
        }
        name = task.rpartition(":")[2]
        self.spec = gym.envs.registration.EnvSpec(f"rlbench/{name}", entry_point=None, nondeterministic=True)

    @property
    def task(self) -> str:
        return self._task

    @task.setter
    def task(self, name: str) -> None:
        installed.find_task(name)
        self._task = name

    @property
    def variation(self) -> int | str:
        return self._variation

    @variation.setter
    def variation(self, value: int | str) -> None:
        self._variation = parse_variation(value)

    @property
    def variation_count(self) -> int:
        """Of the task of the latest reset."""
        return int(self._simulator.task.variation_count())

    @property
    def task_env(self) -> Any:
        """RLBench's own TaskEnvironment, for wrappers that run in the worker."""
        return self._simulator.task

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        task, variation, start = self._choose_episode(options or {})
        super().reset(seed=seed)
        if seed is not None:  # Tasks draw from the global generators.
            np.random.seed(legacy_seed(seed))
            random.seed(seed)
        self._in_episode, self._recording = False, None
        with exit_on_native_failure():
            self._simulator.load(task)
            if isinstance(start, dict):
                state, attempts = tuple(start["random_seed"]), start["num_reset_attempts"]
                descriptions, observation = self._simulator.reset_to(int(variation), state, attempts)
            elif start is not None:
                descriptions, observation = self._simulator.reset_to_stored(variation, int(start))
            else:
                descriptions, observation = self._simulator.reset(variation)
        self._observed = observations.as_arrays(observation, self._settings)
        self._in_episode, self._has_blanks = True, False
        info = {"text_descriptions": list(descriptions), "task": task, "variation": self._simulator.variation}
        return dict(self._observed), {**info, "is_success": False}

    def _choose_episode(self, options: Mapping[str, Any]) -> tuple[str, int | str, Any]:
        unknown = [str(name) for name in options if name not in _OPTIONS]
        if unknown:
            raise ValueError(f"unknown reset option {', '.join(unknown)}; choose from {', '.join(_OPTIONS)}")
        given = {name: value for name, value in options.items() if value is not None}
        start = given.get("reset_to_demo")
        is_number = isinstance(start, numbers.Integral) and not isinstance(start, bool) and int(start) >= 0
        if start is not None and not is_number:
            if not (isinstance(start, dict) and start.keys() >= _DEMO_START):
                raise ValueError("reset_to_demo takes the `start` of a collected episode, or a stored demo's number")
            if len(given) > 1:
                raise ValueError("reset_to_demo sets the task and the variation, so give it alone")
            given = start
        if given.get("task", self._simulator.task_name) != self._simulator.task_name:
            installed.find_task(given["task"], may_import=False)  # Even a restricted daemon lets any option through.
        return given.get("task", self._task), parse_variation(given.get("variation", self._variation)), start

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._require_episode("step")
        # A wrong shape is a mistake in the program. As a failed episode it would pass for a bad policy.
        action = self._actions.shaped(action, self.action_space.shape or ())
        try:
            with exit_on_native_failure(), observations.cameras_off(self._simulator.task._obs_config, switch.skips):
                observation, reward, terminated = self._simulator.task.step(self._actions.checked(action))
        except INVALID_ACTION as error:
            if self._settings.on_invalid_action == "raise":
                raise
            if self._has_blanks:
                self._observed, self._has_blanks = {**self._observed, **self._draw_cameras()}, False
            return dict(self._observed), 0.0, True, False, {"is_success": False, "invalid_action": str(error)}
        images, self._has_blanks = observations.image_fields(self._settings), switch.skips
        if switch.skips and images:
            vars(observation).update((name, np.empty_like(self._observed[name])) for name in images)
            switch.skip([getattr(observation, name) for name in images], lambda: list(self._draw_cameras().values()))
        elif images:
            switch.note_drawn()
        self._observed = observations.as_arrays(observation, self._settings)
        return dict(self._observed), float(reward), bool(terminated), False, {"is_success": self._simulator.succeeded}

    def _draw_cameras(self) -> dict[str, Any]:
        with exit_on_native_failure():
            arrays = observations.as_arrays(self._simulator.task.get_observation(), self._settings)
        switch.note_drawn()
        return {name: arrays[name] for name in observations.image_fields(self._settings)}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            return None
        if switch.skips:
            blank = np.empty((*self._settings.render_size[::-1], 3), np.uint8)
            switch.skip([blank], lambda: [self.render()])
            return blank
        switch.note_drawn()
        with exit_on_native_failure():
            return self._simulator.draw()

    def record_demo(self, layout: str = "simd") -> dict[str, Any]:
        """Tries once to solve the task and variation of the latest reset, placed anew. That ends the episode.

        Says what was recorded. `read_demo` gives the arrays, or the files of RLBench's layout, until the next reset.
        """
        self._require_episode("record_demo")
        if layout != "simd" and (layout, self._settings.observation_mode) != ("rlbench", "dataset"):
            raise ValueError('the layout is "simd", or else "rlbench" with observation_mode = "dataset"')
        self._in_episode, variation = False, self._simulator.variation
        with exit_on_native_failure():
            demo, descriptions = self._simulator.demonstrate()
        if layout == "rlbench":
            contents, self._recording = observations.as_files(demo, variation, descriptions)
        else:
            fields = [*observations.observed_fields(self._settings), "gripper_matrix", "ignore_collisions"]
            contents, self._recording = observations.as_fields(demo, fields)
        start = observations.describe_start(demo, self._simulator.task_name or self._task, variation)
        return {"length": len(demo), "descriptions": descriptions, "start": start, **contents}

    def read_demo(self, field: str, start: int, stop: int) -> Any:
        if self._recording is None:
            raise RuntimeError("this process holds no demo; call record_demo() first")
        return self._recording(field, start, stop)

    def _require_episode(self, call: str) -> None:
        if not self._in_episode:
            raise gym.error.ResetNeeded(f"call reset() before {call}()")

    def close(self) -> None:
        self._simulator.close()
