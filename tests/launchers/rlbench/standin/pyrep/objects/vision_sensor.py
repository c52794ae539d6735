import numpy as np

from pyrep import library
from pyrep.const import RenderMode

drawn_at_every_step = []


class VisionSensor:
    """Its picture is black until it has been aimed and drawn."""

    @staticmethod
    def create(resolution, explicit_handling=False, *, render_mode=RenderMode.OPENGL3):
        library.call()
        assert isinstance(render_mode, RenderMode)
        sensor = VisionSensor()
        sensor._image = np.zeros((resolution[1], resolution[0], 3), np.float32)
        sensor._explicit, sensor._aimed = explicit_handling, False
        if not explicit_handling:
            drawn_at_every_step.append(sensor)
        return sensor

    def set_pose(self, pose):
        self._aimed = len(pose) == 7

    def handle_explicitly(self):
        if not self._explicit:
            raise RuntimeError("explicit handling is off")
        self.draw()

    def draw(self):
        library.draw()
        self._image[:] = np.linspace(0, 1, self._image.shape[1])[:, None] * self._aimed

    def capture_rgb(self):
        return self._image.copy()
