"""Runs the checks on this host's first card, and writes a report."""

import argparse
import functools
import importlib.util
import os
import platform
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

os.environ.update(MUJOCO_GL="egl", PYOPENGL_PLATFORM="egl", SIMD_REGISTER="0")

import simd
import simd_client
from simd.host.gpu import Nvml
from tests.gpu import checks, mjx


def outcome(check):
    try:
        return "passed", check()
    except checks.CannotTell as why:
        return "not run", f"VRAM cannot be measured here: {why}"
    except Exception as error:
        traceback.print_exc()
        return "FAILED", f"{type(error).__name__}: {error}".splitlines()[0][:300]


def main():
    parser = argparse.ArgumentParser("make proof-gpu", description=__doc__)
    parser.add_argument("--software", action="store_true", help="Rehearse with Mesa, which has no VRAM.")
    parser.add_argument("--seconds", type=float, default=2.0, help="Of each timing.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    arguments = parser.parse_args()
    reading = Nvml().read()
    if not (reading.gpus or arguments.software):
        why = reading.problem or "; ".join(reading.withheld.values()) or "the driver lists none"
        sys.exit(f"This host has no NVIDIA GPU that simd can use: {why}. ARGS=--software rehearses without one.")
    card = None if arguments.software else reading.gpus[0]
    packages = ", ".join(f"{name} {version(name)}" for name in ("simd-daemon", "gymnasium", "mujoco"))
    lines = [
        f"# simd on {card.name if card else 'no GPU, in software'}\n",
        f"Python {platform.python_version()}, {packages}, {len(os.sched_getaffinity(0))} cores.\n",
        "| Check | Result | Found |\n|---|---|---|",
    ]
    with simd.local() as daemon:
        admin = simd_client.Admin(daemon.address, daemon.token)
        keywords = {"address": daemon.address, "token": daemon.token, "gpu": card.index if card else "none"}
        make = functools.partial(simd_client.make, checks.ENV_ID, render_mode="rgb_array", **checks.SIZE, **keywords)
        make_vec, count = functools.partial(simd_client.make_vec, **keywords), min(8, len(os.sched_getaffinity(0)))
        for name, check in {
            "Rendering": lambda: checks.renders(make, admin),
            "VRAM against nvidia-smi": lambda: checks.vram_agrees(make, admin),
            "`vram_limit`": lambda: checks.vram_limit_trips(make, admin),
            "Frames after a kill": lambda: checks.replays_frames(make, admin),
            "Pixels": lambda: checks.pixels_speed(make_vec, count, arguments.seconds),
            "MJX": lambda: mjx.batch(make_vec, admin, card, arguments.seconds),
        }.items():
            lacks_jax = name == "MJX" and not importlib.util.find_spec("jax")
            result, found = ("not run", "jax and mujoco-mjx are not installed") if lacks_jax else outcome(check)
            lines.append(f"| {name} | {result} | {found.replace('|', '/')} |")
            print(lines[-1], flush=True)
    arguments.report.write_text("\n".join(lines) + "\n", "utf-8")
    print(f"The report is in {arguments.report}")
    sys.exit(any("| FAILED |" in line for line in lines))


if __name__ == "__main__":
    main()
