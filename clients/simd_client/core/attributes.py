"""Reading, writing and calling what an env has, by dotted path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simd_client.core.session import Session
from simd_client.core.slots import Slot, Ticket
from simd_client.wire.encoding import encode
from simd_client.wire.simd_pb2 import CALL, GET, RENDER, SET


def _run(session: Session, tickets: list[Ticket]) -> list[Any]:
    with session.lock:
        session.run(tickets)
        return [session.value(ticket) for ticket in tickets]


def read(session: Session, slots: Sequence[Slot], path: str) -> list[Any]:
    answers = _run(session, [Ticket(slot, GET, *encode(path)) for slot in slots])
    return [
        _freeze(value) if kind == "value" else _HANDLES[kind](session, slot, path, value)
        for slot, (kind, value) in zip(slots, answers)
    ]


def write(session: Session, slots: Sequence[Slot], path: str, values: Sequence[Any]) -> None:
    # Writing a generator's state again after a crash would repeat episodes.
    remembered = None if "np_random" in path else path
    _run(session, [Ticket(slot, SET, *encode((path, value)), remembered) for slot, value in zip(slots, values)])


def call(session: Session, slots: Sequence[Slot], path: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if path == "set_wrapper_attr" and len(args) == 2 and kwargs.get("force", True):
        write(session, slots, args[0], [args[1]] * len(slots))  # So that it outlives a restart.
        return [True] * len(slots)
    if path == "render" and not args and not kwargs:
        return render(session, slots)
    payload = encode((path, list(args), kwargs))
    answers = _run(session, [Ticket(slot, CALL, *payload) for slot in slots])
    for _, filled in answers:  # ALE, for one, returns its screen by filling an argument.
        for key, array in filled.items():
            (args[key] if isinstance(key, int) else kwargs[key])[...] = array
    return [result for result, _ in answers]


def render(session: Session, slots: Sequence[Slot]) -> list[Any]:
    return _run(session, [Ticket(slot, RENDER) for slot in slots])


def _freeze(value: Any) -> Any:
    """Makes `env.model.body_mass[:] = 0` fail: it would change only this copy."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            _freeze(item)
    return value


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class RemoteObject:
    """An attribute that cannot travel, such as a MuJoCo model. Its own attributes can be read and set."""

    __slots__ = ("_simd",)
    _simd: tuple[Session, Slot, str, str]

    def __init__(self, session: Session, slot: Slot, path: str, type_name: str) -> None:
        object.__setattr__(self, "_simd", (session, slot, path, type_name))

    def __getattr__(self, name: str) -> Any:
        if is_dunder(name) or name == "_simd":
            raise AttributeError(name)
        session, slot, path, _ = self._simd
        return read(session, [slot], f"{path}.{name}")[0]

    def __setattr__(self, name: str, value: Any) -> None:
        session, slot, path, _ = self._simd
        write(session, [slot], f"{path}.{name}", [value])

    def __repr__(self) -> str:
        _, slot, path, type_name = self._simd
        return f"<{type_name} at {path} in simd instance {slot.instance_id}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} stays in its worker, and cannot be pickled or copied")


class RemoteCallable(RemoteObject):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session, slot, path, _ = self._simd
        return call(session, [slot], path, args, kwargs)[0]


_HANDLES = {"object": RemoteObject, "callable": RemoteCallable}
