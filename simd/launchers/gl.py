"""Chooses MuJoCo's GL backend and card by drawing a frame with each, since a library's presence proves nothing."""

import asyncio
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from simd.config.models import EnvConfig
from simd.errors import SpawnFailed
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.launchers.site import Site

BACKENDS = ("egl", "osmesa")
INSTALL_ADVICE = "On Debian or Ubuntu, run: sudo apt-get install libegl1 libopengl0 libgl1-mesa-dri libosmesa6"

_SOFTWARE = re.compile(r"llvmpipe|softpipe|swrast|swiftshader|software", re.IGNORECASE)
_PROBE_SECONDS = 60.0
_RETRY_SECONDS = 30.0
# EGL lists software and duplicate devices beside the cards.
_SPARE_EGL_DEVICES = 4

_probes: dict[object, tuple[float, asyncio.Task[dict[str, Any]]]] = {}


@dataclass(frozen=True)
class Choice:
    environ: dict[str, str] = field(default_factory=dict)
    renderer: str | None = None
    context_bytes: int = 0
    problem: str | None = None


def is_software(renderer: str) -> bool:
    return bool(_SOFTWARE.search(renderer))


def requires_gpu(env: EnvConfig) -> bool:
    return env.gpu not in ("auto", "none")


async def choose(env: EnvConfig, site: Site, needs_mujoco: bool) -> Choice:
    forced = env.environment.get("MUJOCO_GL", env.gl)
    if forced not in (*BACKENDS, "auto"):
        problem = 'Rendering is off: the config says gl = "none".' if forced == "none" else None
        return Choice({"MUJOCO_GL": "disable" if problem else forced}, problem=problem)
    backends = [forced] if forced != "auto" else list(BACKENDS)
    if forced == "auto" and (env.gpu == "none" or site.environ.get("MUJOCO_GL") == "osmesa"):
        backends.reverse()
    problems = []
    for backend in backends:
        environ, found = await _try_backend(backend, env, site)
        if found.get("no_mujoco"):
            if needs_mujoco:
                raise SpawnFailed(f"MuJoCo is missing. Run: {site.python} -m pip install 'gymnasium[mujoco]'")
            return Choice()
        if "problem" in found:
            problems.append(f"{backend}: {found['problem']}")
        elif requires_gpu(env) and is_software(found["renderer"]):
            problems.append(f"{backend}: renders in software, with {found['renderer']}")
        else:
            return Choice(environ, found["renderer"], found["context_bytes"])
    why = "; ".join(problems)
    if requires_gpu(env):
        raise SpawnFailed(
            f"gpu = {env.gpu!r} asks for GPU rendering, which does not work here ({why}). Install the driver's EGL "
            'library (in a container, set NVIDIA_DRIVER_CAPABILITIES=graphics,utility,compute), or use gpu = "auto".'
        )
    if forced != "auto":
        raise SpawnFailed(f"the config forces a GL backend that does not work here ({why}). {INSTALL_ADVICE}")
    return Choice({"MUJOCO_GL": "disable"}, problem=f"No GL backend works on this host ({why}). {INSTALL_ADVICE}")


async def _try_backend(backend: str, env: EnvConfig, site: Site) -> tuple[dict[str, str], dict[str, Any]]:
    command = site.boot("simd.worker.bootstrap.probe")
    plain = {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
    if backend == "egl" and site.gpu and "MUJOCO_EGL_DEVICE_ID" not in env.environment:
        # EGL's order is not CUDA's, and MuJoCo's releases read this number differently, so each is tried.
        for device in sorted(range(site.gpu_count + _SPARE_EGL_DEVICES), key=lambda n: n != site.gpu.index):  # type: ignore[union-attr]
            environ = {**plain, "MUJOCO_EGL_DEVICE_ID": str(device)}
            found = await probe(command, {**site.environ, **environ})
            anonymous = "renderer" in found and not (found.get("uuid") or found.get("pci"))
            only_card = anonymous and site.gpu_count == 1 and not is_software(found["renderer"])
            if found.get("no_mujoco") or only_card or site.gpu.is_card(found.get("uuid"), found.get("pci")):
                return environ, found
        if requires_gpu(env):
            return plain, {"problem": f"no EGL device is GPU {site.gpu.index}, {site.gpu.name}"}
    return plain, await probe(command, {**site.environ, **plain})


async def probe(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    """What the probe finds. A success is kept for good, and a failure until it may have been mended."""
    key = (tuple(command), frozenset(environ.items()))
    began, task = _probes.get(key, (0.0, None))
    failed = task and task.done() and (task.cancelled() or task.exception() or "renderer" not in task.result())
    if task is None or (failed and time.monotonic() - began > _RETRY_SECONDS):
        task = asyncio.create_task(_run_probe(command, environ))
        _probes[key] = (time.monotonic(), task)
    return await asyncio.shield(task)


async def _run_probe(command: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    log = Log()
    process = Process(Command("", command, environ, Path("/")), log)
    try:
        process.execute()
        finished = await process.wait(_PROBE_SECONDS)
    finally:
        await process.stop()
    match = re.search(r"^simd-probe (.*)$", log.text(), re.MULTILINE)
    if match:
        return dict(json.loads(match[1]))
    ending = process.exited.result() if finished else f"hung for {_PROBE_SECONDS:g} s"
    return {"problem": f"the test render {ending}: {log.tail(lines=1)}"}
