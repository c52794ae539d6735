"""Runs a script of simd's on a stand-in for EGL, which lists the cards in reverse and then a software device.

There is no OSMesa, and no MuJoCo to import. Each draw is noted in FAKE_NVML/draws. A device cannot be opened
while FAKE_NVML/broken-NUMBER exists.
"""

import os
import runpy
import sys
from pathlib import Path

from simd.worker.bootstrap import probe

DEVICES = [
    {"renderer": "Card B", "software": False, "nvidia": True, "pci": "0000:02:00.0"},
    {"renderer": "Card A", "software": False, "nvidia": True, "uuid": "GPU-aaaaaaaa"},
    {"renderer": "llvmpipe", "software": True, "nvidia": False},
]


def draw():
    if os.environ["MUJOCO_GL"] != "egl":
        return {"problem": "not installed"}
    folder, number = Path(os.environ["FAKE_NVML"]), os.environ.get("MUJOCO_EGL_DEVICE_ID", "0")
    with open(folder / "draws", "a") as draws:
        draws.write(number)
    if (folder / f"broken-{number}").exists():
        return {"problem": "cannot initialise the device"}
    return {**DEVICES[int(number)], "context_bytes": 0}


probe._draw, probe.gl.describe_devices = draw, lambda: DEVICES
sys.modules["mujoco"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
