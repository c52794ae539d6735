"""The daemon's half of each simulator. A new one is a launcher, listed here, and an adapter in the worker."""

from typing import Any

from simd.config.models import EnvConfig
from simd.launchers.base import Health, Launcher
from simd.launchers.gym import GymLauncher, MujocoLauncher
from simd.launchers.programs import starting
from simd.launchers.rlbench import RLBenchLauncher
from simd.launchers.webots import WebotsLauncher

LAUNCHERS: dict[str, Launcher] = {
    "gym": GymLauncher(),
    "mujoco": MujocoLauncher(),
    "rlbench": RLBenchLauncher(),
    "webots": WebotsLauncher(),
}
ENV_TYPES: dict[str, type[EnvConfig]] = {name: launcher.config_type for name, launcher in LAUNCHERS.items()}


def check(env: Any) -> Health:
    """Whether an env's simulator and its `processes` can run here. It is quick, and starts nothing."""
    health = LAUNCHERS[env.simulator].check(env)
    return starting.check(env) if health.state == "healthy" else health
