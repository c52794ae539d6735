"""simd's own view of a MuJoCo scene, for operators.

The env's viewer would not do: its free camera aims at wherever the robot is at the first render, and some
envs' render() runs mj_forward. The drawing is on another thread, so that it holds up no step, and so that
whichever GL context is current on the env's thread stays current.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import os
import queue
import sys
import threading
from concurrent.futures import Future
from typing import Any

import numpy as np

THREAD_NAME = "simd-camera"
_IDLE_SECONDS = 10.0
_DEFAULT_SIDE = 480
_SHADOW_PIXELS = 2048
_SPARE_GEOMS = 1000


class Camera:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._picture: Future[Any] | None = None
        self._model: Any = None
        """The one that the thread has a context for."""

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
            self._model = model
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
            self._thread.start()
        return self._picture

    def _serve(self) -> None:
        canvas = _Canvas()
        while job := self._next_job(canvas):
            model, scene, size, picture = job
            try:
                if model is not None:
                    canvas.open(model, *size)
                    # Exit handlers run last first, and MuJoCo's, which ends EGL, may be only this new.
                    atexit.unregister(self._stop)
                    atexit.register(self._stop)
                picture.set_result(canvas.draw(scene))
            except Exception as error:
                self._model = None
                canvas.close()
                picture.set_exception(error)
            del job, model, scene
        canvas.close()

    def _next_job(self, canvas: _Canvas) -> Any:
        """Gives the context's memory back once nobody is looking."""
        with contextlib.suppress(queue.Empty):
            return self._jobs.get(timeout=_IDLE_SECONDS)
        with self._lock:
            idle = self._jobs.empty()
            if idle:
                self._model = None
        if idle:
            canvas.close()
        return self._jobs.get()

    def _stop(self) -> None:
        self._jobs.put(None)
        if self._thread:
            self._thread.join()


class _Canvas:
    """A GL context, which only the thread that opened it may use."""

    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()

    def open(self, model: Any, width: int, height: int) -> None:
        import mujoco

        self.close()
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        model.vis.quality.shadowsize = min(model.vis.quality.shadowsize, _SHADOW_PIXELS)
        gl = mujoco.GLContext(width, height)
        self._opened.callback(gl.free)
        gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._opened.callback(self._context.free)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._viewport = mujoco.MjrRect(0, 0, width, height)

    def draw(self, scene: Any) -> Any:
        import mujoco

        pixels = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_render(self._viewport, scene, self._context)
        mujoco.mjr_readPixels(pixels, None, self._viewport, self._context)
        return pixels[::-1]

    def close(self) -> None:
        self._opened.close()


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
