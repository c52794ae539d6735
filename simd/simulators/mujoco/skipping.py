"""Skips at MuJoCo's own drawing calls, which robosuite, dm_control, Meta-World and Gymnasium all go through."""

from __future__ import annotations

import copy
import ctypes
import functools
import itertools
import sys
import threading
from typing import Any

import numpy as np

from simd.worker.preview import THREAD_NAME
from simd.worker.skipping.blanks import SMALLEST_SIDE, switch

_POSES = ("qpos", "geom_xpos", "site_xpos", "cam_xpos", "light_xpos")
_LOOKS = ("geom_rgba", "geom_size", "mat_rgba", "site_rgba", "site_size", "cam_fovy", "light_diffuse")
_USERS_OF_GL = ("mujoco", "OpenGL", "glfw", "dm_control._render", "robosuite.renderers")
_MAKE_CURRENT = ("eglMakeCurrent", "OSMesaMakeCurrent", "make_context_current")


def intercept() -> None:
    """Does nothing until the env has imported MuJoCo, nor a second time."""
    mujoco = sys.modules.get("mujoco")
    if mujoco and hasattr(mujoco, "mjr_render") and not isinstance(getattr(mujoco.mjr_render, "__self__", 0), _Calls):
        calls = _Calls(mujoco)
        for module, name in itertools.product((mujoco, sys.modules.get("mujoco._render")), _Calls.NAMES):
            if hasattr(module, name):  # mujoco.Renderer may go to the second.
                setattr(module, name, getattr(calls, name))


def stop_using_gl() -> None:
    """In a copy of the process, where GL does not work."""
    for name, module in list(sys.modules.items()):
        for key in list(getattr(module, "__dict__", ())) if name.startswith(_USERS_OF_GL) else ():
            if key in _MAKE_CURRENT or (key.startswith("mjr_") and key not in _Calls.NAMES):
                setattr(module, key, lambda *_, **__: True)


class _Calls:
    """Their arguments are named as MuJoCo's are, since callers use the names."""

    NAMES = ("mjv_updateScene", "mjr_render", "mjr_overlay", "mjr_readPixels")

    def __init__(self, mujoco: Any) -> None:
        self._update, self._render, self._overlay, self._read = (getattr(mujoco, name) for name in self.NAMES)
        self._segments = int(mujoco.mjtRndFlag.mjRND_IDCOLOR)
        self._scene: _Scene | None = None
        self._undrawn: _Frame | None = None
        self._could_skip = False

    def mjv_updateScene(self, m: Any, d: Any, opt: Any, pert: Any, cam: Any, catmask: Any, scn: Any) -> None:
        if not (_is_the_envs() and switch.skips):
            self._update(m, d, opt, pert, cam, catmask, scn)
            return
        again = functools.partial(self._update, m, d, copy.copy(opt), pert, copy.copy(cam), catmask, scn)
        self._update(m, d, opt, pert, cam, catmask, scn)
        self._scene = _Scene(m, d, scn, again)
        switch.until_cleared.callback(self._forget)

    def _forget(self) -> None:
        """A model or a context that the env drops must be freed then, and not later."""
        self._scene = self._undrawn = None

    def mjr_render(self, viewport: Any, scn: Any, con: Any) -> None:
        if _is_the_envs():
            self._undrawn = None
            # A segmentation's colours are indices, which a blank would put out of range.
            self._could_skip = not scn.flags[self._segments] and min(viewport.width, viewport.height) >= SMALLEST_SIDE
            if switch.skips and self._could_skip:
                scene = self._scene if self._scene and self._scene.is_still(scn) else None
                self._undrawn = _Frame(scene, con, functools.partial(self._render, viewport, scn, con))
                switch.until_cleared.callback(self._forget)
                return
        if not switch.is_pretending:
            self._render(viewport, scn, con)

    def mjr_overlay(self, *args: Any, **kwargs: Any) -> None:
        if self._undrawn and _is_the_envs():
            self._undrawn.calls.append(functools.partial(self._overlay, *args, **kwargs))
        elif not switch.is_pretending:
            self._overlay(*args, **kwargs)

    def mjr_readPixels(self, rgb: Any, depth: Any, viewport: Any, con: Any) -> None:
        undrawn = self._undrawn if _is_the_envs() else None
        if undrawn is None and switch.is_pretending:
            for frame in _as_frames(rgb, depth, viewport):
                frame.fill(0)
            return
        if undrawn is None:
            self._read(rgb, depth, viewport, con)
            if switch.is_running and _is_the_envs() and self._could_skip:
                switch.note_drawn()
            return
        has_rgb, has_depth = rgb is not None, depth is not None

        def draw() -> list[Any] | None:
            if not undrawn.draw():
                return None
            size = viewport.width * viewport.height
            late = np.empty(3 * size, np.uint8) if has_rgb else None, np.empty(size, np.float32) if has_depth else None
            self._read(*late, viewport, con)
            return _as_frames(*late, viewport)

        switch.skip(_as_frames(rgb, depth, viewport), draw)


class _Scene:
    """How to fill a scene again. Cameras share one, and a copy would take longer than a step."""

    def __init__(self, model: Any, data: Any, scene: Any, update: Any) -> None:
        self._model, self._data, self._scene, self._update = model, data, scene, update
        self._world, self._geoms, self._flags = self._read_world(), scene.ngeom, scene.flags.copy()

    def _read_world(self) -> list[bytes]:
        arrays = [getattr(self._data, name) for name in _POSES] + [getattr(self._model, name) for name in _LOOKS]
        return [array.tobytes() for array in arrays]

    def is_still(self, scene: Any) -> bool:
        """Whether it is all that is about to be drawn. The env may have added markers."""
        self._flags = scene.flags.copy()
        return scene is self._scene and scene.ngeom == self._geoms

    def draw(self, calls: list[Any]) -> bool:
        if self._read_world() != self._world:
            return False
        flags = self._scene.flags.copy()
        self._update()
        self._scene.flags[:] = self._flags
        for call in calls:
            call()
        self._scene.flags[:] = flags
        return True


class _Frame:
    def __init__(self, scene: _Scene | None, context: Any, render: Any) -> None:
        self._scene, self._context, self._gl, self.calls = scene, context, _current_gl(), [render]

    def draw(self) -> bool:
        """Only if it would be the same frame."""
        is_usable = self._gl and self._gl == _current_gl() and self._context.offWidth  # A freed one has no width.
        return bool(is_usable and self._scene and self._scene.draw(self.calls))


def _is_the_envs() -> bool:
    """An operator's picture may be drawn meanwhile. The env's own may be drawn on a thread too, as dm_control's are."""
    return threading.current_thread().name != THREAD_NAME


def _current_gl() -> int | None:
    platform = None if switch.is_pretending else getattr(sys.modules.get("OpenGL.platform"), "PLATFORM", None)
    context = platform and platform.GetCurrentContext()
    return ctypes.cast(context, ctypes.c_void_p).value if context else None


def _as_frames(rgb: Any, depth: Any, viewport: Any) -> list[Any]:
    """Views of the buffers, which may be flat."""
    shapes = ((viewport.height, viewport.width, 3), (viewport.height, viewport.width))
    return [
        buffer.reshape(-1)[: np.prod(shape)].reshape(shape)
        for buffer, shape in zip((rgb, depth), shapes)
        if buffer is not None
    ]
