"""Types whose state is not in Python attributes: how to read it as built-in values, and how to put it back."""

from __future__ import annotations

import ctypes
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import sys
from array import ArrayType
from typing import Any, Callable, NamedTuple, NoReturn

import numpy as np

_PADDING = 256  # So that few of the wire's layouts serve.


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError(f"an env's state is plain data, and cannot name {module}.{name}")


def dump_plain(value: Any) -> bytes:
    """Built-in values as bytes. A state's form changes from reset to reset, which suits the wire's layouts badly."""
    raw = pickle.dumps(value, 4)
    return raw + bytes(-len(raw) % _PADDING)


def load_plain(raw: bytes) -> Any:
    return _DataOnly(io.BytesIO(raw)).load()


class CannotRestore(Exception):
    """This process has nothing to put the value into, and cannot make it."""


class Native(NamedTuple):
    read: Callable[[Any], Any]
    """Its state, in built-in types only. Never None."""
    write: Callable[[Any, Any], object] | None = None
    """In place. None for a type that is immutable."""
    make: Callable[[Any], Any] | None = None
    always: bool = False
    """Two builds may differ, so it is carried even if it has not changed."""
    watch: Callable[[Any], Callable[[], Any]] | None = None
    """A quicker way: gives a function that returns the part of the state that has changed since, or None."""
    memory: Callable[[Any], dict[str, Any]] | None = None
    """Its arrays, of which the env may keep views."""


def memory_at(address: int, size: int) -> memoryview:
    """To see cheaply whether a native object has changed. The caller keeps that object alive."""
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def size_of(value: Any) -> int:
    """Of a tensor or a buffer, without reading it. 0 for anything else."""
    if isinstance(value, (bytearray, ArrayType)):
        return len(value) * int(getattr(value, "itemsize", 1))
    return int(value.nbytes) if hasattr(type(value), "nbytes") else 0


def size_of_state(state: Any) -> int:
    if type(state) in (tuple, list, dict):
        return sum(map(size_of_state, state.values() if type(state) is dict else state))
    return len(state) if type(state) in (bytes, str) else 8


def array_state(array: Any) -> tuple[Any, ...]:
    dtype = array.dtype
    if dtype.hasobject:
        raise TypeError("its bytes are addresses")
    return dtype.descr if dtype.names else dtype.str, array.shape, array.tobytes()


def new_array(state: tuple[Any, ...]) -> Any:
    descr, shape, raw = state
    dtype = np.lib.format.descr_to_dtype(descr)
    return np.frombuffer(raw, dtype).reshape(shape).copy() if raw else np.zeros(shape, dtype)


def _read_tensor(tensor: Any) -> tuple[Any, ...]:
    return array_state(tensor.detach().cpu().numpy()), str(tensor.device), tensor.requires_grad


def _make_tensor(state: tuple[Any, ...]) -> Any:
    return sys.modules["torch"].from_numpy(new_array(state[0])).to(state[1]).requires_grad_(state[2])


def _read_jax(array: Any) -> tuple[Any, ...]:
    is_key = str(array.dtype).startswith("key")
    return array_state(np.asarray(sys.modules["jax"].random.key_data(array) if is_key else array)), is_key


def _make_jax(state: tuple[Any, ...]) -> Any:
    jax, array = sys.modules["jax"], new_array(state[0])
    return jax.random.wrap_key_data(array) if state[1] else jax.numpy.asarray(array)


def _bounds(value: Any) -> tuple[int | None, ...]:
    return tuple(None if bound is None else int(bound) for bound in (value.start, value.stop, value.step))


NATIVES = {
    "builtins.complex": Native(lambda number: (number.real, number.imag), make=lambda parts: complex(*parts)),
    "builtins.range": Native(_bounds, make=lambda bounds: range(*bounds)),
    "builtins.slice": Native(_bounds, make=lambda bounds: slice(*bounds)),
    "builtins.bytearray": Native(bytes, lambda held, raw: held.__setitem__(slice(None), raw), bytearray),
    "array.array": Native(
        lambda numbers: (numbers.typecode, numbers.tobytes()),
        lambda numbers, state: numbers.__setitem__(slice(None), ArrayType(*state)),
        lambda state: ArrayType(*state),
    ),
    "numpy.dtype": Native(lambda dtype: dtype.descr if dtype.names else dtype.str, make=np.dtype),
    "pathlib.PurePath": Native(str, make=pathlib.Path),
    "pathlib._local.PurePath": Native(str, make=pathlib.Path),
    "decimal.Decimal": Native(str, make=decimal.Decimal),
    "fractions.Fraction": Native(str, make=fractions.Fraction),
    "datetime.datetime": Native(datetime.datetime.isoformat, make=datetime.datetime.fromisoformat),
    "datetime.date": Native(datetime.date.isoformat, make=datetime.date.fromisoformat),
    "datetime.timedelta": Native(
        lambda span: (span.days, span.seconds, span.microseconds), make=lambda parts: datetime.timedelta(*parts)
    ),
    "torch.Tensor": Native(
        _read_tensor, lambda tensor, state: setattr(tensor, "data", _make_tensor(state).data), _make_tensor
    ),
    "jax.Array": Native(_read_jax, make=_make_jax),
}
