"""A vector env in the form of one env, whose values are the whole batch's, in NumPy's arrays."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from simd.worker.attributes import layers
from simd.worker.batched import arrays, masks
from simd.worker.building import missing_spaces
from simd.worker.building.compat import gym
from simd.worker.faults import Unbuildable
from simd.worker.notices import warn_trainer

_MODES = {"nextstep": "NextStep", "samestep": "SameStep", "disabled": "Disabled"}


class Batch:
    """Its spaces are those of one env. Whatever looks into a single env's layers stops here."""

    observation_space: Any = None
    action_space: Any = None
    has_threads = False
    """It started some as it was built. They leave no core on which a client could watch for its reply."""

    def __init__(self, simulator: Any, share: Mapping[str, Any], spaces: Mapping[str, Any], is_seeded: bool) -> None:
        """`spaces` are the table's. `is_seeded` says that it was built with seeds of its own."""
        self.size: int = share["size"]
        self._declared, self._is_rebuilt = spaces, share["is_rebuilt"]
        self._needs_a_seed = share["first"] > 0 and not is_seeded
        self._to_own_kind: Callable[[Any], Any] | None = None
        self.observations: Any = None
        """The latest."""
        self.hold(simulator)

    def hold(self, simulator: Any) -> None:
        """Again once it is wrapped."""
        self.simulator = simulator
        self._check_size()
        for name in ("observation_space", "action_space"):
            setattr(self, name, self._find(f"single_{name}"))
            if getattr(self, name) is None and not self._declared.get(name):
                raise Unbuildable(f"the batch has no single_{name}. Give it one, or give the env's table an {name}.")
        missing_spaces.supply(self, self._declared)
        self.metadata, self.render_mode = dict(self._find("metadata") or {}), self._find("render_mode")

    def _find(self, name: str) -> Any:
        found = (getattr(layer, name, None) for layer in layers(self.simulator))
        return next((value for value in found if value is not None), None)

    def _check_size(self) -> None:
        kind, size = type(self.simulator).__name__, self._find("num_envs")
        if size is None and hasattr(self.simulator, "__len__"):
            size = len(self.simulator)
        if size is None or not (hasattr(self.simulator, "reset") and hasattr(self.simulator, "step")):
            raise Unbuildable(f"`batched` needs a vector env, with num_envs, reset and step. A {kind} is none.")
        if size != self.size:
            raise Unbuildable(f"the factory was called with num_envs={self.size}, but its {kind} holds {size} envs")

    @property
    def unwrapped(self) -> Batch:
        return self

    @property
    def _np_random(self) -> Any:
        return self._find("_np_random")

    def abilities(self) -> dict[str, Any]:
        stack = list(layers(self.simulator))
        declared = self._find("autoreset_mode") or self.metadata.get("autoreset_mode")
        declared = declared or (getattr(stack[-1], "metadata", None) or {}).get("autoreset_mode")
        usual = "SameStep" if hasattr(gym.vector.VectorEnv, "step_async") else "NextStep"  # 0.29, or later.
        mode = _MODES.get(str(getattr(declared, "value", declared or usual)).lower().replace("_", ""))
        if mode is None:
            raise Unbuildable(f"the batch's autoreset_mode is {declared!r}, and none of {', '.join(_MODES.values())}")
        has_masks = self.metadata.get(masks.KEY, mode == "Disabled" or masks.are_read_by(stack))
        return {"autoreset_mode": mode, "has_masks": bool(has_masks), "has_threads": self.has_threads}

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        mask = options.get(masks.KEY) if isinstance(options, Mapping) else None
        if mask is not None and self.observations is None:  # A new process has no episode to keep.
            mask, options = None, {key: value for key, value in options.items() if key != masks.KEY} or None
        if seed is None and self._needs_a_seed:  # Its own default may be the same in every process.
            seed = secrets.randbelow(2**30)
        elif seed is not None and not self._is_rebuilt and self._is_envpool():
            warn_trainer('envpool ignores the seed of a reset. Give it one as it is built: kwargs={"seed": ...}.')
        given = {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
        result = self.simulator.reset(**given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("a batch's reset must return its observations and one dict of infos, as Gymnasium's does")
        self._needs_a_seed, self._to_own_kind = False, arrays.converter_like(result[0])
        result = arrays.to_numpy(result)
        sizes = {leaf.shape[:1] for leaf in arrays.leaves(result[0]) if isinstance(leaf, np.ndarray)}
        if mask is not None and not mask.all() and sizes == {(mask.sum(),)}:
            result = masks.fill_in(mask, result, self.observations)
        elif sizes - {(self.size,)}:
            raise ValueError(
                f"the batch holds {self.size} envs, but its observations have shapes that begin with {sorted(sizes)}. "
                "A simulator that returns only the first envs to be ready, by a `batch_size`, cannot be served."
            )
        self.observations = result[0]
        return result  # type: ignore[no-any-return]

    def _is_envpool(self) -> bool:
        return any(base.__module__.startswith("envpool.") for base in type(list(layers(self.simulator))[-1]).__mro__)

    def step(self, actions: Any) -> Any:
        result = self.simulator.step(self._to_own_kind(actions) if self._to_own_kind else actions)
        result = arrays.to_numpy(tuple(result)) if arrays.may_be_foreign() else tuple(result)
        self.observations = result[0]
        return result

    def render(self) -> list[Any]:
        """A frame for each env, or one for all."""
        frames = arrays.to_numpy(self.simulator.render())
        is_each = isinstance(frames, (tuple, list)) or np.ndim(frames) == 4
        return list(frames) if is_each and len(frames) == self.size else [frames]

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()
