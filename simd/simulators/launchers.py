"""Every simulator's launcher, by its folder's name."""

from typing import Any

from simd.config.models import EnvConfig
from simd.launchers import programs
from simd.launchers.base import Health, Launcher
from simd.simulators import all_of

LAUNCHERS: dict[str, Launcher] = all_of("launcher", "LAUNCHER")
ENV_TYPES: dict[str, type[EnvConfig]] = {name: launcher.config_type for name, launcher in LAUNCHERS.items()}


def check(env: Any) -> Health:
    """Whether an env's simulator and its `processes` can run here. It is quick, and starts nothing."""
    health = LAUNCHERS[env.simulator].check(env)
    return programs.check(env) if health.state == "healthy" else health
