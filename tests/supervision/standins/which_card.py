"""Prints which device the real MuJoCo, dm_control or robosuite opens, of two cards that stand in for EGL's own.

EGL lists card B and then card A, and CUDA numbers them the other way round. Run it as: which_card.py LIBRARY
"""

import contextlib
import ctypes
import importlib
import os
import sys

from OpenGL import EGL

import simd.worker.gl  # noqa: F401

CARDS = {0xB: 1, 0xA: 0}
POINTER = ctypes.c_void_p


@ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.POINTER(POINTER), ctypes.POINTER(ctypes.c_int))
def eglQueryDevicesEXT(most, devices, count):
    devices[0], devices[1] = CARDS
    count[0] = len(CARDS)
    return 1


@ctypes.CFUNCTYPE(ctypes.c_uint, POINTER, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
def eglQueryDeviceAttribEXT(device, attribute, cuda_id):
    cuda_id[0] = CARDS[device]
    return 1


@ctypes.CFUNCTYPE(POINTER, ctypes.c_uint, POINTER, POINTER)
def eglGetPlatformDisplayEXT(platform, device, attributes):
    print(f"{device:X}", os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    os._exit(0)


def address_of(name, real=EGL.eglGetProcAddress):
    with contextlib.suppress(KeyError):
        return ctypes.cast(globals()[name], POINTER).value
    return real(name)


EGL.eglGetProcAddress, EGL.eglGetPlatformDisplayEXT = address_of, eglGetPlatformDisplayEXT
if sys.argv[1] == "robosuite":
    importlib.import_module("robosuite.utils.binding_utils").MjRenderContext(sim=None)
elif sys.argv[1] == "dm_control":
    importlib.import_module("dm_control._render")
else:
    importlib.import_module("mujoco").GLContext(8, 8)
