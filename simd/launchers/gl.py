"""Chooses MuJoCo's GL backend and card by drawing a frame with each, since a library's presence proves nothing."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from simd.config.models import EnvConfig
from simd.errors import SpawnFailed
from simd.host.gpu import Gpu
from simd.host.logs import Log
from simd.host.process import Command, Process
from simd.host.templates import Stamps, Templates, are_unchanged, take_stamps
from simd.host.worker_code import boot_command
from simd.launchers.base import LaunchContext, WorkerPlan
from simd.worker.gl import CHOSEN_BY_SIMD
from simd_client import job_folder
from simd_client.version import __version__

Answer = dict[str, Any]

_FORMAT_VERSION = 1
_PROBE_SECONDS = 60.0
_CARD_NODES = ("/dev/dri", "/dev/nvidiactl", "/dev/dxg")
# A driver that was not there to be loaded shows up in these.
_DRIVER_INDEXES = ("/etc/ld.so.cache", "/etc/glvnd/egl_vendor.d", "/usr/share/glvnd/egl_vendor.d")
# What Python, the dynamic linker, MuJoCo and the GL drivers read.
_BEARS_ON_GL = re.compile(r"GL|MESA|GALLIUM|DRI|DISPLAY|MUJOCO|^(PYTHON|LD_|LP_|DRAW_|VK_|CUDA|_*NV|HOME$)")
BACKENDS = ("egl", "osmesa")
INSTALL_ADVICE = "On Debian or Ubuntu, run: sudo apt-get install libegl1 libopengl0 libgl1-mesa-dri libosmesa6"

_SOFTWARE = re.compile(r"llvmpipe|softpipe|swrast|swiftshader|software", re.IGNORECASE)
_REFUSAL_SECONDS = 5.0


@dataclass(frozen=True)
class _Record:
    answer: Answer
    files: Stamps
    time: float


_records: dict[object, asyncio.Task[_Record]] = {}


@dataclass(frozen=True)
class Prober:
    """Runs simd/worker/bootstrap/probe.py, and remembers each answer until a file behind it changes."""

    python: str
    templates: Templates | None = None
    afresh: bool = False
    """Ignores the answers that earlier daemons have cached on disk."""
    failure_seconds: float = 600.0
    """How long a failure stands though no file changes. The card may have been full."""

    async def ask(self, question: Literal["draw", "devices"], environ: Mapping[str, str]) -> Answer:
        key = (self.python, question, frozenset(environ.items()))
        task = _records.get(key)
        if task is None or (task.done() and not self._stands(task)):
            task = _records[key] = asyncio.create_task(self._find_out(question, environ))
        return (await asyncio.shield(task)).answer

    def _stands(self, task: asyncio.Task[_Record]) -> bool:
        if task.cancelled() or task.exception():
            return False
        record = task.result()
        expired = "problem" in record.answer and time.monotonic() - record.time > self.failure_seconds
        return not expired and are_unchanged(record.files)

    async def _find_out(self, question: str, environ: Mapping[str, str]) -> _Record:
        # No file tells whether a card works today, so only a host without one keeps answers on disk.
        cache = None if self.afresh or any(map(os.path.exists, _CARD_NODES)) else self._cache_file(environ)
        if cache and question == "draw":
            with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
                record = _Record(**json.loads(cache.read_text()), time=time.monotonic())
                if are_unchanged(record.files):
                    return record
        record = await self._run(question, environ)
        if cache and "renderer" in record.answer:
            with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
                text = json.dumps({"answer": record.answer, "files": record.files})
                job_folder.write(cache.parent, cache, text.encode(), mode=0o600)
        return record

    def _cache_file(self, environ: Mapping[str, str]) -> Path:
        # A seccomp filter can forbid the software renderer its compiler.
        confinement = re.findall(r"^(?:Uid|Seccomp\w*):.*", Path("/proc/self/status").read_text(), re.MULTILINE)
        variables = sorted(item for item in environ.items() if _BEARS_ON_GL.search(item[0]))
        key = json.dumps([__version__, tuple(os.uname()), self.python, confinement, variables])
        name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        return Path(environ["XDG_CACHE_HOME"], f"simd/gl-{_FORMAT_VERSION}", name)

    async def _run(self, question: str, environ: Mapping[str, str]) -> _Record:
        template, began_ns = None, time.time_ns()
        if self.templates and question == "draw":  # If this backend works, the workers come from the same one.
            template = await self.templates.get(self.python, environ)
        argv, log = [*boot_command(self.python, "simd.worker.bootstrap.probe"), question], Log(2**20)
        process = Process(Command("", argv, environ, Path("/")), log)
        try:
            if template:
                process.fork_from(template.control_socket.send)
            else:
                process.execute()
            finished = await process.wait(_PROBE_SECONDS)
        finally:
            await process.stop()
        if template and not process.pid:  # The template ended first, which says nothing about GL.
            return await Prober(self.python)._run(question, environ)
        match = re.search(r"^simd-probe (.*)$", log.text(), re.MULTILINE)
        ending = process.exited.result() if finished else f"hung for {_PROBE_SECONDS:g} s"
        answer: Answer = json.loads(match[1]) if match else {"problem": f"the test render {ending}: {log.tail(0, 1)}"}
        files = take_stamps([*answer.pop("files", ()), *_CARD_NODES, *_DRIVER_INDEXES], began_ns)
        return _Record(answer, {**files, **(template.loaded if template else {})}, time.monotonic())


def is_software(renderer: str) -> bool:
    return bool(_SOFTWARE.search(renderer))


def requires_gpu(env: EnvConfig) -> bool:
    return env.gpu not in ("auto", "none")


async def choose(env: EnvConfig, context: LaunchContext, needs_mujoco: bool) -> WorkerPlan:
    """The plan for a worker that renders with MuJoCo. Its options are left to the launcher."""
    forced = env.environment.get("MUJOCO_GL", env.gl)
    if forced not in (*BACKENDS, "auto"):
        problem = 'Rendering is off: the config says gl = "none".' if forced == "none" else None
        return WorkerPlan({}, {**context.environ, "MUJOCO_GL": "disable" if problem else forced}, gl_problem=problem)
    prober = Prober(context.python, context.templates if env.template else None)
    try:
        return await _choose(forced, env, context, needs_mujoco, prober)
    except SpawnFailed:  # No start is refused for a failure that may have passed.
        return await _choose(forced, env, context, needs_mujoco, replace(prober, failure_seconds=_REFUSAL_SECONDS))


async def _choose(
    forced: str, env: EnvConfig, context: LaunchContext, needs_mujoco: bool, prober: Prober
) -> WorkerPlan:
    backends = [forced] if forced != "auto" else list(BACKENDS)
    if forced == "auto" and (env.gpu == "none" or context.environ.get("MUJOCO_GL") == "osmesa"):
        backends.reverse()
    if forced == "auto" and requires_gpu(env):
        backends = ["egl"]  # OSMesa is always software.
    problems = []
    for backend in backends:
        environ, found = await try_backend(backend, env, context, prober)
        if found.get("no_mujoco"):
            if needs_mujoco:
                raise SpawnFailed(f"MuJoCo is missing. Run: {context.python} -m pip install 'gymnasium[mujoco]'")
            return WorkerPlan({}, context.environ)
        if "problem" in found:
            problems.append(f"{backend}: {found['problem']}")
        elif requires_gpu(env) and is_software(found["renderer"]):
            problems.append(f"{backend}: renders in software, with {found['renderer']}")
        else:
            return WorkerPlan({}, environ, renderer=found["renderer"], context_bytes=found["context_bytes"])
    why = "; ".join(problems)
    if requires_gpu(env):
        raise SpawnFailed(
            f"gpu = {env.gpu!r} asks for GPU rendering, which does not work here ({why}). Install the driver's EGL "
            'library (in a container, set NVIDIA_DRIVER_CAPABILITIES=graphics,utility,compute), or use gpu = "auto".'
        )
    if forced != "auto":
        raise SpawnFailed(f"the config forces a GL backend that does not work here ({why}). {INSTALL_ADVICE}")
    problem = f"No GL backend works on this host ({why}). {INSTALL_ADVICE}"
    return WorkerPlan({}, {**context.environ, "MUJOCO_GL": "disable"}, gl_problem=problem)


async def try_backend(
    backend: str, env: EnvConfig, context: LaunchContext, prober: Prober
) -> tuple[dict[str, str], Answer]:
    """The variables for this backend, and what came of drawing with them."""
    plain, gpu = {**context.environ, "MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}, context.gpu
    # Left to itself, EGL takes its first card, whoever that belongs to.
    device_matters = gpu or context.gpu_count or env.gpu == "none" or "CUDA_VISIBLE_DEVICES" in os.environ
    if backend != "egl" or not device_matters or "MUJOCO_EGL_DEVICE_ID" in env.environment:
        return plain, await prober.ask("draw", plain)
    listing = await prober.ask("devices", context.environ)
    wanted = f"GPU {gpu.index}, {gpu.name}" if gpu else "one that this env may use"
    failures = []
    for number in _usable(listing.get("devices", []), env, gpu):
        environ = {**plain, "MUJOCO_EGL_DEVICE_ID": str(number), CHOSEN_BY_SIMD: "1"}
        found = await prober.ask("draw", environ)
        if "problem" not in found:
            return environ, found
        failures.append(found)
    return plain, failures[0] if failures else {"problem": listing.get("problem", f"no EGL device is {wanted}")}


def _usable(devices: list[Answer], env: EnvConfig, gpu: Gpu | None) -> list[int]:
    """Their numbers in EGL's own list, whose order is not CUDA's. The best comes first."""
    software = [number for number, device in enumerate(devices) if device["software"]]
    cards = {number: device for number, device in enumerate(devices) if not device["software"]}
    if env.gpu == "none":
        return software
    if gpu is None:  # NVIDIA's are handed out by the daemon, and this instance was given none.
        return [number for number, card in cards.items() if not card["nvidia"]] + software
    own = [number for number, card in cards.items() if gpu.is_card(card.get("uuid"), card.get("pci"))]
    if len(cards) == 1 and not any(card.get("uuid") or card.get("pci") for card in cards.values()):
        own = list(cards)
    return own if requires_gpu(env) else own + software
