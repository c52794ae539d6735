"""robosuite. A hard reset builds the scene anew, so what lasts is in the env, its generators and its observables."""

from __future__ import annotations

from typing import Any

_ALWAYS_REBUILT = {"model", "viewer", "sim_state_initial", "_obs_cache"}


def _rebuilt(env: Any) -> set[str]:
    return _ALWAYS_REBUILT | {"sim", "robots"} if env.hard_reset else _ALWAYS_REBUILT


SKIPPED = {
    "robosuite.environments.base.MujocoEnv": _rebuilt,
    "robosuite.utils.observables.Observable": lambda _: {"_sensor", "_current_observed_value"},
}
HANDLES = {
    "robosuite.controllers",
    "robosuite.models",
    "robosuite.renderers",
    "robosuite.utils.binding_utils.MjRenderContext",
}
