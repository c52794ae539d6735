"""dm_control. Its tasks are ordinary objects, and under its `Physics` lie MuJoCo's model and data."""

from __future__ import annotations

from typing import Any

_CACHES = {"_named", "_contexts", "_contexts_lock", "_warnings", "_warnings_before", "_new_warnings"}


def _all_but_the_struct(wrapper: Any) -> set[str]:
    return set(vars(wrapper)) - {"_model", "_data"}


SKIPPED = {
    "dm_control.mujoco.engine.Physics": lambda _: _CACHES,
    "dm_control.mujoco.wrapper.core.MjModel": _all_but_the_struct,
    "dm_control.mujoco.wrapper.core.MjData": _all_but_the_struct,
    # Composer compiles a new physics in each reset, and makes these anew for it.
    "dm_control.composer.environment._CommonEnvironment": lambda _: {
        "_physics",
        "_physics_proxy",
        "_observation_updater",
        "_hooks",
    },
}
HANDLES = {"dm_control._render", "dm_control.mujoco.index"}
