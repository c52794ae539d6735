"""Pictures for operators. An env in use is asked to draw only where that cannot change its run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from simd.worker import randomness

_PURE_RENDERERS = ("gymnasium.envs.mujoco.", "gymnasium.envs.classic_control.", "gymnasium_robotics.envs.")


class NoFrame(Exception):
    pass


class Frames:
    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation: Any = None
        self.was_reset = False
        self._rendered: Any = None
        self._own_viewer = False

    def render(self) -> Any:
        """For the client."""
        self.forget_preview()
        self._rendered = self._env.render()
        return self._rendered

    def look(self, in_use: bool) -> Any:
        core = self._env.unwrapped
        if not (self.was_reset or in_use):
            self.observation, self.was_reset = self._env.reset()[0], True
        picture = _picture_in(self.observation)
        if picture is not None:
            return picture
        harmless = core.render_mode == "rgb_array" and type(core).__module__.startswith(_PURE_RENDERERS)
        if self.was_reset and (harmless or not in_use):
            picture = _picture_in(self._draw(core))
        if picture is None:
            picture = _picture_in(self._rendered)
        if picture is None:
            raise NoFrame(
                "it has no picture yet: its observations hold none, and its client has rendered none"
                if in_use
                else "it renders no rgb_array frames"
            )
        return picture

    def _draw(self, core: Any) -> Any:
        mode, generators = core.render_mode, randomness.save(self._env)
        if mode != "rgb_array" and "rgb_array" not in core.metadata.get("render_modes", ()):
            return None
        viewers = getattr(getattr(core, "mujoco_renderer", None), "_viewers", None)
        self._own_viewer |= viewers == {}
        try:
            core.render_mode = "rgb_array"
            return core.render()
        finally:
            core.render_mode = mode
            randomness.restore(self._env, generators)

    def forget_preview(self) -> None:
        """MuJoCo's free camera aims at wherever the robot is at the first render, which must be the client's."""
        if self._own_viewer:
            self._own_viewer = False
            renderer = self._env.unwrapped.mujoco_renderer
            for viewer in renderer._viewers.values():
                viewer.con.free()
            renderer.close()
            renderer._viewers.clear()
            renderer.viewer = None


def _picture_in(value: Any) -> Any:
    """The first image in `value`, as height x width x 3."""
    if isinstance(value, (Mapping, tuple, list)):
        items = value.values() if isinstance(value, Mapping) else value
        return next((picture for picture in map(_picture_in, items) if picture is not None), None)
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or not 2 <= value.ndim <= 4:
        return None
    image = value[-1] if value.ndim == 4 else value[..., None] if value.ndim == 2 else value
    if image.shape[2] > 4:  # Channels, or stacked frames, come first.
        image = np.moveaxis(image if len(image) == 3 else image[-1:], 0, 2)
    if min(image.shape[:2]) < 8:
        return None
    return image[..., :3] if image.shape[2] >= 3 else np.repeat(image[..., :1], 3, axis=2)
