"""Random generators: those that an env holds, and the process's global ones."""

from __future__ import annotations

import array
import contextlib
import importlib
import random
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import numpy as np
from numpy.random import SeedSequence

from simd.worker.carrying.native import Native, dump_plain, load_plain, memory_at
from simd.worker.faults import Unbuildable
from simd_client.wire.spaces import new_generator

_TWISTER_BYTES = 625 * 4
"""A Mersenne Twister's words, and its position among them."""


def _as_lists(state: Any) -> Any:
    if type(state) is dict:
        return {key: _as_lists(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return list(map(int, state))
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def _read_seeds(seeds: Any) -> tuple[Any, ...]:
    return _as_lists(seeds.entropy), tuple(map(int, seeds.spawn_key)), seeds.pool_size, seeds.n_children_spawned


def _write_seeds(seeds: Any, state: tuple[Any, ...]) -> None:
    seeds.__init__(state[0], spawn_key=state[1], pool_size=state[2], n_children_spawned=state[3])


def _read_bits(bits: Any) -> tuple[Any, ...]:
    """With its seed sequence, from which `spawn` draws."""
    state, seeds = bits.state, bits._seed_seq
    state = state if state["bit_generator"] == "PCG64" else _as_lists(state)
    return state, _read_seeds(seeds) if type(seeds) is SeedSequence else None


def _write_bits(bits: Any, state: tuple[Any, ...]) -> None:
    bits.state = state[0]
    if state[1] and type(bits._seed_seq) is SeedSequence:
        _write_seeds(bits._seed_seq, state[1])


def _read_torch(generator: Any) -> tuple[bytes, str]:
    return generator.get_state().numpy().tobytes(), str(generator.device)


def _write_torch(generator: Any, state: tuple[bytes, str]) -> None:
    generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state[0], np.uint8).copy()))


def _generator(read: Callable[[Any], Any], write: Callable[[Any, Any], object], new: Callable[[Any], Any]) -> Native:
    """`new` gives one of the kind that a state is for."""

    def make(state: Any) -> Any:
        generator = new(state)
        write(generator, state)
        return generator

    return Native(read, write, make, always=True)


NATIVES = {
    "numpy.random._generator.Generator": _generator(
        lambda generator: _read_bits(generator.bit_generator),
        lambda generator, state: _write_bits(generator.bit_generator, state),
        lambda state: new_generator(state[0]),
    ),
    "numpy.random.bit_generator.BitGenerator": _generator(
        _read_bits, _write_bits, lambda state: new_generator(state[0]).bit_generator
    ),
    "numpy.random.bit_generator.SeedSequence": _generator(_read_seeds, _write_seeds, lambda _: SeedSequence()),
    "numpy.random.mtrand.RandomState": _generator(
        lambda generator: _as_lists(np.random.RandomState.get_state(generator, legacy=False)),
        np.random.RandomState.set_state,
        lambda state: np.random.RandomState(new_generator(state).bit_generator),
    ),
    "random.Random": _generator(random.Random.getstate, random.Random.setstate, lambda _: random.Random()),
    "torch._C.Generator": _generator(_read_torch, _write_torch, lambda state: sys.modules["torch"].Generator(state[1])),
}


class GlobalGenerators:
    """Python's, NumPy's and torch's. Asking the first two takes 50 µs, so their memory says whether they moved."""

    def __init__(self) -> None:
        self._python: Any = random._inst
        self._numpy: Any = np.random.mtrand._rand
        *words, position = self._python.getstate()[1]
        self._python_memory = _find_in(self._python, struct.pack("625I", position, *words))
        self._find_numpys_memory()
        self._seen: tuple[Any, ...] = ()
        self._state = b""

    def _find_numpys_memory(self) -> None:
        self._bits = self._numpy._bit_generator  # Held, so that its memory is.
        is_twister = type(self._bits) is np.random.MT19937
        self._numpy_memory = memory_at(self._bits.ctypes.state_address, _TWISTER_BYTES * is_twister)

    @property
    def objects(self) -> dict[str, Any]:
        """An env may hold one of them as its own."""
        torch = getattr(sys.modules.get("torch"), "default_generator", None)
        return {"random": self._python, "numpy.random": self._numpy, **({"torch": torch} if torch else {})}

    def read(self) -> list[bytes]:
        """The first two in one piece, and then each of torch's."""
        if self._bits is not self._numpy._bit_generator:
            self._find_numpys_memory()
        if self._seen != (self._python_memory, self._numpy_memory, self._python.gauss_next):
            version, words, gaussian = random.getstate()
            state = self._numpy.get_state(legacy=False)
            key = state["state"].pop("key").tobytes() if self._numpy_memory else None
            self._state = dump_plain(((version, array.array("I", words).tobytes(), gaussian), _as_lists(state), key))
            # A normal draw that was left over is used up with no change to that memory.
            is_seen = key and not state["has_gauss"]
            self._seen = (bytearray(self._python_memory), bytearray(self._numpy_memory), gaussian) if is_seen else ()
        return [self._state, *[_read_torch(one)[0] for one in _of_torch()]] if "torch" in sys.modules else [self._state]

    def write(self, states: list[bytes]) -> None:
        ((version, words, gaussian), state, key), of_torch = load_plain(states[0]), states[1:]
        random.setstate((version, tuple(array.array("I", words)), gaussian))
        self._numpy.set_state({**state, "state": {**state["state"], "key": array.array("I", key)}} if key else state)
        with contextlib.suppress(ImportError):  # Then the env does not use it.
            if len(of_torch) > 1:
                importlib.import_module("torch").cuda.init()
            elif of_torch:
                importlib.import_module("torch")
        for generator, raw in zip(_of_torch(), of_torch):
            _write_torch(generator, (raw, ""))
        self._seen = ()


class GeneratorsOfEachEnv(GlobalGenerators):
    """For envs that share a process. Their memory is copied, since setting them takes as long as ten cheap steps."""

    def __init__(self, envs: int, switch_gl: Callable[[int, int], None]) -> None:
        super().__init__()
        self._switch_gl, self._place = switch_gl, 0
        self._saved: list[Any] = [None] * envs
        state, marker = self._numpy.get_state(), 0.123456789
        self._numpy.set_state((*state[:3], 1, marker))  # NumPy draws normal numbers in pairs, and keeps the second.
        self._memory = self._python_memory, self._numpy_memory, _find_in(self._numpy, struct.pack("id", 1, marker))
        self._numpy.set_state(state)

    def turn_to(self, place: int) -> None:
        """Before each call to the env at `place`, which gets back its generators and its GL context."""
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


def _find_in(generator: object, held: bytes) -> memoryview:
    memory = memory_at(id(generator), type(generator).__basicsize__)
    start = memory.tobytes().find(held)
    if start < 0:
        raise Unbuildable("simd cannot read this Python's global generators. Use envs_per_process=1, and no replay")
    return memory[start : start + len(held)]


@contextlib.contextmanager
def preserved(held: Iterable[Any]) -> Iterator[None]:
    """Undoes what the block draws from the global generators, and from any among `held`."""
    natives = ((one, NATIVES.get(f"{type(one).__module__}.{type(one).__name__}")) for one in held)
    own = [(native.write, one, native.read(one)) for one, native in natives if native and native.write]
    shared = GlobalGenerators()
    states = shared.read()
    try:
        yield
    finally:
        shared.write(states)
        for write, generator, state in own:
            write(generator, state)


def _of_torch() -> list[Any]:
    torch: Any = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if hasattr(torch, "default_generator") else []
