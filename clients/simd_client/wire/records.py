"""Rarer types, taken apart into plainer values and put together again."""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from simd_client.wire import classes, objects, trees
from simd_client.wire.spaces import SPACE_BUILDERS, new_generator, split_space


@dataclass(unsafe_hash=True)
class Placeholder:
    """Stands in for an object that cannot travel."""

    type_name: str

    def __repr__(self) -> str:
        return f"<simd placeholder for {self.type_name}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("__") or name == "type_name" else self._advice("read", name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "type_name" or name in vars(self):
            raise AttributeError(self._advice("set", name))
        vars(self)[name] = value

    def _advice(self, verb: str, name: str) -> str:
        return (
            f"cannot {verb} {name!r}: this only stands for a {self.type_name} that a call returned in the worker. "
            "Go through attributes, which do reach the simulator: `mass = env.model.body_mass.copy()`, edit it, and "
            "`env.model.body_mass = mass`. Or give the env a method that does it, and call that."
        )


def split_record(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The name and items of `value`'s record, if it has one."""
    kind = type(value)
    if kind in (dict, OrderedDict):
        return kind.__name__, (list(value), list(value.values()))
    if kind in (set, frozenset):
        return kind.__name__, (list(value),)
    if kind in (range, slice):
        return kind.__name__, (value.start, value.stop, value.step)
    if kind is deque:
        return "deque", (list(value), value.maxlen)
    if kind is int:
        return "int", (value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True),)
    if kind is complex:
        return "complex", (value.real, value.imag)
    if kind in (bytearray, np.bytes_):
        return kind.__name__, (bytes(value),)
    if kind is np.str_:
        return "str_", (str(value),)
    if kind is np.ndarray and value.dtype == object:
        return "objects", (value.shape, list(value.flat))
    if kind in (np.ndarray, np.void) and value.dtype.names and not value.dtype.hasobject:
        return "structured", (value.dtype.descr, value.shape if kind is np.ndarray else None, value.tobytes())
    if isinstance(value, np.random.Generator):
        return "Generator", (value.bit_generator.state,)
    if isinstance(value, np.random.RandomState):
        return "RandomState", (value.get_state(),)
    return split_space(value)


def _members(items: object) -> list[Any]:
    # Anything else, a range for one, could expand far beyond the message that brought it.
    if not isinstance(items, list):
        raise ValueError("a record's members must be a list")
    return items


def _objects(shape: tuple[int, ...], elements: list[Any]) -> Any:
    if not isinstance(shape, (tuple, list)):  # NumPy would walk an empty array of any length.
        raise ValueError("an array's shape must be a tuple")
    return trees.objects(_members(elements)).reshape(shape)


def _structured(descr: list[Any], shape: tuple[int, ...] | None, raw: bytes) -> Any:
    array = np.frombuffer(raw, np.lib.format.descr_to_dtype(descr)).copy()
    return array[0] if shape is None else array.reshape(shape)


def _random_state(state: tuple[Any, ...]) -> Any:
    generator = np.random.RandomState(0)
    generator.set_state(state)
    return generator


BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(_members(keys), values)),
    "OrderedDict": lambda keys, values: OrderedDict(zip(_members(keys), values)),
    "set": lambda members: set(_members(members)),
    "frozenset": lambda members: frozenset(_members(members)),
    "deque": lambda members, maxlen: deque(_members(members), maxlen),
    "range": range,
    "slice": slice,
    "int": lambda raw: int.from_bytes(memoryview(raw), "little", signed=True),
    "complex": complex,
    "bytearray": lambda raw: bytearray(memoryview(raw)),
    "bytes_": lambda raw: np.bytes_(bytes(memoryview(raw))),
    "str_": lambda text: np.str_("" + text),
    "objects": _objects,
    "structured": _structured,
    "Generator": new_generator,
    "RandomState": _random_state,
    objects.RECORD: objects.refuse,
    **classes.BUILDERS,
    **SPACE_BUILDERS,
}

# A range is tiny on the wire and endless to iterate, so only plain containers may hold one.
MAY_HOLD_RANGES = frozenset({"dict", "OrderedDict", "set", "frozenset", "deque", "objects"})
