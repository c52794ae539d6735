"""Pictures for operators. An env in use is asked to draw only where that cannot change its run."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Callable

from simd.worker import faults
from simd.worker.carrying import generators
from simd.worker.preview.camera import Camera
from simd.worker.spec import WorkerSpec
from simd_client.video import pictures_in
from simd_client.wire.control import Message
from simd_client.wire.encoding import to_base64

_PURE_RENDERERS = "gymnasium.envs.classic_control."


class NoFrame(Exception):
    pass


class Frames:
    def __init__(self, env: Any, spec: WorkerSpec) -> None:
        self._env, self._spec = env, spec
        self.observation: Any = None
        self.was_reset = False
        self._rendered: Any = None
        self._camera = Camera(env.unwrapped)

    def render(self) -> Any:
        """For the client."""
        self._rendered = self._env.render()
        return self._rendered

    def answer(self, request: Message, send: Callable[[Message], None]) -> None:
        """Sends a `frame` or a `problem`, perhaps later and from another thread."""
        try:
            picture = self._look(request["in_use"], request["spare_memory"], request["spare_time"])
            if isinstance(picture, Future):
                picture.add_done_callback(lambda drawn: send(self._report(drawn.exception() or drawn.result())))
                return
        except Exception as error:
            picture = error
        send(self._report(picture))

    def _report(self, outcome: Any) -> Message:
        if isinstance(outcome, NoFrame):
            return {"problem": str(outcome)}
        if isinstance(outcome, Exception):
            return {"problem": f"rendering failed: {faults.for_operators(outcome, self._spec)}"}
        return {"frame": to_base64(outcome)}

    def _look(self, in_use: bool, spare_memory: bool, spare_time: bool) -> Any:
        picture = _picture_in(self.observation)
        if picture is not None:
            return picture
        core, lack = self._env.unwrapped, "its observations hold no picture"
        if self._camera.sees_scene:
            if spare_memory or self._camera.is_open or not in_use:
                return self._camera.shoot(self.was_reset)
            lack = "drawing could take it over a memory limit"
        elif not in_use:
            picture, lack = self._draw(core), "it renders no rgb_array frames"
        elif self.was_reset and type(core).__module__.startswith(_PURE_RENDERERS):
            picture = self._draw(core) if spare_memory and spare_time else None
            lack = "drawing could take it over a memory limit or a timeout"
        if picture is None:
            picture = _picture_in(self._rendered)
        if picture is None:
            raise NoFrame(f"{lack}, and its client has rendered none" if in_use else lack)
        return picture

    def _draw(self, core: Any) -> Any:
        mode = getattr(core, "render_mode", None)
        modes = (getattr(core, "metadata", None) or {}).get("render_modes", ())  # robosuite has neither.
        with generators.preserved(vars(vars(core).get("legacy_core", core)).values()):
            if not self.was_reset:
                self.observation, self.was_reset = self._env.reset()[0], True
            picture = _picture_in(self.observation)
            if picture is None and "rgb_array" in (mode, *modes):
                picture = _picture_in(core.render() if mode == "rgb_array" else _render_as_rgb_array(core))
            return picture


def _render_as_rgb_array(core: Any) -> Any:
    mode, core.render_mode = core.render_mode, "rgb_array"
    try:
        return core.render()
    finally:
        core.render_mode = mode


def _picture_in(value: Any) -> Any:
    return next(pictures_in(value), None)
