"""Pictures for operators. An env in use is asked to draw only where that cannot change its run."""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import queue
import sys
import threading
from concurrent.futures import Future
from typing import Any, Callable

import numpy as np

from simd.worker import faults
from simd.worker.carrying import generators
from simd.worker.layers import unadapted
from simd.worker.spec import WorkerSpec
from simd_client.video import pictures_in
from simd_client.wire.control import Message
from simd_client.wire.encoding import to_base64

_PURE_RENDERERS = "gymnasium.envs.classic_control."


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
        if isinstance(outcome, str):
            return {"problem": outcome}
        if isinstance(outcome, Exception):
            return {"problem": f"rendering failed: {faults.for_operators(outcome, self._spec)}"}
        return {"frame": to_base64(outcome)}

    def _look(self, in_use: bool, spare_memory: bool, spare_time: bool) -> Any:
        """A picture, the Future of one, or a text that says why there is none."""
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
            return f"{lack}, and its client has rendered none" if in_use else lack
        return picture

    def _draw(self, core: Any) -> Any:
        mode = getattr(core, "render_mode", None)
        modes = (getattr(core, "metadata", None) or {}).get("render_modes", ())  # robosuite has neither.
        with generators.preserved(vars(unadapted(core)).values()):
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


THREAD_NAME = "simd-camera"
_IDLE_SECONDS = 10.0
_DEFAULT_SIDE = 480
_SHADOW_PIXELS = 2048
_SPARE_GEOMS = 1000


class Camera:
    """simd's own view of a MuJoCo scene.

    The env's viewer would not do: its free camera aims at wherever the robot is at the first render, and some
    envs' render() runs mj_forward. The drawing is on another thread, so that it holds up no step, and so that
    whichever GL context is current on the env's thread stays current.
    """

    def __init__(self, core: Any) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._picture: Future[Any] | None = None
        self._model: Any = None
        """The one that the thread has a context for. Without one, no thread takes jobs."""

    @property
    def sees_scene(self) -> bool:
        mujoco, held = sys.modules.get("mujoco"), vars(self._core)
        return (
            mujoco is not None
            and os.environ.get("MUJOCO_GL") in ("egl", "osmesa")
            and isinstance(held.get("model"), mujoco.MjModel)
            and isinstance(held.get("data"), mujoco.MjData)
        )

    @property
    def is_open(self) -> bool:
        """Whether it has taken the memory that it needs."""
        return self._model is not None

    def shoot(self, posed: bool) -> Future[Any]:
        """Notes where everything is now. `posed` is false until a reset has worked that out."""
        import mujoco

        if self._picture and not self._picture.done():
            return self._picture
        model, data, settings = self._core.model, self._core.data, vars(self._core).get("mujoco_renderer")
        if not posed:
            data = copy.copy(data)
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_camlight(model, data)
        scene, view = mujoco.MjvScene(model, model.ngeom + _SPARE_GEOMS), _aim(model, data, settings)
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, view, mujoco.mjtCatBit.mjCAT_ALL, scene)
        size = [getattr(settings, side, None) or _DEFAULT_SIDE for side in ("width", "height")]
        self._picture = Future()
        with self._lock:
            self._jobs.put((None if model is self._model else copy.copy(model), scene, size, self._picture))
            if self._model is None:
                self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                self._thread.start()
            self._model = model
        return self._picture

    def _serve(self) -> None:
        """Ends once nobody is looking, and so gives the context's memory back."""
        with contextlib.ExitStack() as opened:
            for model, scene, size, picture in iter(self._next_job, None):
                try:
                    if model is not None:
                        opened.close()
                        draw = _open_canvas(opened, model, *size)
                        # Exit handlers run last first, and MuJoCo's, which ends EGL, may be only this new.
                        atexit.unregister(self._stop)
                        atexit.register(self._stop)
                    picture.set_result(draw(scene))
                except Exception as error:
                    with self._lock:
                        self._model = None
                    picture.set_exception(error)
                    return

    def _next_job(self) -> Any:
        with contextlib.suppress(queue.Empty):
            return self._jobs.get(timeout=_IDLE_SECONDS)
        with self._lock:
            if not self._jobs.empty():
                return self._jobs.get()
            self._model = None

    def _stop(self) -> None:
        self._jobs.put(None)
        if self._thread:
            self._thread.join()


def _open_canvas(opened: contextlib.ExitStack, model: Any, width: int, height: int) -> Callable[[Any], Any]:
    """Gives what draws a scene. Only this thread may use it."""
    import mujoco

    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, _SHADOW_PIXELS)
    gl = mujoco.GLContext(width, height)
    opened.callback(gl.free)
    gl.make_current()
    context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
    opened.callback(context.free)
    mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)

    def draw(scene: Any) -> Any:
        viewport, pixels = mujoco.MjrRect(0, 0, width, height), np.empty((height, width, 3), np.uint8)
        mujoco.mjr_render(viewport, scene, context)
        mujoco.mjr_readPixels(pixels, None, viewport, context)
        return pixels[::-1]

    return draw


def _aim(model: Any, data: Any, settings: Any) -> Any:
    """The camera that the env chose, or else one that keeps the robot in view."""
    import mujoco

    view, chosen = mujoco.MjvCamera(), getattr(settings, "camera_id", None)
    if chosen is None or chosen < 0:
        chosen = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    if chosen >= 0:
        view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, chosen
        return view
    view.lookat[:], view.distance = np.median(data.geom_xpos, axis=0), model.stat.extent
    for name, value in (getattr(settings, "default_cam_config", None) or {}).items():
        setattr(view, name, value)
    return view
