"""A vector env in the form of one env, whose values are the whole batch's, in NumPy's arrays."""

from __future__ import annotations

import copy
import functools
import secrets
import sys
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from simd.worker.batched.playground import PlaygroundEnvs
from simd.worker.building.compat import box, dict_space, gym, supply_spaces
from simd.worker.faults import Unbuildable
from simd.worker.layers import layers
from simd.worker.notices import warn_trainer
from simd_client.wire import trees


class Traits(NamedTuple):
    """What simd knows of particular simulators, which they do not declare. It assumes nothing of any other."""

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


_MODES = {"nextstep": "NextStep", "samestep": "SameStep", "disabled": "Disabled"}
_MASK = "reset_mask"


class Batch:
    """Its spaces are those of one env. Whatever looks into a single env's layers stops here."""

    observation_space: Any = None
    action_space: Any = None
    has_threads = False
    """It started some as it was built. They leave no core on which a client could watch for its reply."""

    def __init__(self, simulator: Any, share: Mapping[str, Any], spaces: Mapping[str, Any], is_seeded: bool) -> None:
        """`spaces` are the table's. `is_seeded` says that it was built with seeds of its own."""
        self.size: int = share["size"]
        self._declared, self._share = spaces, share
        self._needs_a_seed = share["first"] > 0 and not is_seeded
        self._to_own_kind: Callable[[Any], Any] | None = None
        self.observations: Any = None
        """The latest."""
        self.hold(simulator)

    def hold(self, simulator: Any) -> None:
        """Again once it is wrapped."""
        self.simulator = simulator
        self._check_size()
        self._traits = traits_of(list(layers(simulator))[-1])
        for name in ("observation_space", "action_space"):
            setattr(self, name, _as_gymnasiums(self._find(f"single_{name}")))
            if getattr(self, name) is None and not self._declared.get(name):
                raise Unbuildable(f"the batch has no single_{name}. Give it one, or give the env's table an {name}.")
        supply_spaces(self, self._declared)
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
        return {
            "autoreset_mode": self._mode(),
            "asked_mode": self._share["autoreset_mode"],
            "has_masks": bool(self.metadata.get(_MASK, self._traits.partial_reset)),
            "takes_env_idx": self._traits.partial_reset == "env_idx",
            "final_key": self._traits.final_key,
            "stacks_finals": self._traits.stacks_finals,
            "has_threads": self.has_threads,
        }

    def _mode(self) -> str:
        own = (
            getattr(layer, "autoreset_mode", None) or (getattr(layer, "metadata", None) or {}).get("autoreset_mode")
            for layer in layers(self.simulator)
        )
        declared = "Disabled" if self._traits.never_resets else next(filter(None, own), None)
        declared = declared or self._traits.mode or self._share["autoreset_mode"]
        if declared is None:
            raise Unbuildable(
                f"this {type(self.simulator).__name__} does not declare when it resets an env whose episode has ended. "
                'Give autoreset_mode, as a keyword or in its table: "same_step" if it does so in that very step, '
                'as Isaac Lab and mjlab do; "next_step" if in the following one; "disabled" if it never does, as a '
                "bare ManiSkill env."
            )
        mode = _MODES.get(str(getattr(declared, "value", declared)).lower().replace("_", ""))
        if mode is None:
            raise Unbuildable(f"the batch's autoreset_mode is {declared!r}, and none of {', '.join(_MODES.values())}")
        return mode

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        mask: Any = options.get(_MASK) if isinstance(options, Mapping) else None
        if mask is not None and (self.observations is None or self._traits.partial_reset == "env_idx"):
            options = {key: value for key, value in options.items() if key != _MASK} or None
            if self.observations is None:  # A new process has no episode to keep.
                mask = None
            else:
                options = {**(options or {}), "env_idx": self._convert(np.flatnonzero(mask))}
        if seed is None and self._needs_a_seed:  # Its own default may be the same in every process.
            seed = secrets.randbelow(2**30)
        elif seed is not None and self._traits.ignores_reset_seeds and not self._share["is_rebuilt"]:
            warn_trainer('envpool ignores the seed of a reset. Give it one as it is built: kwargs={"seed": ...}.')
        is_partial = mask is not None and not mask.all()
        before = copy.deepcopy(self.observations) if is_partial else None  # It may write into the same arrays.
        given = {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
        result = self.simulator.reset(**given)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("a batch's reset must return its observations and one dict of infos, as Gymnasium's does")
        self._needs_a_seed, self._to_own_kind = False, converter_like(result[0])
        observations, infos = trees.to_numpy(result)
        sizes = {leaf.shape[:1] for leaf in trees.leaves(observations) if isinstance(leaf, np.ndarray)}
        if is_partial and sizes == {(np.count_nonzero(mask),)}:  # Only the rows that it has reset, as in envpool.
            observations = trees.map_leaves(functools.partial(_overlay, mask), observations, before)
            infos = _spread(mask, infos)
        elif sizes - {(self.size,)}:
            raise ValueError(
                f"the batch holds {self.size} envs, but its observations have shapes that begin with {sorted(sizes)}. "
                "A simulator that returns only the first envs to be ready, by a `batch_size`, cannot be served."
            )
        elif is_partial:
            self._check_others(mask, before, observations)
        self.observations = observations
        return observations, infos

    def _check_others(self, mask: Any, before: Any, after: Any) -> None:
        def compare(_: Any, old: Any, new: Any) -> None:
            if isinstance(old, np.ndarray) and old.dtype != object:
                differs = ((old != new) & ((old == old) | (new == new))).reshape(self.size, -1).any(1)  # NaN is NaN.
            else:
                differs = np.array([repr(one) != repr(other) for one, other in zip(old, new)])
            if changed := np.flatnonzero(differs & ~mask).tolist():
                raise RuntimeError(
                    f"a reset of only some envs changed the observations of {len(changed)} others, such as env "
                    f"{self._share['first'] + changed[0]}. The simulator or a wrapper ignores reset_mask: reset all."
                )

        trees.map_columns(compare, self.observation_space, before, after)

    def _convert(self, value: Any) -> Any:
        if type(value) is dict and trees.BFLOAT16 in value:
            value = self._convert(value[trees.BFLOAT16])
            if self._to_own_kind:
                return value.bfloat16() if hasattr(value, "bfloat16") else value.astype("bfloat16")
        elif type(value) is dict:
            return {key: self._convert(part) for key, part in value.items()}
        elif type(value) is tuple:
            return tuple(map(self._convert, value))
        return self._to_own_kind(value) if self._to_own_kind and isinstance(value, np.ndarray) else value

    def step(self, actions: Any) -> Any:
        result = tuple(self.simulator.step(self._convert(actions)))
        if "torch" in sys.modules or "jax" in sys.modules:
            result = trees.to_numpy(result)
        self.observations = result[0]
        return result

    def render(self) -> list[Any]:
        """A frame for each env, or one for all."""
        frames = trees.to_numpy(self.simulator.render())
        is_each = isinstance(frames, (tuple, list)) or np.ndim(frames) == 4
        return list(frames) if is_each and len(frames) == self.size else [frames]

    def close(self) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


def converter_like(values: Any) -> Callable[[Any], Any] | None:
    """What turns an array of NumPy's into the kind that `values` hold, on their device. None if those are NumPy's."""
    for leaf in trees.leaves(values):
        if trees.is_a(leaf, "torch", "Tensor"):
            return functools.partial(sys.modules["torch"].as_tensor, device=leaf.device)
        if trees.is_a(leaf, "jax", "Array"):
            return sys.modules["jax"].numpy.asarray  # type: ignore[no-any-return]
    return None


def _as_gymnasiums(space: Any) -> Any:
    """mjlab has dataclasses of its own for spaces."""
    if isinstance(space, gym.Space) or not hasattr(space, "__dataclass_fields__"):
        return space
    if hasattr(space, "spaces"):
        return dict_space({key: _as_gymnasiums(part) for key, part in space.spaces.items()})
    low, high = (getattr(space, name, None) for name in ("low", "high"))
    bounds = [None if bound is None or np.isinf(bound).all() else bound for bound in (low, high)]
    return box(tuple(space.shape), space.dtype, *bounds)


def _overlay(mask: Any, some: Any, others: Any) -> Any:
    others[mask] = some
    return others


def _spread(mask: Any, infos: Mapping[str, Any]) -> dict[str, Any]:
    """The infos of all envs, from those of the envs under the mask."""
    spread: dict[str, Any] = {}
    for key, value in infos.items():
        if isinstance(value, Mapping):
            value = _spread(mask, value)
        elif isinstance(value, np.ndarray) and value.shape[:1] == (mask.sum(),):
            value = _overlay(mask, value, np.zeros((len(mask), *value.shape[1:]), value.dtype))
        spread[key] = value
        if not key.startswith("_"):
            spread.setdefault(f"_{key}", mask.copy())
    return spread
