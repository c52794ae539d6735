"""A worker's GL: the card that it draws on, and the current context, which simulators set once and take for granted.

The daemon sets MUJOCO_EGL_DEVICE_ID to the device's number in EGL's own list, as dm_control and robosuite read it.
No value suits all three libraries: MuJoCo 4 first tries it as a CUDA id, and robosuite also wants to find it
in CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import sys
import uuid
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from simd.worker.building.import_hooks import after_import, around_import

CHOSEN_BY_SIMD = "SIMD_CHOSE_EGL_DEVICE"

_DEVICE, _DEVICE_UUID, _DRM_DEVICE_FILE, _EXTENSIONS = 0x322C, 0x335C, 0x3233, 0x3055
_GL_RENDERER = 0x1F01
_MOST_DEVICES = 64
_NVIDIA_PCI_VENDOR = "0x10de"


def describe_devices() -> list[dict[str, Any]]:
    egl, devices, count = ctypes.CDLL("libEGL.so.1"), (c_void_p * _MOST_DEVICES)(), c_int()
    _call(egl, "eglQueryDevicesEXT", c_int, c_int(_MOST_DEVICES), _out(devices), _out(count))
    return [_describe(egl, c_void_p(device)) for device in devices[: count.value]]


def _current_card(egl: ctypes.CDLL) -> dict[str, Any]:
    device, display = c_void_p(), c_void_p(ctypes.CFUNCTYPE(c_void_p)(("eglGetCurrentDisplay", egl))())
    known = _call(egl, "eglQueryDisplayAttribEXT", c_int, display, c_int(_DEVICE), _out(device))
    card = _describe(egl, device) if known else {}
    # A query that this driver lacks leaves an error behind, which PyOpenGL would blame on the env's next call.
    ctypes.CFUNCTYPE(c_int)(("eglGetError", egl))()
    return card


def _describe(egl: ctypes.CDLL, device: c_void_p) -> dict[str, Any]:
    extensions = _call(egl, "eglQueryDeviceStringEXT", c_char_p, device, c_int(_EXTENSIONS)) or b""
    card: dict[str, Any] = {"software": b"_device_software" in extensions, "nvidia": b"EGL_NV_" in extensions}
    raw, size = ctypes.create_string_buffer(16), c_int()
    if _call(egl, "eglQueryDeviceBinaryEXT", c_int, device, c_int(_DEVICE_UUID), c_int(16), _out(raw), _out(size)):
        card["uuid"] = f"GPU-{uuid.UUID(bytes=raw.raw)}"
    node = _call(egl, "eglQueryDeviceStringEXT", c_char_p, device, c_int(_DRM_DEVICE_FILE))
    link = f"/sys/class/drm/{os.path.basename(node.decode())}/device" if node else ""
    if link and os.path.exists(f"{link}/vendor"):
        card["pci"] = os.path.basename(os.path.realpath(link))
        with open(f"{link}/vendor") as vendor:  # Mesa lists NVIDIA's cards a second time.
            card["nvidia"] = vendor.read().strip() == _NVIDIA_PCI_VENDOR
    return card


def _call(egl: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    address = ctypes.CFUNCTYPE(c_void_p, c_char_p)(("eglGetProcAddress", egl))(name.encode())
    return ctypes.CFUNCTYPE(result, *map(type, arguments))(address)(*arguments) if address else None


def _out(target: Any) -> c_void_p:
    return c_void_p(ctypes.addressof(target))


def _offer_one_device(module: Any) -> None:
    """However MuJoCo reads the number, it then finds the same device."""
    query, number = module.eglQueryDevicesEXT, int(os.environ["MUJOCO_EGL_DEVICE_ID"])
    module.eglQueryDevicesEXT = lambda *_: [query(_MOST_DEVICES)[number]] * _MOST_DEVICES


@contextlib.contextmanager
def _without_cuda_devices() -> Iterator[None]:
    """robosuite compares the two variables as it is imported, unless this one is empty."""
    visible = {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
    os.environ.update(dict.fromkeys(visible, ""))
    try:
        yield
    finally:
        os.environ.update(visible)


# Every worker, template and probe imports this module before it imports a simulator.
if os.environ.get(CHOSEN_BY_SIMD):
    after_import("mujoco.egl.egl_ext", _offer_one_device)
    around_import("robosuite.utils.binding_utils", _without_cuda_devices)


def current_renderer() -> dict[str, str | None] | None:
    """The name and the card of the GL context that is current, if there is one."""
    backend = os.environ.get("MUJOCO_GL")
    if "OpenGL.platform" not in sys.modules or backend not in ("egl", "osmesa"):
        return None
    platform = sys.modules["OpenGL.platform"].PLATFORM
    if not platform.GetCurrentContext():
        return None
    name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint)(("glGetString", platform.GL))(_GL_RENDERER)
    card = _current_card(platform.EGL) if backend == "egl" else {}
    return {"renderer": name.decode(), "uuid": None, "pci": None, **card} if name else None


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
        gc.callbacks.append(self._on_collection)
        os.register_at_fork(after_in_child=self._forget_gl)

    def _forget_gl(self) -> None:
        self._gl = self._backend = None  # It does not survive a fork.

    def _on_collection(self, phase: str, _: object) -> None:
        """A dropped renderer, as robosuite's after a reset, frees its buffers in whichever context is current."""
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
