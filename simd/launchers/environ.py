"""The interpreter and the environment variables of an instance's processes."""

import os
import re
import shutil
import site
import sys
from collections.abc import Mapping
from pathlib import Path

from simd.config.models import EnvConfig
from simd.errors import SpawnFailed
from simd.host.folders import Scratch
from simd.host.gpu import Gpu

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# The token, systemd's line to the daemon, and settings that belong to one simulator's install.
_WITHHELD = ("SIMD_", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", "JOURNAL_STREAM", "CREDENTIALS_DIRECTORY", "QT_")
_MESA_EGL = "/usr/share/glvnd/egl_vendor.d/50_mesa.json"
_OF_THIS_INTERPRETER = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
_NOT_THE_TRAINERS = re.compile(
    r"MUJOCO_(GL|EGL_DEVICE_ID)$|PYOPENGL_PLATFORM$|_*(EGL|GLX)_|LIBGL_|__NV_|(CUDA|NVIDIA)_VISIBLE_DEVICES$"
    r"|PYTHON(PATH|HOME|SAFEPATH|UNBUFFERED|USERBASE|INSPECT)$|VIRTUAL_ENV$"
)
# The loader, the interpreter and the libraries in a template read these before a worker is forked.
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "NPY_", "OPENBLAS_", "MKL_", "OMP_", "MUJOCO_")


def find_python(env: EnvConfig) -> str:
    found = shutil.which(env.python) if env.python else sys.executable
    if not found:
        folder = Path(env.python or "")
        hint = f"; did you mean {folder / 'bin/python'}?" if folder.is_dir() else ". Check `python` in the config."
        raise SpawnFailed(f"the interpreter {env.python} does not exist or is not executable{hint}")
    return found


def shared_environ(
    env: EnvConfig, python: str, gpu: Gpu | None, trainers: Mapping[str, str] = {}, is_owner: bool = False
) -> dict[str, str]:
    """With `is_owner`, the daemon's variables are an old copy of the `trainers`, who may have removed some since."""
    environ = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
    if is_owner:
        environ = {name: value for name, value in environ.items() if name in trainers or _NOT_THE_TRAINERS.match(name)}
    environ.pop("PYTHONSAFEPATH", None)  # boot.py replaces the first entry of sys.path.
    if python != sys.executable:
        for name in _OF_THIS_INTERPRETER:
            environ.pop(name, None)
    elif environ.get("PYTHONPATH"):
        environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, environ["PYTHONPATH"].split(os.pathsep)))
    given = {} if "threads" in env.model_fields_set else {**environ, **trainers, **env.environment}
    threads = given.get("OMP_NUM_THREADS") or str(env.threads)  # The other libraries follow OpenMP's by themselves.
    environ.update({name: given.get(name) or threads for name in _THREAD_VARIABLES})
    environ.update(SIMD_REGISTER="0", PYTHONUNBUFFERED="1")
    # These follow HOME, and should stay shared when that is private.
    environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Else JAX takes 75% of a card as it starts.
    if gpu:
        environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    if env.gpu == "none":  # For any library, on whichever display.
        environ.update(LIBGL_ALWAYS_SOFTWARE="1", __GLX_VENDOR_LIBRARY_NAME="mesa")
        if os.path.exists(_MESA_EGL):
            environ.setdefault("__EGL_VENDOR_LIBRARY_FILENAMES", _MESA_EGL)
    return {**environ, **env.environment}


def split_variables(env: EnvConfig, variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Those of a trainer's that neither the operator nor simd decides: for a process's start, and for later."""
    at_start: dict[str, str] = {}
    later: dict[str, str] = {}
    for name, value in variables.items():
        is_withheld = name.startswith(_WITHHELD) and not name.startswith("QT_")
        if not (is_withheld or name in env.environment or name in _THREAD_VARIABLES or _NOT_THE_TRAINERS.match(name)):
            (at_start if name.startswith(_READ_AT_START) else later)[name] = value
    return at_start, later


def own_environ(env: EnvConfig, instance_id: str, scratch: Scratch) -> dict[str, str]:
    environ = {"SIMD_INSTANCE_ID": instance_id, "SIMD_INSTANCE_FOLDER": str(scratch.tmp)}
    if env.private_home:
        environ.update(HOME=str(scratch.home), TMPDIR=str(scratch.short_tmp))
    return {name: value for name, value in environ.items() if name not in env.environment}
