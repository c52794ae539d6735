"""Draws one frame with the GL backend that the environment names, and prints what drew it.

With the argument "devices" it lists EGL's devices instead, and opens none.
"""

from __future__ import annotations

import importlib.util
import json
import os

from simd.worker import gl
from simd.worker.bootstrap.startup import loaded_files

_SCENE = """
<mujoco><worldbody>
  <light pos="0 0 3"/><geom type="sphere" size="1" rgba="1 0 0 1"/>
</worldbody></mujoco>
"""


def _resident_bytes() -> int:
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _draw() -> dict[str, object]:
    if importlib.util.find_spec("mujoco") is None:
        return {"no_mujoco": True}
    import mujoco

    model = mujoco.MjModel.from_xml_string(_SCENE)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    before = _resident_bytes()
    renderer = mujoco.Renderer(model, 32, 32)
    renderer.update_scene(data)
    if renderer.render()[16, 16, 0] == 0:
        return {"problem": "the test frame came out black"}
    return {**(gl.current_renderer() or {"renderer": "unknown"}), "context_bytes": _resident_bytes() - before}


def main(question: str = "draw") -> None:
    result: dict[str, object]
    try:
        result = _draw() if question == "draw" else {"devices": gl.describe_devices()}
    except Exception as error:
        result = {"problem": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    print("\nsimd-probe", json.dumps({**result, "files": loaded_files()}), flush=True)
    os._exit(0)  # Tearing down a broken context only adds noise.
