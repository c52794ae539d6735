"""An env whose child process takes VRAM from the stand-in for NVML."""

import json
import os
import subprocess
from pathlib import Path

from probes import Counter

from simd.worker import gl
from simd.worker.building import graphics


class Renderer(Counter):
    def __init__(self, start_mb=50, leak_mb=0, lands_on=None, lists="graphics"):
        super().__init__(length=1)
        self.child = subprocess.Popen(["sleep", "600"])
        self.gpu = "ab".index(os.environ["CUDA_VISIBLE_DEVICES"][-1]) if lands_on is None else lands_on
        self.leak_mb, self.lists = leak_mb, lists
        self.take(start_mb)

    def take(self, mb):
        os.environ[f"MB_OF_{self.child.pid}"] = str(mb)  # Not an attribute, which a recycle would carry.
        path = Path(os.environ["FAKE_NVML"], str(self.child.pid))
        path.write_text(json.dumps({"gpu": self.gpu, "bytes": mb and mb * 10**6, "lists": self.lists}))
        path.rename(path.with_suffix(".json"))

    def reset(self, **kwargs):
        if self.leak_mb:
            self.take(int(os.environ[f"MB_OF_{self.child.pid}"]) + self.leak_mb)
        return super().reset(**kwargs)


class LateRenderer(Renderer):
    """Like a MuJoCo env, it has no GL context and no VRAM until its first frame."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None, **kwargs):
        super().__init__(**kwargs)
        self.render_mode = render_mode
        Path(os.environ["FAKE_NVML"], f"{self.child.pid}.json").unlink()
        graphics.will_draw = lambda env: True

    def render(self):
        self.take(500)
        gl.current_renderer = lambda: {"renderer": "Card", "uuid": None, "pci": None}
