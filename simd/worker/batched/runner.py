"""Runs requests on a batch. It ends its own episodes, so to the client its one row never ends."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from time import monotonic_ns
from typing import Any, Callable

import numpy as np

from simd.worker.attributes import Attributes
from simd.worker.batched.batch import Batch, converter_like
from simd.worker.counters import BOUNDS_NANOSECONDS, EPISODES, FIRST_BUCKET, STEP_NANOSECONDS
from simd.worker.env_runner import EnvRunner, end_forked_child
from simd.worker.preview import Frames
from simd_client.wire import objects, trees
from simd_client.wire.encoding import type_name
from simd_client.wire.memory import OP, STARTED
from simd_client.wire.ops import STEP, STEPPED


class BatchRunner(EnvRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        (hosted,) = self.envs
        hosted.attributes = _BatchAttributes(hosted.env, self._spec["allowed"], objects.permission_in(self._spec))
        hosted.frames = _FirstEnvsFrames(hosted.env, self._spec)

    def _step(self, op: int, calls: Iterable[tuple[int, Any]], fresh: Callable[[Any], Any], flags: int) -> None:
        cells, hosted = self._cells, self.envs[0]
        counts, size = hosted.counts, hosted.env.size
        for row, actions in calls:
            if hosted.over and op != STEP:  # Its reset has failed.
                self._reset([(row, None)], flags)
                continue
            cells[STARTED] = started = monotonic_ns()
            cells[OP] = STEP
            try:
                result = hosted.env.step(fresh(actions))
                if self._forked:
                    end_forked_child()
                elapsed = monotonic_ns() - started
                _, _, terminated, truncated, _ = result
                counts[STEP_NANOSECONDS] += elapsed
                counts[FIRST_BUCKET + bisect_left(BOUNDS_NANOSECONDS, elapsed // size)] += size
                counts[EPISODES] += int(np.count_nonzero(np.logical_or(terminated, truncated)))
                self._reply.add(STEPPED, row, result)
            except Exception as error:
                self._fail(row, error)


class _BatchAttributes(Attributes):
    """Values come and go in lists: one for each env where the simulator keeps them apart, or else one for all."""

    def __init__(self, batch: Batch, allowed: Any, permission: objects.Permission) -> None:
        super().__init__(batch.simulator, allowed, permission)
        self._size, self._core = batch.size, getattr(batch.simulator, "unwrapped", batch.simulator)

    def get(self, path: Any) -> tuple[str, Any]:
        if hasattr(self._core, "call") and "." not in path:
            return "value", self.call(path, [], {})[0]
        value = getattr(*self._find(path, "attributes"))
        return ("callable", type_name(value)) if callable(value) else ("value", [trees.to_numpy(value)])

    def call(self, path: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[Any, Any]]:
        if not hasattr(self._core, "call") or "." in path:
            result, filled = super().call(path, args, kwargs)
            return [trees.to_numpy(result)], filled
        self._find(path, "attributes", "methods")
        if self._allowed is not None:  # It cannot be told beforehand whether the name is a method's.
            self._permit(path, "methods")
        return trees.to_numpy(list(self._core.call(path, *args, **kwargs))), {}

    def set(self, path: str, value: Any) -> None:
        if hasattr(self._core, "set_attr") and "." not in path:
            self._find(path, "attributes")
            self._core.set_attr(path, value * self._size if len(value) == 1 else value)
        elif len(value) == 1:
            convert = converter_like(getattr(*self._find(path, "attributes"), None))
            super().set(path, convert(value[0]) if convert and isinstance(value[0], np.ndarray) else value[0])
        else:
            raise ValueError(f"this batch has one {path!r} for all its envs, so they cannot be given different ones")


class _FirstEnvsFrames(Frames):
    def _look(self, in_use: bool, spare_memory: bool, spare_time: bool) -> Any:
        self.observation = [leaf[0] for leaf in trees.leaves(self._env.observations) if isinstance(leaf, np.ndarray)]
        return super()._look(True, spare_memory, spare_time)
