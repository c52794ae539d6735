"""EGL's devices: which card each is, and how every library is kept to the one that the daemon chose.

The daemon sets MUJOCO_EGL_DEVICE_ID to the device's number in EGL's own list, as dm_control and robosuite read it.
No value suits all three libraries: MuJoCo 4 first tries it as a CUDA id, and robosuite also wants to find it
in CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import uuid
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

from simd.worker.building.import_hooks import after_import, around_import

CHOSEN_BY_SIMD = "SIMD_CHOSE_EGL_DEVICE"

_DEVICE, _DEVICE_UUID, _DRM_DEVICE_FILE, _EXTENSIONS = 0x322C, 0x335C, 0x3233, 0x3055
_MOST_DEVICES = 64
_NVIDIA_PCI_VENDOR = "0x10de"


def describe_devices() -> list[dict[str, Any]]:
    egl, devices, count = ctypes.CDLL("libEGL.so.1"), (c_void_p * _MOST_DEVICES)(), c_int()
    _call(egl, "eglQueryDevicesEXT", c_int, c_int(_MOST_DEVICES), _out(devices), _out(count))
    return [_describe(egl, c_void_p(device)) for device in devices[: count.value]]


def current_card(egl: ctypes.CDLL) -> dict[str, Any]:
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


def keep_libraries_to_chosen_device() -> None:
    if os.environ.get(CHOSEN_BY_SIMD):
        after_import("mujoco.egl.egl_ext", _offer_one_device)
        around_import("robosuite.utils.binding_utils", _without_cuda_devices)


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
