"""What a worker can tell of, and change in, MuJoCo's rendering."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import sys
from typing import Any

from simd.worker.faults import Unbuildable
from simd.worker.layers import nested_envs


def will_draw(env: Any) -> bool:
    """Whether the env is set to render with MuJoCo, which costs memory that it may not have taken yet."""
    return getattr(env, "render_mode", None) is not None and _model(env) is not None


def _model(env: Any) -> Any:
    """The env's MjModel, wherever Gymnasium, dm_control or robosuite keeps it."""
    places = ("model", "physics.model.ptr", "sim.model._model")
    for layer, path in itertools.product(nested_envs(env.unwrapped), places):
        with contextlib.suppress(Exception):
            found = operator.attrgetter(path)(layer)
            if type(found).__name__ == "MjModel" and type(found).__module__.startswith("mujoco."):
                return found
    return None


def drop_shadows_and_reflections(env: Any) -> None:
    if os.environ.get("SIMD_QUALITY_IS_SET"):  # By a launcher, in its simulator's own settings.
        return
    model = _model(env)
    if model is None:
        raise Unbuildable(
            'render_quality = "fast" is for MuJoCo and Webots envs, and no MuJoCo model was found in this one'
        )
    _simplify(model)
    mujoco: Any = sys.modules["mujoco"]
    if not hasattr(update := mujoco.mjv_updateScene, "simplifies"):

        def update_simplified(m: Any, *args: Any, **kwargs: Any) -> None:
            """robosuite compiles a new model in each reset, and draws it at once."""
            _simplify(m)
            update(m, *args, **kwargs)

        vars(update_simplified)["simplifies"] = True
        mujoco.mjv_updateScene = update_simplified


def _simplify(model: Any) -> None:
    model.light_castshadow[:] = 0
    model.mat_reflectance[:] = 0
