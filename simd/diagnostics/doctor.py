"""`simd doctor`: what works on this host, why not, and what fixes it."""

import asyncio
import contextlib
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import simd_client
from simd.config.models import Config, EnvConfig
from simd.diagnostics.common import Finding, private_daemon
from simd.errors import SpawnFailed
from simd.host import network
from simd.host.gpu import Nvml
from simd.launchers import display, gl
from simd.launchers.base import LaunchContext
from simd.launchers.environ import find_python, shared_environ
from simd.private import PrivateDaemon
from simd.simulators.launchers import LAUNCHERS, check
from simd_client.text import format_size


def survey(config: Config, start_envs: bool) -> Iterator[Finding]:
    yield from _simulators(config)
    yield from asyncio.run(_gl_backends())
    xvfb = Finding.of("Xvfb", display.check(display.DisplayConfig()))
    yield xvfb if xvfb.verdict == "ok" else replace(xvfb, verdict="absent")
    yield from _gpus()
    yield asyncio.run(_private_network())
    findings = {name: _inspect(name, env) for name, env in config.envs.items()}
    try:
        daemon = private_daemon(config, config.envs)
    except simd_client.SimdError as error:
        yield from (Finding("worker", "failed", str(error)), *findings.values())
        return
    with daemon:
        yield _try_a_worker(daemon)
        for name, finding in findings.items():
            yield _try(name, daemon) if start_envs and finding.verdict == "ok" else finding


def _simulators(config: Config) -> Iterator[Finding]:
    for name, launcher in LAUNCHERS.items():
        entries = [env for env in config.envs.values() if env.simulator == name]
        healths = [launcher.examine(env) for env in entries or [None]]  # type: ignore[list-item]
        for health in dict.fromkeys(healths):
            yield Finding.of(f"simulator {name}", health) if health.detail else _python_package(name)


def _python_package(simulator: str) -> Finding:
    """A simulator that lives wholly in the worker. An env with a `python` of its own brings its own copy."""
    subject, package = f"simulator {simulator}", {"gym": "gymnasium"}.get(simulator, simulator)
    try:
        return Finding(subject, "ok", f"{package} {importlib.metadata.version(package)} is in {sys.executable}")
    except importlib.metadata.PackageNotFoundError:
        return Finding(subject, "absent", f"{package} is missing", f"Run: {sys.executable} -m pip install {package}")


async def _gl_backends() -> list[Finding]:
    env, prober = EnvConfig(), gl.Prober(sys.executable, afresh=True)
    context = LaunchContext(next(iter(Nvml().read().gpus), None), 0, shared_environ(env, sys.executable, None))
    probes = (gl.try_backend(name, env, context, prober) for name in gl.BACKENDS)
    findings = []
    for name, (_, found) in zip(gl.BACKENDS, await asyncio.gather(*probes), strict=True):
        subject = f"GL {name}"
        if renderer := found.get("renderer"):
            where = " in software," if gl.is_software(renderer) else ""
            findings.append(Finding(subject, "ok", f"drew a test frame{where} with {renderer}"))
        elif found.get("no_mujoco"):
            findings.append(Finding(subject, "absent", "not tried, since MuJoCo is missing"))
        else:
            findings.append(Finding(subject, "absent", found["problem"], gl.INSTALL_ADVICE))
    return findings


async def _private_network() -> Finding:
    with contextlib.ExitStack() as cleanup:
        try:
            await network.create(cleanup)
        except SpawnFailed as error:
            return Finding("private network", "absent", str(error))
    return Finding("private network", "ok", "this user can give an instance a network of its own")


def _gpus() -> Iterator[Finding]:
    reading = Nvml().read()
    unknown = reading.vram_of(()).why_unknown
    for gpu in reading.gpus:
        yield Finding(f"GPU {gpu.index}", "ok", f"{gpu.name}, {format_size(gpu.free)} of {format_size(gpu.total)} free")
    for index, why in sorted(reading.withheld.items()):
        yield Finding(f"GPU {index}", "absent", f"simd will not use it: {why}")
    by_index = os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1].isdigit()
    if by_index and reading.withheld and reading.gpus and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        detail = "simd numbers the cards as nvidia-smi does, and CUDA may not if they are of different models"
        yield Finding("GPU order", "warning", detail, "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs.")
    if reading.gpus and unknown:
        yield Finding("VRAM", "warning", f"it cannot be measured for each instance: {unknown}")
    if not (reading.gpus or reading.withheld):
        remedy = "If this host has one, run: nvidia-smi. In a container, pass --gpus all."
        yield Finding("GPU", "absent", f"no NVIDIA GPU: {reading.problem or 'the driver lists none'}", remedy)
    for node in sorted(Path("/dev/dri").glob("renderD*")):
        if os.access(node, os.R_OK | os.W_OK):
            yield Finding(f"GPU {node.name}", "ok", f"this user may render on {node}")
        else:
            remedy = "Run: sudo usermod -aG render $USER, and log in again."
            yield Finding(f"GPU {node.name}", "warning", f"this user may not open {node}", remedy)


def _try_a_worker(daemon: PrivateDaemon) -> Finding:
    table = {"factory": "gymnasium.envs.classic_control:CartPoleEnv", "gl": "none"}
    try:
        with simd_client.make(table, address=daemon.address, token=daemon.token) as env:
            env.reset(seed=0)
            env.step(0)
    except Exception as error:  # Whatever a trainer would meet here.
        return Finding("worker", "failed", f"CartPole did not run: {type(error).__name__}: {error}")
    return Finding("worker", "ok", f"started and stepped CartPole in Python {platform.python_version()}")


def _inspect(name: str, env: EnvConfig) -> Finding:
    subject, health = f"env {name}", check(env)
    if health.state != "healthy":
        return Finding(subject, "failed", health.detail, health.remedy)
    try:
        find_python(env)
    except SpawnFailed as error:
        return Finding(subject, "failed", str(error))
    return Finding(subject, "ok", "its settings are good; it was not started")


def _try(name: str, daemon: PrivateDaemon) -> Finding:
    began = time.monotonic()
    try:
        with simd_client.make(name, address=daemon.address, token=daemon.token) as env:
            env.reset(seed=0)
            return Finding(f"env {name}", "ok", f"started and reset in {time.monotonic() - began:.1f} s")
    except simd_client.SimdError as error:
        return Finding(f"env {name}", "failed", str(error))
