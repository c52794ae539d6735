"""Reading, writing and calling what an env has, by dotted path."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Callable

from simd_client.core.calls import Call
from simd_client.core.description import Description
from simd_client.core.session import Session
from simd_client.core.spec import spec_for
from simd_client.core.write_through import bind
from simd_client.making.recipe import Recipe
from simd_client.wire.columns import Block
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from simd_client.wire.ops import CALL, GET, RENDER, SET
from simd_client.wire.records import Placeholder


def _run(session: Session, op: int, rows: Sequence[int], arguments: Sequence[tuple[bytes, bytes]]) -> list[Any]:
    if len(set(rows)) < len(rows):
        return [_run(session, op, [row], [argument])[0] for row, argument in zip(rows, arguments)]
    with session.lock:
        answered = session.run([Block(op, (row,), *one) for row, one in zip(rows, arguments)])
        return _values(session, rows, answered, warns=op != GET)  # A read has handles for what cannot travel.


def _values(session: Session, rows: Sequence[int], call: Call, warns: bool = True) -> list[Any]:
    call.raise_first_error()
    values: dict[int, Any] = {}
    for block in call.results:
        if warns:
            session.warn_of_placeholders(block.layout)
        values.update((row, decode(block.layout, block.data_of(row), session.permission)) for row in block.rows)
    return [values[row] for row in rows]


def spec_of(recipe: Recipe, description: Description | None) -> Any:
    """An env's own holds code, so only a callable's can cross."""
    assert description
    if description.own_spec and not isinstance(description.own_spec[0], Placeholder):
        return description.own_spec[0]
    return spec_for(recipe, description.spec)


def read(session: Session, rows: Sequence[int], path: str) -> list[Any]:
    if path == "spec" and session.instances.description:
        return [spec_of(session.recipe.of(row), session.description_of(row)) for row in rows]
    return [
        bind(value, _Source(session, row), path) if kind == "value" else _HANDLES[kind](session, row, path, value)
        for row, (kind, value) in zip(rows, _run(session, GET, rows, [encode(path)] * len(rows)))
    ]


def write(session: Session, rows: Sequence[int], path: str, values: Sequence[Any]) -> None:
    _run(session, SET, rows, [encode((path, value), False, session.permission) for value in values])


def call(session: Session, rows: Sequence[int], path: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    if len(set(rows)) < len(rows):
        return [call(session, [row], path, args, kwargs)[0] for row in rows]
    with session.lock:
        blocks, finish = prepare_call(session, rows, path, args, kwargs)
        return finish(session.run(blocks))


def prepare_call(
    session: Session, rows: Sequence[int], path: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Block], Callable[[Call], list[Any]]]:
    """What to send, and what makes the results of the answer."""

    def blocks(op: int, layout: bytes = b"", data: bytes = b"") -> list[Block]:
        return [Block(op, (row,), layout, data) for row in rows]

    def finish(answered: Call) -> list[Any]:
        answers = _values(session, rows, answered)
        for _, filled in answers:  # ALE, for one, returns its screen by filling an argument.
            for key, array in filled.items():
                (args[key] if isinstance(key, int) else kwargs[key])[...] = array
        return [result for result, _ in answers]

    if path == "set_wrapper_attr" and len(args) == 2 and kwargs.get("force", True):  # So that it outlives a restart.
        return blocks(SET, *encode(tuple(args), False, session.permission)), lambda answered: [
            True for _ in _values(session, rows, answered)
        ]
    if path == "spec" or (path == "get_wrapper_attr" and list(args) == ["spec"]):
        return [], lambda _: read(session, rows, "spec")
    if path == "render" and not args and not kwargs:
        return blocks(RENDER), functools.partial(_values, session, rows)
    return blocks(CALL, *encode((path, list(args), kwargs), False, session.permission)), finish


def handles(session: Session) -> list[Any]:
    """For each env of a vector env, something that has its attributes."""
    return [RemoteObject(session, row, "", "env") for row in session.rows]


def render(session: Session, rows: Sequence[int]) -> list[Any]:
    return _run(session, RENDER, rows, [(b"", b"")] * len(rows))


class _Source:
    """A copy that the trainer keeps must not keep the env alive."""

    def __init__(self, session: Session, row: int) -> None:
        self._session: Any = weakref.ref(session)
        self._row = row

    @property
    def is_open(self) -> bool:
        return not getattr(self._session(), "closed", True)

    def read(self, path: str) -> Any:
        return read(self._session(), [self._row], path)[0]

    def write(self, path: str, value: Any) -> None:
        write(self._session(), [self._row], path, [value])

    def call(self, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return call(self._session(), [self._row], path, args, kwargs)[0]

    def handle(self, path: str, type_name: str) -> Any:
        return RemoteCallable(self._session(), self._row, path, type_name)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class RemoteObject:
    """An attribute that cannot travel, such as a MuJoCo model. Its own attributes can be read and set."""

    __slots__ = ("_simd",)
    _simd: tuple[Session, int, str, str]

    def __init__(self, session: Session, row: int, path: str, type_name: str) -> None:
        object.__setattr__(self, "_simd", (session, row, path, type_name))

    def __getattr__(self, name: str) -> Any:
        if is_dunder(name) or name == "_simd":
            raise AttributeError(name)
        session, row, path, _ = self._simd
        return read(session, [row], f"{path}.{name}".lstrip("."))[0]

    def __setattr__(self, name: str, value: Any) -> None:
        session, row, path, _ = self._simd
        write(session, [row], f"{path}.{name}".lstrip("."), [value])

    def __repr__(self) -> str:
        session, row, path, type_name = self._simd
        return f"<{type_name} at {path or 'the top'} in simd instance {session.envs[row].instance_id}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} stays in its worker, and cannot be pickled or copied")


class RemoteCallable(RemoteObject):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        session, row, path, _ = self._simd
        return call(session, [row], path, args, kwargs)[0]


_HANDLES = {"object": RemoteObject, "callable": RemoteCallable}
