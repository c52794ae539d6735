"""What simd knows of particular simulators, which they do not declare. It takes nothing for granted of any other."""

from __future__ import annotations

from typing import Any, NamedTuple

from simd.worker.batched.playground import PlaygroundEnvs
from simd.worker.building.compat import gym


class Traits(NamedTuple):
    mode: str | None = None
    """For one that declares none."""
    partial_reset: str | None = None
    """The option by which it resets some of its envs: "reset_mask", or "env_idx" for their indices."""
    final_key: str = "final_obs"
    stacks_finals: bool = False
    """Its last observations are a batch like any other, and not an array of objects."""
    ignores_reset_seeds: bool = False
    never_resets: bool = False
    """Whatever it declares."""


def traits_of(core: Any) -> Traits:
    """`core` is the simulator without its wrappers."""
    packages = {kind.__module__.partition(".")[0] for kind in type(core).__mro__}
    if "mani_skill" in packages:  # Its vector env's metadata says SameStep even with auto_reset=False.
        return Traits(None, "env_idx", "final_observation", True, never_resets=not getattr(core, "auto_reset", True))
    if "envpool" in packages:
        return Traits("NextStep", "reset_mask", ignores_reset_seeds=True)
    if isinstance(core, PlaygroundEnvs):
        return Traits("SameStep", stacks_finals=True)
    if "ale_py" in packages:
        return Traits(None, "reset_mask", stacks_finals=True)
    if hasattr(gym.vector, "AutoresetMode"):
        takes_masks = isinstance(core, (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv))
        return Traits(None, "reset_mask" if takes_masks else None)
    if hasattr(gym.vector.VectorEnv, "step_async"):  # Gymnasium 0.29, which has two classes of that name.
        is_vector_env = any(kind.__name__ == "VectorEnv" for kind in type(core).__mro__)
        return Traits("SameStep" if is_vector_env else None, None, "final_observation")
    return Traits("NextStep" if type(core).__module__.startswith("gymnasium.") else None)  # Gymnasium 1.0
