"""Steps, which are nearly all of a worker's calls.

A worker wakes with cold caches, so each line of Python that it runs costs several times what a profile of a
warm loop shows. Most steps are like the one before: the same form of action, and a small, flat result of the
same types. Those take a short cut that checks the form and moves the bytes in a handful of C calls.
"""

from __future__ import annotations

import struct
from bisect import bisect_left
from time import perf_counter_ns
from typing import Any

import numpy as np

from simd.worker.counters import EPISODES, FIRST_BUCKET, LATENCY_BOUNDS, STEP_NANOSECONDS, STEPS
from simd.worker.preview.frames import Frames
from simd_client.wire.encoding import encode
from simd_client.wire.link import EPISODE_OVER, RESULT, packet_head

Result = tuple[Any, Any, Any, Any, Any]

_BOUNDS_NANOSECONDS = [int(bound * 1e9) for bound in LATENCY_BOUNDS]
_FORMATS = {float: "d", np.float64: "d", int: "q", np.int64: "q", bool: "?", np.bool_: "?"}
_LARGEST_BYTES, _MOST_LEAVES = 8192, 64
_MOST_MISFITS = 1000


class Stepper:
    def __init__(self, env: Any, counts: memoryview, frames: Frames) -> None:
        self._env, self._counts, self._frames = env, counts, frames
        self._mould: Mould | None = None
        self._misfits = 0

    def step(self, action: Any) -> bytes | tuple[int, Result]:
        """The reply's whole packet if the short cut applies; otherwise its code and the result."""
        counts = self._counts
        started = perf_counter_ns()
        observation, reward, terminated, truncated, info = self._env.step(action)
        elapsed = perf_counter_ns() - started
        counts[STEPS] += 1
        counts[STEP_NANOSECONDS] += elapsed
        counts[FIRST_BUCKET + bisect_left(_BOUNDS_NANOSECONDS, elapsed)] += 1
        self._frames.observation = observation
        result = (observation, reward, terminated, truncated, info)
        try:
            if terminated or truncated:
                counts[EPISODES] += 1
                return EPISODE_OVER, result
        except ValueError:  # One flag per agent: pass it on, as a local env would.
            return RESULT, result
        packet = self._mould and self._mould.cast(observation, reward, terminated, truncated, info)
        if packet:
            return packet
        if self._misfits < _MOST_MISFITS:
            self._misfits += 1
            self._mould = Mould.of(result)
        return RESULT, result


class Mould:
    """Packs results that have the layout of its example, to the bytes that `encode` would give."""

    def __init__(self, example: Result) -> None:
        observation, reward, terminated, truncated, info = example
        self._observation_keys = tuple(observation) if type(observation) is dict else None
        if type(info) is not dict or not all(type(key) is str for key in (*info, *(self._observation_keys or ()))):
            raise TypeError("not a plain dict")
        self._info_keys = tuple(info)
        parts = (observation,) if self._observation_keys is None else observation.values()
        leaves = [*parts, reward, terminated, truncated, *info.values()]
        self._types = list(map(type, leaves))
        self._arrays = [(index, *_form(leaf)) for index, leaf in enumerate(leaves) if type(leaf) not in _FORMATS]
        formats = "".join(_FORMATS.get(type(leaf)) or f"{leaf.nbytes}s" for leaf in leaves)
        size = struct.calcsize(f"<{formats}")
        if size > _LARGEST_BYTES or len(leaves) > _MOST_LEAVES:
            raise TypeError("large enough for the link's shared memory")
        layout, data = encode(example)
        head = packet_head(RESULT, layout, size)
        if head is None or len(data) != size:
            raise TypeError("long keys, or an int beyond 64 bits")
        self._head, self._pack = head, struct.Struct(f"<{len(head)}s{formats}").pack

    @classmethod
    def of(cls, example: Result) -> Mould | None:
        try:
            return cls(example)
        except TypeError:
            return None

    def cast(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bytes | None:
        """None if the result does not fit."""
        if type(info) is not dict or tuple(info) != self._info_keys:
            return None
        if self._observation_keys is None:
            leaves = [observation, reward, terminated, truncated, *info.values()]
        elif type(observation) is dict and tuple(observation) == self._observation_keys:
            leaves = [*observation.values(), reward, terminated, truncated, *info.values()]
        else:
            return None
        if list(map(type, leaves)) != self._types:
            return None
        for index, dtype, shape in self._arrays:
            array = leaves[index]
            if (array.dtype is not dtype and array.dtype != dtype) or array.shape != shape:
                return None
            leaves[index] = array.tobytes()
        try:
            return self._pack(self._head, *leaves)
        except struct.error:  # An int beyond 64 bits.
            return None


def _form(leaf: Any) -> tuple[Any, tuple[int, ...]]:
    if not ((type(leaf) is np.ndarray or isinstance(leaf, np.generic)) and leaf.dtype.kind in "biufc"):
        raise TypeError("not numeric")
    return leaf.dtype, leaf.shape
