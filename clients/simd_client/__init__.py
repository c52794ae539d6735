"""Gymnasium envs that run in a simd daemon. Start with `make`, `make_vec` or `attach`."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from simd_client.errors import (
    DaemonLost,
    DaemonUnavailable,
    InstanceLost,
    MemoryLimitExceeded,
    MessageTooLarge,
    NoCapacity,
    NotFound,
    RemoteError,
    ReplayFailed,
    SimdError,
    SimdWarning,
    SimulatorCrashed,
    SimulatorTimeout,
    SpawnFailed,
    Unauthorized,
)
from simd_client.version import __version__

if TYPE_CHECKING:
    from simd_client.admin import Admin
    from simd_client.checkpoints import load, save
    from simd_client.drop_in import AsyncVectorEnv
    from simd_client.env import RemoteEnv, attach, make
    from simd_client.evaluation import Evaluator, Task, compare, evaluate, load_report, per_episode
    from simd_client.registry import register
    from simd_client.vector import RemoteVectorEnv, make_vec
    from simd_client.wire.records import Placeholder

__all__ = [
    "Admin",
    "AsyncVectorEnv",
    "DaemonLost",
    "DaemonUnavailable",
    "Evaluator",
    "InstanceLost",
    "MemoryLimitExceeded",
    "MessageTooLarge",
    "NoCapacity",
    "NotFound",
    "Placeholder",
    "RemoteEnv",
    "RemoteError",
    "RemoteVectorEnv",
    "ReplayFailed",
    "SimdError",
    "SimdWarning",
    "SimulatorCrashed",
    "SimulatorTimeout",
    "SpawnFailed",
    "Task",
    "Unauthorized",
    "__version__",
    "attach",
    "compare",
    "evaluate",
    "load",
    "load_report",
    "make",
    "make_vec",
    "per_episode",
    "register",
    "save",
]

# Loaded on first use: a worker's virtualenv may lack Gymnasium, and most lack Stable-Baselines3.
_MODULE_OF = {
    "Admin": "admin",
    "AsyncVectorEnv": "drop_in",
    "Placeholder": "wire.records",
    "RemoteEnv": "env",
    "RemoteVectorEnv": "vector",
    "attach": "env",
    "load": "checkpoints",
    "make": "env",
    "make_vec": "vector",
    "register": "registry",
    "save": "checkpoints",
    **dict.fromkeys(("Evaluator", "Task", "compare", "evaluate", "load_report", "per_episode"), "evaluation"),
}


def __getattr__(name: str) -> Any:
    if name in ("dm", "dreamer", "evaluation", "lerobot", "pettingzoo", "sb3"):
        return importlib.import_module(f"simd_client.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"simd_client.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module 'simd_client' has no attribute {name!r}")


if os.environ.get("SIMD_REGISTER") != "0":
    importlib.import_module("simd_client.registry").register_on_import()
