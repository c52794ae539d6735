"""Gymnasium if it is installed, else old gym."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import gymnasium as gym

    Env = gym.Env[Any, Any]
    Wrapper = gym.Wrapper[Any, Any, Any, Any]
else:
    gym = importlib.import_module("gymnasium" if importlib.util.find_spec("gymnasium") else "gym")
    Env, Wrapper = gym.Env, gym.Wrapper

__all__ = ["Env", "Wrapper", "gym"]
