"""The current GL context, which simulators set once and then take for granted."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys
from ctypes import byref, c_int, c_void_p
from typing import Any

_EGL_DRAW, _EGL_READ = 0x3059, 0x305A
_GL_FLOAT = 0x1406  # How MuJoCo and dm_control both lay out OSMesa's buffer.
_OSMESA = ("OpenGL.osmesa", "OSMesaDestroyContext")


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
        if not (saved and self._make_current(*saved)):  # It may have been destroyed since.
            self._make_current(self._display(), None, None, None)
        self._error()  # PyOpenGL would blame a failure on the env's next call.


class _OsMesa:
    def __init__(self, module: Any, library: Any) -> None:
        self.current = _function(library, "OSMesaGetCurrentContext", c_void_p)
        self._buffer = _function(library, "OSMesaGetColorBuffer", ctypes.c_ubyte, *[c_void_p] * 5)
        self._make_current = _function(library, "OSMesaMakeCurrent", ctypes.c_ubyte, c_void_p, c_void_p, *[c_int] * 3)
        self._alive: set[int | None] = set()
        """Unlike EGL, it would crash on a context that has been destroyed."""
        module.OSMesaDestroyContext = functools.partial(self._destroy, module.OSMesaDestroyContext)

    def _destroy(self, destroy: Any, context: Any) -> None:
        self._alive.discard(ctypes.cast(context, c_void_p).value)
        destroy(context)

    def save(self) -> tuple[Any, ...]:
        width, height, buffer = c_int(), c_int(), c_void_p()
        self._buffer(self.current(), byref(width), byref(height), byref(c_int()), byref(buffer))
        self._alive.add(self.current())
        return self.current(), buffer.value, _GL_FLOAT, width.value, height.value

    def restore(self, saved: tuple[Any, ...] | None) -> None:
        self._make_current(*(saved if saved and saved[0] in self._alive else (None, None, _GL_FLOAT, 0, 0)))


class GlContexts:
    def __init__(self) -> None:
        self._backend = os.environ.get("MUJOCO_GL")
        self._gl: _Egl | _OsMesa | None = None
        self._of_envs: dict[int, tuple[Any, ...]] = {}
        self._before_collection: tuple[Any, ...] | None = None

    def hide_from_finalizers(self) -> None:
        """A dropped renderer, as robosuite's after a reset, frees its buffers in whichever context is current."""
        gc.callbacks.append(self._on_collection)
        os.register_at_fork(after_in_child=self._forget_gl)

    def _forget_gl(self) -> None:
        self._gl = self._backend = None  # It does not survive a fork.

    def _on_collection(self, phase: str, _: object) -> None:
        if gl := self._gl or self._find_gl():
            if phase == "start" and gl.current():
                self._before_collection = gl.save()
                gl.restore(None)
            elif self._before_collection:
                gl.restore(self._before_collection)
                self._before_collection = None

    def switch(self, left: int, entered: int) -> None:
        """Between envs that share a process, each of which gets back the context that it left current."""
        gl = self._gl or self._find_gl()
        if gl is None or not (gl.current() or self._of_envs):
            return
        if gl.current():
            self._of_envs[left] = gl.save()
        else:
            self._of_envs.pop(left, None)
        gl.restore(self._of_envs.get(entered))

    def _find_gl(self) -> _Egl | _OsMesa | None:
        name, sign = ("OpenGL.EGL", "eglMakeCurrent") if self._backend == "egl" else _OSMESA
        if self._backend in ("egl", "osmesa") and hasattr(module := sys.modules.get(name), sign):
            platform = sys.modules["OpenGL.platform"].PLATFORM
            self._gl = _Egl(platform.EGL) if self._backend == "egl" else _OsMesa(module, platform.GL)
        return self._gl
