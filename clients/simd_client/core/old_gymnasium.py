"""What a vector env needs of Gymnasium 1.1, for the releases before it. Each gives what its own classes give.

0.29 resets in the same step, and has flat infos. 1.0 resets in the next step, and has no choice of it.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from gymnasium import vector

IS_029 = hasattr(vector.VectorEnv, "step_async")
HAS_MODES = hasattr(vector, "AutoresetMode")


class _AutoresetMode(enum.Enum):
    NEXT_STEP = "NextStep"
    SAME_STEP = "SameStep"
    DISABLED = "Disabled"


class _VectorEnv029(vector.VectorEnv):
    """0.29's wrappers make each call in two halves."""

    is_vector_env, closed, viewer = True, False, None

    def reset_async(self, **_: Any) -> None:
        pass

    def reset_wait(self, **arguments: Any) -> Any:
        return self.reset(**arguments)

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        return self.step(self._actions)


if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode

    VectorEnv = vector.VectorEnv[Any, Any, Any]
else:
    AutoresetMode = getattr(vector, "AutoresetMode", _AutoresetMode)
    VectorEnv = _VectorEnv029 if IS_029 else vector.VectorEnv[Any, Any, Any]

OWN_MODE = AutoresetMode.SAME_STEP if IS_029 else AutoresetMode.NEXT_STEP

__all__ = ["HAS_MODES", "IS_029", "OWN_MODE", "AutoresetMode", "VectorEnv"]
