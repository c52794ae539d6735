"""The one CoppeliaSim of this process, and the task that is loaded in it."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pyrep.const import RenderMode
from pyrep.objects.dummy import Dummy
from pyrep.objects.vision_sensor import VisionSensor
from rlbench.demo import Demo
from rlbench.environment import Environment

from simd.simulators.rlbench import installed
from simd.simulators.rlbench.observations import DemoFailed, observation_config
from simd.simulators.rlbench.settings import Settings
from simd.worker.building.import_hooks import patch

_NATIVE_FAILURE = "V-REP"


@contextlib.contextmanager
def exit_on_native_failure() -> Iterator[None]:
    """After a failed call into the library the scene may be gone, and only a new process fixes that."""
    try:
        yield
    except RuntimeError as error:
        if _NATIVE_FAILURE not in str(error):
            raise
        traceback.print_exc()
        print("CoppeliaSim's scene cannot be trusted after this, so the worker exits.", file=sys.stderr, flush=True)
        os._exit(os.EX_SOFTWARE)


class Simulator:
    def __init__(self, settings: Settings, action_mode: Any, dataset_root: str) -> None:
        self._settings, self._action_mode, self._dataset_root = settings, action_mode, dataset_root
        self._environment = Environment(
            action_mode=action_mode,
            dataset_root=dataset_root,
            obs_config=observation_config(settings),
            headless=True,
            robot_setup=settings.robot,
            **settings.scene,
        )
        self._environment.launch()
        self.action_size = int(self._environment.action_shape[0])
        self.task_name: str | None = None
        self.task: Any = None
        self.variation, self.succeeded = 0, False
        self._descriptions: list[str] = []
        self._camera: Any = None

    def load(self, name: str) -> None:
        if name != self.task_name:
            task_class = installed.find_task(name)
            self.task_name = None  # The old one is gone even if the new one fails to load.
            self.task, self.task_name = self._environment.get_task(task_class), name
            patch(self.task._task, "success", self._keep_verdict)
            patch(self.task, "reset", self._keep_descriptions)

    def _keep_verdict(self, success: Any) -> Any:
        """A step does not say whether it succeeded, and to ask again would move the task's conditions on."""
        verdict = success()
        self.succeeded = bool(verdict[0])
        return verdict

    def _keep_descriptions(self, reset: Any, *args: Any, **kwargs: Any) -> Any:
        """get_demos resets, and drops them."""
        result = reset(*args, **kwargs)
        self._descriptions = list(result[0])
        return result

    def reset(self, variation: int | str) -> Any:
        """Each kind of reset gives the descriptions and the observation."""
        self._set_variation(self.task.sample_variation() if variation == "random" else variation)
        return self.task.reset()

    def reset_to(self, variation: int, random_seed: tuple[Any, ...], attempts: int | None) -> Any:
        """The demo has only what either version's reset_to_demo reads."""
        self._set_variation(variation)
        demo = Demo([SimpleNamespace(misc={"variation_index": variation})], random_seed)
        demo.num_reset_attempts = attempts
        return self.task.reset_to_demo(demo)

    def _set_variation(self, variation: int | str) -> None:
        self.task.set_variation(variation)
        self.variation = int(variation)

    def reset_to_stored(self, variation: int | str, number: int) -> Any:
        if not self._dataset_root:
            raise ValueError("reset_to_demo takes a number only where the config names a dataset_root")
        mixed = variation == "random"
        if mixed and not installed.FORK:
            raise ValueError(
                "stored demos are numbered within a variation, so name one; only the fork reads all_variations"
            )
        task, folder = self.task.get_name(), "all_variations" if mixed else f"variation{variation}"
        there = sorted(path.parent.name for path in Path(self._dataset_root, task).glob("*/episodes"))
        if folder not in there:
            hint = ', which variation = "all" reads' if there == ["all_variations"] else ""
            raise ValueError(
                f"{self._dataset_root} has no {folder} of {task}; it has {', '.join(there) or 'none'}{hint}"
            )
        self.task.set_variation(-1 if mixed else variation)
        found = self.task.get_demos(1, image_paths=True, random_selection=False, from_episode_number=number)
        if not found:
            raise ValueError(f"{self._dataset_root} has no demo {number} of {task} in {folder}")
        # The fork's datasets, and older ones, do not record the attempts.
        demo, attempts = found[0], getattr(found[0], "num_reset_attempts", None)
        return self.reset_to(int(demo.variation_number if mixed else variation), demo.random_seed, attempts)

    def demonstrate(self) -> tuple[Any, list[str]]:
        """One try at a live demo, and the descriptions of its episode."""
        try:
            with _bad_demo_reasons() as reasons:
                return self.task.get_demos(1, live_demos=True, max_attempts=1)[0], self._descriptions
        except RuntimeError:
            if not reasons:
                raise
            raise DemoFailed(reasons[-1]) from None
        finally:
            # A demo turns position control on, and a failed one leaves it so.
            self._action_mode.arm_action_mode.set_control_mode(self.task._robot)

    def draw(self) -> Any:
        if self._camera is None:
            # Handled explicitly, or it would be drawn at every physics step.
            self._camera = VisionSensor.create(
                self._settings.render_size,
                explicit_handling=True,
                render_mode=RenderMode[self._settings.renderer.upper()],
            )
            self._camera.set_pose(Dummy("cam_cinematic_placeholder").get_pose())
        self._camera.handle_explicitly()
        return np.clip(self._camera.capture_rgb() * 255, 0, 255).astype(np.uint8)

    def close(self) -> None:
        self._environment.shutdown()


@contextlib.contextmanager
def _bad_demo_reasons() -> Iterator[list[str]]:
    """RLBench swallows whatever ended a demo, and only logs it."""
    reasons: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if not record.getMessage().startswith("Bad demo. "):
            return record.levelno >= level
        reasons.append(record.getMessage())
        return False

    root = logging.getLogger()
    level = root.level
    root.setLevel(min(level, logging.INFO))
    root.addFilter(keep)
    try:
        yield reasons
    finally:
        root.removeFilter(keep)
        root.setLevel(level)
