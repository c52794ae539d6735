"""What simd knows of particular simulators. Each has a folder, in which any of these is found by its name:

launcher   in the daemon: `LAUNCHER`, which declares the config keys and describes the processes
adapter    in the worker: `make(options, kwargs)`, which returns the env, and perhaps `prepare(options)`
carrying   in the worker: how its state is carried into a new process; see simd/worker/carrying/kinds.py
skipping   in the worker: how its frames are left out; see simd/worker/skipping/skipper.py

The last two are imported by every worker, so they import no simulator.
"""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any


@functools.lru_cache(maxsize=None)
def all_of(part: str, name: str) -> dict[str, Any]:
    """By simulator: what its module `part` defines as `name`."""
    found = (path.parent.name for path in sorted(Path(__file__).parent.glob(f"[!_]*/{part}*")))
    modules = {folder: importlib.import_module(f"{__name__}.{folder}.{part}") for folder in found}
    return {folder: getattr(module, name) for folder, module in modules.items() if hasattr(module, name)}
