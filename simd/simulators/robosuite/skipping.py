"""robosuite draws a camera's frame when its timer says so, and returns that frame until the next."""

from __future__ import annotations

import math
import sys
from typing import Any

from simd.worker.layers import layers, nested_envs


def keeps_time(env: Any) -> Any:
    """The robosuite env in it, if any. Benchmarks such as LIBERO hold theirs a level or two down."""
    base = sys.modules.get("robosuite.environments.base")
    return base and next((one for one in nested_envs(env) if isinstance(one, base.MujocoEnv)), None)


def latest_sample(env: Any, step: int) -> int:
    """The step of the coming ones from which to draw, so that what `step` returns was drawn."""
    core = keeps_time(env) if step else None
    if core is None:
        return step
    repeats = math.prod(vars(layer).get("action_repeat", 1) for layer in layers(env) if "env" in vars(layer))
    ticks = repeats * int(core.control_timestep / core.model_timestep)
    cameras = [one for one in core._observables.values() if one.modality == "image" and one.is_enabled()]
    return min((_latest_tick(one, core.model_timestep, (step + 1) * ticks) // ticks for one in cameras), default=step)


def _latest_tick(camera: Any, seconds: float, ticks: int) -> int:
    period, since = camera._sampling_timestep, camera._time_since_last_sample
    is_sampled, latest = camera._sampled, ticks - 1
    if camera._delayer is not sys.modules["robosuite.utils.observables"].NO_DELAY:
        return max(ticks - 2 * math.ceil(period / seconds), 0)  # A long delay puts a sample at its period's end.
    for tick in range(ticks):
        since += seconds
        if not is_sampled:
            latest, is_sampled = tick, True
        if since >= period:
            since, is_sampled = since % period, False
    return latest
