"""Lets envs that share a process each keep its own GL context current, as it would if it were alone.

Most make theirs current only once. Without this they would draw with a neighbour's, and get black frames once
that neighbour closed.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from ctypes import byref, c_int, c_void_p
from typing import Any

from simd.worker.notices import warn_trainer

_EGL_DRAW, _EGL_READ = 0x3059, 0x305A
_GL_FLOAT = 0x1406  # How MuJoCo and dm_control both lay out OSMesa's buffer.


def _function(library: Any, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


class _Egl:
    def __init__(self, library: Any) -> None:
        self.current = _function(library, "eglGetCurrentContext", c_void_p)
        self._display = _function(library, "eglGetCurrentDisplay", c_void_p)
        self._surface = _function(library, "eglGetCurrentSurface", c_void_p, c_int)
        self._make_current = _function(library, "eglMakeCurrent", c_int, *[c_void_p] * 4)
        self._error = _function(library, "eglGetError", c_int)

    def save(self) -> tuple[Any, ...]:
        return self._display(), self._surface(_EGL_DRAW), self._surface(_EGL_READ), self.current()

    def restore(self, saved: tuple[Any, ...] | None) -> None:
        self._make_current(*(saved or (self._display(), None, None, None)))
        self._error()  # PyOpenGL would blame a failure on the env's next call.


class _OsMesa:
    def __init__(self, library: Any) -> None:
        self.current = _function(library, "OSMesaGetCurrentContext", c_void_p)
        self._buffer = _function(library, "OSMesaGetColorBuffer", ctypes.c_ubyte, *[c_void_p] * 5)
        self._make_current = _function(library, "OSMesaMakeCurrent", ctypes.c_ubyte, c_void_p, c_void_p, *[c_int] * 3)

    def save(self) -> tuple[Any, ...]:
        width, height, buffer = c_int(), c_int(), c_void_p()
        self._buffer(self.current(), byref(width), byref(height), byref(c_int()), byref(buffer))
        return self.current(), buffer.value, _GL_FLOAT, width.value, height.value

    def restore(self, saved: tuple[Any, ...] | None) -> None:
        self._make_current(*(saved or (None, None, _GL_FLOAT, 0, 0)))


class GlSwitch:
    def __init__(self) -> None:
        self._gl: _Egl | _OsMesa | None = None
        self._saved: dict[int, tuple[Any, ...]] = {}
        self._place, self._context, self._first_steps = 0, None, 20

    def __call__(self, place: int) -> None:
        """Before each call to the env at `place`."""
        left, self._place = self._place, place
        gl = self._gl or self._find_gl()
        if gl is None or left == place or not (gl.current() or self._saved):
            return
        if self._context and gl.current() != self._context:
            gc.collect()  # What it dropped with its old context must not be freed in a neighbour's.
        if gl.current():
            self._saved[left] = gl.save()
        else:
            self._saved.pop(left, None)
        gl.restore(self._saved.get(place))
        self._context = gl.current()

    def watches_steps(self, may_draw: bool) -> bool:
        """Asking GL costs a tenth of a cheap step, so it stops for envs that show no sign of drawing."""
        self._first_steps -= 1
        return may_draw or self._first_steps > 0 or self._is_in_use()

    def check_unwatched_steps(self) -> None:
        if self._is_in_use():
            warn_trainer(
                "an env with no render_mode first drew in a late step, in a process that it shares, so its frames may "
                "be wrong. Give it a render_mode, or use envs_per_process=1."
            )

    def _is_in_use(self) -> bool:
        gl = self._gl or self._find_gl()
        return bool(self._saved or (gl and gl.current()))

    def _find_gl(self) -> _Egl | _OsMesa | None:
        platform = getattr(sys.modules.get("OpenGL.platform"), "PLATFORM", None)
        if platform:
            self._gl = _Egl(platform.EGL) if os.environ["MUJOCO_GL"] == "egl" else _OsMesa(platform.GL)
        return self._gl


def switcher(envs: int) -> GlSwitch | None:
    """What to call with an env's place before each call to it, if anything."""
    return GlSwitch() if envs > 1 and os.environ.get("MUJOCO_GL") in ("egl", "osmesa") else None
