"""What a vector env needs of Gymnasium 1.1, for the releases before it. Each gives what its own classes give.

0.29 resets in the same step, and has flat infos. 1.0 resets in the next step, and has no choice of it.
"""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import vector

from simd_client.core import results
from simd_client.core.even_steps import EvenSteps as _EvenSteps
from simd_client.wire import internals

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

    def __del__(self) -> None:
        """The session ends the instances when it goes."""


class _Results029(results.Results):
    def _init_info_arrays(self, kind: type) -> Any:
        return internals.find("init_info_arrays")(self, kind)

    def _batch_infos(self) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        observations, lasts = self.each(self.finals, results.OBSERVATION), self.each(self.finals, results.INFO)
        ended = {place for group in self.finals for place in group.places}
        for place, info in enumerate(self.each(self.steps + self.resets, results.INFO)):
            final = {"final_observation": observations[place], "final_info": lasts[place]} if place in ended else {}
            internals.find("add_info")(self, infos, {**(info or {}), **final}, place)
        return infos


class _NoEvenSteps:
    """0.29 keeps each array of an info apart, so its infos are no table."""

    def __init__(self, *_: Any) -> None:
        pass

    def read(self, *_: Any) -> None:
        pass


def in_029_form(served: Any) -> type:
    """simd's subclass of one of Gymnasium's vector classes, with 0.29's arguments."""

    class Served(served):  # type: ignore[misc]
        def __init__(
            self, env_fns: Any, observation_space: Any = None, action_space: Any = None, *args: Any, **keywords: Any
        ) -> None:
            super().__init__(env_fns, *args, **keywords)
            for given, own in ((observation_space, "observation"), (action_space, "action")):
                if given is not None and given != getattr(self, f"single_{own}_space"):
                    self.close()
                    raise RuntimeError(f"Some environments have an {own} space different from `{given}`.")

    class ServedAsync(Served):
        def reset_wait(self, timeout: float | None = None, seed: Any = None, options: Any = None) -> Any:
            return super().reset_wait(timeout)

        def _results(self, call: Any, rows: Any = None) -> Any:
            """Its rewards keep the envs' own type."""
            observations, _, *rest = super()._results(call, rows)
            batch = results.Results(self._simd_session, call.results, rows)
            return (observations, np.array(batch.each(batch.steps + batch.finals, results.REWARD, 0.0)), *rest)

    form = ServedAsync if issubclass(served, vector.AsyncVectorEnv) else Served
    form.__name__ = form.__qualname__ = served.__name__
    form.__module__ = served.__module__
    return form


if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode

    VectorEnv = vector.VectorEnv[Any, Any, Any]
    Results = results.Results
    EvenSteps = _EvenSteps
else:
    AutoresetMode = getattr(vector, "AutoresetMode", _AutoresetMode)
    VectorEnv = _VectorEnv029 if IS_029 else vector.VectorEnv[Any, Any, Any]
    Results, EvenSteps = (_Results029, _NoEvenSteps) if IS_029 else (results.Results, _EvenSteps)

OWN_MODE = AutoresetMode.SAME_STEP if IS_029 else AutoresetMode.NEXT_STEP

__all__ = ["HAS_MODES", "IS_029", "OWN_MODE", "AutoresetMode", "EvenSteps", "Results", "VectorEnv", "in_029_form"]
