"""Gymnasium if it is installed, else old gym."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import gymnasium as gym

    Env = gym.Env[Any, Any]
    Wrapper = gym.Wrapper[Any, Any, Any, Any]
else:
    try:
        gym = importlib.import_module("gymnasium")
    except ImportError:
        gym = importlib.import_module("gym")
    Env, Wrapper = gym.Env, gym.Wrapper

__all__ = ["Env", "Wrapper", "gym"]
