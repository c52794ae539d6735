"""Lets each env of a shared process have the global generators and the GL context to itself, as if it were alone."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

import numpy as np

from simd.worker.faults import Unbuildable
from simd.worker.gl import GlContexts

_WORDS_BYTES = 625 * 4
"""A Mersenne Twister's words, and its position among them."""


class SharedProcess:
    """The generators' memory is copied, since their own getters and setters take as long as ten cheap steps."""

    def __init__(self, envs: int, gl: GlContexts) -> None:
        self._switch_gl, self._place = gl.switch, 0
        self._python: Any = random.random.__self__  # type: ignore[attr-defined]
        self._numpy: Any = np.random.random.__self__  # type: ignore[attr-defined]
        self._twister = self._numpy._bit_generator  # Held, so that its memory is.
        self._memory = _python_words(self._python), _view(self._twister.ctypes.state_address), _gaussian(self._numpy)
        self._saved: list[Any] = [None] * envs

    def turn_to(self, place: int) -> None:
        """Before each call to the env at `place`."""
        left = self._place
        if left == place:
            return
        self._place, python, torch = place, self._python, sys.modules.get("torch")
        words, numpy_words, gaussian = self._memory
        self._saved[left] = (
            words.tobytes(),
            numpy_words.tobytes(),
            gaussian.tobytes(),
            python.gauss_next,
            torch and torch.get_rng_state(),
        )
        if saved := self._saved[place]:
            words[:], numpy_words[:], gaussian[:], python.gauss_next, torchs = saved
            if torch and torchs is not None:
                torch.set_rng_state(torchs)
        self._switch_gl(left, place)


def _view(address: int, size: int = _WORDS_BYTES) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def _find_in(generator: object, held: bytes) -> memoryview:
    memory = _view(id(generator), type(generator).__basicsize__)
    start = memory.tobytes().find(held)
    if start < 0:
        raise Unbuildable("this Python's global generators cannot be kept apart for each env. Use envs_per_process=1")
    return memory[start : start + len(held)]


def _python_words(generator: random.Random) -> memoryview:
    *words, position = generator.getstate()[1]
    return _find_in(generator, struct.pack("625I", position, *words))


def _gaussian(generator: Any) -> memoryview:
    """NumPy draws them in pairs, and keeps the second."""
    state, marker = generator.get_state(), 0.123456789
    generator.set_state((*state[:3], 1, marker))
    try:
        return _find_in(generator, struct.pack("id", 1, marker))
    finally:
        generator.set_state(state)
