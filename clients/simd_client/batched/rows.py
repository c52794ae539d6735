"""A view's envs as the session's rows, which are processes: the calls that go to them, and what comes back."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from simd_client.batched import joining
from simd_client.core import attributes, old_gymnasium
from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.old_gymnasium import AutoresetMode
from simd_client.core.session import Session
from simd_client.errors import SimdError
from simd_client.wire import ops
from simd_client.wire.columns import Block

# They differ only in what follows a lost process. The simulator ends its own episodes.
_STEP_OPS = {"NextStep": ops.STEP_OR_RESET, "SameStep": ops.STEP_AND_RESET, "Disabled": ops.STEP}
_FINAL_OBSERVATION = "final_observation" if old_gymnasium.IS_029 else "final_obs"


class BatchRows:
    def __init__(self, session: Session, description: Description) -> None:
        assert session.recipe.batch
        assert description.batch
        self._session, self._name = session, session.recipe.env
        self._observation_space, self._action_space = description.observation_space, description.action_space
        self.count, self.spans = session.recipe.batch.total, session.recipe.batch.spans
        self.sizes = [span.stop - span.start for span in self.spans]
        self.mode = AutoresetMode(description.batch["autoreset_mode"])
        self.has_masks: bool = description.batch["has_masks"]
        self._op = _STEP_OPS[self.mode.value]
        self._latest_rewards = np.zeros(0)

    def envs_of(self, processes: Sequence[int]) -> Any:
        return np.concatenate([np.arange(0), *(np.r_[self.spans[process]] for process in processes)])

    def processes_of(self, ids: Any, what: str) -> list[int]:
        """`ids` must name all the envs of each, in their order."""
        ids = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
        if ids.size and (ids.dtype.kind not in "iu" or ids.ndim != 1 or ids.min() < 0 or ids.max() >= self.count):
            raise ValueError(f"ids must be whole numbers from 0 to {self.count - 1}, not {ids}")
        processes = list(dict.fromkeys((ids // self.sizes[0]).tolist()))
        if not np.array_equal(ids, self.envs_of(processes)):
            raise ValueError(
                f"{self._name} is batched, so {what} takes all {self.sizes[0]} envs of a process at once, in their "
                "order. envs_per_process makes smaller batches."
            )
        return processes

    def for_each_env(self, by_process: Sequence[Sequence[Any]]) -> list[Any]:
        """Each process gives a value for each of its envs, or one for all."""
        return [value for own, size in zip(by_process, self.sizes) for value in list(own) * (size // len(own))]

    def steps(self, actions: Any, processes: Sequence[int]) -> list[Block]:
        blocks, start, sizes = [], 0, [self.sizes[process] for process in processes]
        for process, size in zip(processes, sizes):
            own = joining.cut(self._action_space, actions, slice(start, start := start + size), sum(sizes))
            blocks.append(Block.of(self._op, process, own, False, self._session.permission))
        return blocks

    def resets(self, seed: Any, options: Any, processes: Sequence[int]) -> list[Block]:
        if isinstance(options, list):
            raise ValueError(f"{self._name} is batched, so one reset serves all its envs, with one dict of options")
        mask = self._mask_in(options)
        seeds, each, start = {}, {}, 0
        count = sum(self.sizes[process] for process in processes)
        for process in processes:
            span = self.spans[process]
            if seed is None or isinstance(seed, numbers.Integral):
                seeds[process] = None if seed is None else int(seed) + span.start
            elif len(seed) == count:
                seeds[process] = seed[start : (start := start + self.sizes[process])]
            elif mask is not None and len(seed) == mask.sum():  # As ALE takes them.
                seeds[process] = seed[start : (start := start + int(mask[span].sum()))]
            else:
                raise ValueError(f"{len(seed)} seeds were given for {count} envs")
            if mask is None:
                each[process] = options
            elif mask[span].any():
                rest = {key: value for key, value in options.items() if key != "reset_mask"}
                each[process] = {**rest, "reset_mask": mask[span]} if self.has_masks else rest or None
        return self._session.resets(list(each), seeds, each)  # type: ignore[arg-type]

    def _mask_in(self, options: Any) -> Any:
        if not (isinstance(options, Mapping) and "reset_mask" in options):
            return None
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a NumPy array of bool, not {mask!r}")
        if mask.shape != (self.count,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({self.count},) and at least one True, not {mask}")
        for env, span in zip(self._session.envs, self.spans):
            if mask[span].any() and not mask[span].all() and not self.has_masks:
                raise ValueError(
                    f"{self._name} cannot reset only some envs of a batch: its reset does not read "
                    'options["reset_mask"]. If it does, say so with metadata["reset_mask"] = True.'
                )
            if env.observed is None and not mask[span].all():
                raise ResetNeeded("reset every env once before using reset_mask")
        return mask

    def results(self, call: Call, processes: Sequence[int]) -> Any:
        """A step's five results, in which a reset has reward 0. None if a process has never observed anything."""
        steps: dict[int, Any] = {}
        resets: dict[int, Any] = {}
        for block in call.results:
            self._session.warn_of_placeholders(block.layout)
            (resets if block.code == ops.BEGAN else steps).update(
                zip(block.rows, block.values(self._session.permission))
            )
        parts = [self._part(process, steps.get(process), resets.get(process)) for process in processes]
        if not parts or None in parts:
            return None
        if len(parts) == 1 and isinstance(parts[0][1], np.ndarray):
            return parts[0]
        observations, *outcomes, infos = zip(*parts)
        sizes = [self.sizes[process] for process in processes]
        dtypes = np.asarray(self._latest_rewards).dtype, bool, bool
        return (
            joining.join(self._observation_space, observations),
            *(_join_outcomes(own, sizes, dtype) for own, dtype in zip(outcomes, dtypes)),
            joining.join_infos(infos, sizes) if len(infos) > 1 else infos[0],
        )

    def _part(self, process: int, step: Any, reset: Any) -> Any:
        """What simd puts in a process's place has plain numbers for its reward and its flags."""
        size, env = self.sizes[process], self._session.envs[process]
        if step and type(step[2]) is not bool:
            self._latest_rewards = step[1]
            return step
        if not (step or reset):
            return (env.observation(), 0.0, False, False, {}) if env.observed else None
        outcome, told = (step[1:4], joining.for_each(step[4], size)) if step else ((0.0, False, False), {})
        if not reset:
            return (step[0], *outcome, told)
        infos = dict(reset[1])
        if "simd" in infos:
            infos.update(joining.for_each({"simd": infos["simd"]}, size))
        if step and step[3]:
            finals = {_FINAL_OBSERVATION: joining.apart(self._observation_space, step[0], size), "final_info": told}
            infos.update({**finals, **{f"_{key}": np.ones(size, bool) for key in finals}})
        return (reset[0], *outcome, infos)

    def raise_first_error(self, call: Call, results: Any = None) -> None:
        try:
            call.raise_first_error(results)
        except SimdError as error:
            error.indices = self.envs_of(error.indices).tolist()
            raise

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        session = self._session
        if name == "spec":
            return [None] * self.count
        return self.for_each_env(attributes.call(session, session.rows, name, args, kwargs))

    def read(self, name: str) -> list[Any]:
        """Unlike `call`, it leaves a method uncalled."""
        if name == "spec":
            return self.call(name, (), {})
        found = attributes.read(self._session, self._session.rows, name)
        return self.for_each_env([[functools.partial(_call_one, own)] if callable(own) else own for own in found])

    def write(self, name: str, values: Sequence[Any], processes: Sequence[int]) -> None:
        """`values` has one for each env of the view."""
        each = [list(values[self.spans[process]]) for process in processes]
        alike = [own[:1] if all(value is own[0] for value in own) else own for own in each]
        attributes.write(self._session, processes, name, alike)


def _join_outcomes(parts: Sequence[Any], sizes: Sequence[int], dtype: Any) -> Any:
    """`dtype` is for the plain numbers among them, unless the arrays have another."""
    dtype = next((part.dtype for part in parts if isinstance(part, np.ndarray)), dtype)
    return np.concatenate(
        [np.full(size, part, dtype) if type(part) in (bool, float) else part for part, size in zip(parts, sizes)]
    )


def _call_one(method: Any, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)[0]
