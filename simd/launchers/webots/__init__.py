"""Webots: one simulator for each instance, whose extern controller is the worker."""

from simd.launchers.webots.config import WebotsConfig
from simd.launchers.webots.launcher import WebotsLauncher

__all__ = ["WebotsConfig", "WebotsLauncher"]
