"""Chooses MuJoCo's GL backend and card by drawing a frame with each, since a library's presence proves nothing."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from simd.config.models import EnvConfig
from simd.errors import SpawnFailed
from simd.host.gpu import Gpu
from simd.launchers.context import LaunchContext
from simd.launchers.gl_probe import Answer, Prober
from simd.worker.gl import CHOSEN_BY_SIMD

BACKENDS = ("egl", "osmesa")
INSTALL_ADVICE = "On Debian or Ubuntu, run: sudo apt-get install libegl1 libopengl0 libgl1-mesa-dri libosmesa6"

_SOFTWARE = re.compile(r"llvmpipe|softpipe|swrast|swiftshader|software", re.IGNORECASE)
_REFUSAL_SECONDS = 5.0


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


async def choose(env: EnvConfig, context: LaunchContext, needs_mujoco: bool) -> Choice:
    forced = env.environment.get("MUJOCO_GL", env.gl)
    if forced not in (*BACKENDS, "auto"):
        problem = 'Rendering is off: the config says gl = "none".' if forced == "none" else None
        return Choice({"MUJOCO_GL": "disable" if problem else forced}, problem=problem)
    prober = Prober(context.python, context.code_folder, context.templates if env.template else None)
    try:
        return await _choose(forced, env, context, needs_mujoco, prober)
    except SpawnFailed:  # No start is refused for a failure that may have passed.
        return await _choose(forced, env, context, needs_mujoco, replace(prober, failure_seconds=_REFUSAL_SECONDS))


async def _choose(forced: str, env: EnvConfig, context: LaunchContext, needs_mujoco: bool, prober: Prober) -> Choice:
    backends = [forced] if forced != "auto" else list(BACKENDS)
    if forced == "auto" and (env.gpu == "none" or context.environ.get("MUJOCO_GL") == "osmesa"):
        backends.reverse()
    if forced == "auto" and requires_gpu(env):
        backends = ["egl"]  # OSMesa is always software.
    problems = []
    for backend in backends:
        environ, found = await try_backend(backend, env, prober, context.environ, context.gpu, context.gpu_count)
        if found.get("no_mujoco"):
            if needs_mujoco:
                raise SpawnFailed(f"MuJoCo is missing. Run: {context.python} -m pip install 'gymnasium[mujoco]'")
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


async def try_backend(
    backend: str, env: EnvConfig, prober: Prober, shared: Mapping[str, str], gpu: Gpu | None, gpu_count: int
) -> tuple[dict[str, str], Answer]:
    """The variables for this backend, and what came of drawing with them."""
    plain = {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
    # Left to itself, EGL takes its first card, whoever that belongs to.
    device_matters = gpu or gpu_count or env.gpu == "none" or "CUDA_VISIBLE_DEVICES" in os.environ
    if backend != "egl" or not device_matters or "MUJOCO_EGL_DEVICE_ID" in env.environment:
        return plain, await prober.draw({**shared, **plain})
    listing = await prober.list_devices(shared)
    wanted = f"GPU {gpu.index}, {gpu.name}" if gpu else "one that this env may use"
    failures = []
    for number in _usable(listing.get("devices", []), env, gpu):
        environ = {**plain, "MUJOCO_EGL_DEVICE_ID": str(number), CHOSEN_BY_SIMD: "1"}
        found = await prober.draw({**shared, **environ})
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
