"""What a worker can tell of, and change in, MuJoCo's rendering."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import uuid
from typing import Any

from simd.worker.faults import Unbuildable

_GL_RENDERER = 0x1F01
_EGL_DEVICE, _EGL_DEVICE_UUID, _EGL_DRM_DEVICE_FILE = 0x322C, 0x335C, 0x3233


def will_draw(env: Any) -> bool:
    """Whether the env is set to render with MuJoCo, which costs memory that it may not have taken yet."""
    return getattr(env, "render_mode", None) is not None and _model(env) is not None


def _model(env: Any) -> Any:
    """The env's MjModel, wherever Gymnasium, dm_control or robosuite keeps it."""
    for path in ("model", "physics.model.ptr", "sim.model._model"):
        found = env.unwrapped
        with contextlib.suppress(Exception):
            for name in path.split("."):
                found = getattr(found, name)
            if type(found).__name__ == "MjModel" and type(found).__module__.startswith("mujoco."):
                return found
    return None


def drop_shadows_and_reflections(env: Any) -> None:
    model = _model(env)
    if model is None:
        raise Unbuildable('render_quality = "fast" is for MuJoCo envs, and no MuJoCo model was found in this one')
    model.light_castshadow[:] = 0
    model.mat_reflectance[:] = 0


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


def _current_card(egl: ctypes.CDLL) -> dict[str, str]:
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    address_of = ctypes.CFUNCTYPE(pointer, ctypes.c_char_p)(("eglGetProcAddress", egl))

    def query(name: str, result: Any, *arguments: Any) -> Any:
        address = address_of(name.encode())
        return ctypes.CFUNCTYPE(result, *map(type, arguments))(address)(*arguments) if address else None

    def out(target: Any) -> ctypes.c_void_p:
        return pointer(ctypes.addressof(target))

    card, device, raw, size = {}, pointer(), ctypes.create_string_buffer(16), integer()
    display = pointer(ctypes.CFUNCTYPE(pointer)(("eglGetCurrentDisplay", egl))())
    if query("eglQueryDisplayAttribEXT", integer, display, integer(_EGL_DEVICE), out(device)):
        if query(
            "eglQueryDeviceBinaryEXT",
            integer,
            device,
            integer(_EGL_DEVICE_UUID),
            integer(16),
            out(raw),
            out(size),
        ):
            card["uuid"] = f"GPU-{uuid.UUID(bytes=raw.raw)}"
        node = query("eglQueryDeviceStringEXT", ctypes.c_char_p, device, integer(_EGL_DRM_DEVICE_FILE))
        link = f"/sys/class/drm/{os.path.basename(node.decode())}/device" if node else ""
        if os.path.exists(link):
            card["pci"] = os.path.basename(os.path.realpath(link))
    # A query that this driver lacks leaves an error behind, which PyOpenGL would blame on the env's next call.
    ctypes.CFUNCTYPE(integer)(("eglGetError", egl))()
    return card
