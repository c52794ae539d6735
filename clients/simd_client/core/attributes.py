"""Reading, writing and calling what an env has, by dotted path.

What cannot travel comes as a handle. Any other value is a copy, which passes its changes on or refuses them.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import gymnasium
import numpy as np

from simd_client.core.calls import Call
from simd_client.core.copy_changes import CONTAINERS, changing_methods, pass_on, require_unchanged
from simd_client.core.description import spec_for
from simd_client.core.session import Session
from simd_client.errors import InstanceLost, SimdError
from simd_client.wire.columns import Block
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from simd_client.wire.item_paths import attributes_of, item_path
from simd_client.wire.ops import CALL, GET, RENDER, SET
from simd_client.wire.records import Placeholder

_GENERATORS = (np.random.Generator, np.random.RandomState)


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
            session.notices.warn_of_placeholders(block.layout)
        values.update((row, decode(block.layout, block.data_of(row), session.permission)) for row in block.rows)
    return [values[row] for row in rows]


def read(session: Session, rows: Sequence[int], path: str) -> list[Any]:
    if path == "spec" and session.instances.description:
        return [spec_for(session.recipe.of(row), session.description_of(row)) for row in rows]
    answers = _run(session, GET, rows, [encode(path)] * len(rows))
    return [_found(_Place(session, row, path), *answer) for row, answer in zip(rows, answers)]


def _found(place: _Place, kind: str, value: Any, stamp: Any = None) -> Any:
    place = place._replace(stamp=stamp, read_at=place.session.uses)
    return _bind(value, place) if kind == "value" else _HANDLES[kind](place, value)


def bind_metadata(session: Session, metadata: Any) -> Any:
    """A copy for a single env's proxy to keep, whose changes go to the env."""
    return _bind(metadata, _Place(session, 0, "metadata", is_kept=True))


def write(session: Session, rows: Sequence[int], path: str, values: Sequence[Any]) -> None:
    _run(session, SET, rows, [encode((path, value), False, session.permission) for value in values])
    for row, value in zip(rows, values):
        origin = _places.get(id(value))
        if origin and (origin[0](), *origin[1:3]) == (session, row, path):  # It was put back, so it stands for that.
            _places[id(value)] = origin[:3]
            _watch(value, _Place(session, row, path))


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
    return [RemoteObject(_Place(session, row, ""), "env") for row in session.rows]


class _Place(NamedTuple):
    """An attribute of one env."""

    session: Session
    row: int
    path: str
    stamp: Any = None
    """The worker's name for the read that found what is held of it."""
    read_at: int = -1
    """The session's `uses` after that read."""
    is_kept: bool = False
    """The proxy keeps its copy and never reads it again, so that copy is never out of date."""

    def attribute(self, name: str) -> _Place:
        return self._replace(path=f"{self.path}.{name}".lstrip("."))

    def item(self, key: Any) -> _Place:
        return self._replace(path=item_path(self.path, key))

    def read(self) -> Any:
        if self.is_kept:
            return _found(self, *_run(self.session, GET, [self.row], [encode(self.path)])[0])
        return read(self.session, [self.row], self.path)[0]

    def read_attribute(self, name: str) -> Any:
        place = self.attribute(name)
        return place.read() if self.stamp is None else _found(place, *self._ask_if_in_place(place.path))

    def require_in_place(self) -> bool:
        """Raises if the path now leads to another object. False if that is not known, as in a new process."""
        return self.read_at == self.session.uses or (self.stamp is not None and bool(self._ask_if_in_place("")[1]))

    def _ask_if_in_place(self, path: str) -> Any:
        (answer,) = _run(self.session, GET, [self.row], [encode((path, self.path, self.stamp))])
        if answer[0] == "in_place" and answer[1] is False:
            raise self.out_of_date()
        return answer

    def out_of_date(self) -> RuntimeError:
        return RuntimeError(f"the env's {self.path} has changed since it was read. Read it again")

    def write(self, value: Any) -> None:
        write(self.session, [self.row], self.path, [value])

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return call(self.session, [self.row], self.path, args, kwargs)[0]


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class RemoteObject:
    """An attribute that cannot travel, such as a MuJoCo model. Its own attributes can be read and set."""

    __slots__ = ("_simd",)
    _simd: tuple[_Place, str]

    def __init__(self, place: _Place, type_name: str) -> None:
        object.__setattr__(self, "_simd", (place, type_name))

    def __getattr__(self, name: str) -> Any:
        if is_dunder(name) or name == "_simd":
            raise AttributeError(name)
        return self._simd[0].read_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._simd[0].require_in_place()
        self._simd[0].attribute(name).write(value)

    def __repr__(self) -> str:
        (session, row, path, *_), type_name = self._simd
        return f"<{type_name} at {path or 'the top'} in simd instance {session.envs[row].instance_id}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} stays in its worker, and cannot be pickled or copied")


class RemoteCallable(RemoteObject):
    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._simd[0].require_in_place()
        return self._simd[0].call(args, kwargs)


_HANDLES = {"object": RemoteObject, "callable": RemoteCallable}


_places: dict[int, tuple[Any, ...]] = {}
"""With a weak reference for the session. By the id of a copy, which so holds nothing of simd's."""


def _bind(value: Any, place: _Place, within: tuple[int, ...] = ()) -> Any:
    """`value`, or a copy of it, whose changes go to that place in the env."""
    torch = sys.modules.get("torch")
    if place.is_kept and not isinstance(value, CONTAINERS):  # It has to stay fit for a pickle.
        return value
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif torch and isinstance(value, torch.Tensor):
        with torch.inference_mode():  # Such a tensor refuses changes in place.
            return value.clone()
    elif isinstance(value, Placeholder):
        return RemoteCallable(place, value.type_name)
    elif id(value) in within or (isinstance(value, _GENERATORS) and place.path not in ("np_random", "_np_random")):
        return RemoteCallable(place, type(value).__name__)
    elif isinstance(value, tuple):
        items = [_bind(item, place.item(index), within) for index, item in enumerate(value)]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    elif isinstance(value, CONTAINERS) or _is_plain_object(value):
        within += (id(value),)
        try:
            bound: Any = copy.copy(_Reduced(value, type(value), _bound_type(value.__class__)))
        except Exception:  # Its class has its own way of being made.
            return RemoteCallable(place, type(value).__name__)
        if isinstance(value, (dict, list, collections.deque)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(item, (int, float, str)):
                    bound[key] = _bind(item, place.item(key), within)
        for name, item in attributes_of(value).items():
            is_in_dict = name in getattr(value, "__dict__", ())
            store = vars(bound).__setitem__ if is_in_dict else functools.partial(object.__setattr__, bound)
            store(name, _bind(item, place.attribute(name), within))
        _places[id(bound)] = weakref.ref(place.session), *place[1:]
        _watch(bound, place)
        return bound
    return value


def _watch(held: Any, place: _Place) -> None:
    if not place.is_kept:
        place.session.copies.note(held, place[1:])
        place.session.begin_calls_with(_pass_on_unseen_changes)


def _forget(held: Any, places: dict[int, tuple[Any, ...]] = _places) -> None:
    """As it is dropped. At the exit, this module's variables may be gone."""
    origin = places.pop(id(held), None)
    if origin and (session := origin[0]()) is not None and not session.closed and session.copies.drop(held):
        session.begin_calls_with(_pass_on_unseen_changes)
    getattr(held.__class__, "__del__", id)(held)


def _pass_on_unseen_changes(session: Session, _: Call) -> None:
    changes, failures = session.copies.take_changes(), []
    if session.copies.is_idle:
        session.begin_calls_with(_pass_on_unseen_changes, is_wanted=False)
    for change in changes:
        place = _Place(session, *change.origin)
        try:
            pass_on(change, place)
        except InstanceLost:
            raise
        except Exception as error:
            failures.append(f"a change that went around the methods of {place.path} has not reached the env: {error}")
    if failures:
        raise SimdError("\n".join(failures))


def _is_plain_object(value: Any) -> bool:
    has_state = hasattr(value, "__dict__") or hasattr(type(value), "__dataclass_fields__")
    # What has slots and is hashed by value, such as a path, does not change.
    own_hash: Any = type(value).__hash__
    has_state = has_state or (own_hash in (None, object.__hash__) and bool(attributes_of(value)))
    return has_state and not (callable(value) or isinstance(value, (enum.Enum, BaseException, gymnasium.Space)))


class _Reduced:
    """Copies or pickles as `value` does, but with one class for another."""

    def __init__(self, value: Any, old: type, new: type) -> None:
        make, arguments, *rest = value.__class__.__reduce_ex__(value, 4)
        if make is not old and old not in [one for one in arguments[:1] if isinstance(one, type)]:
            raise TypeError("it is not made by its class")
        self.parts = (new if make is old else make), tuple(new if one is old else one for one in arguments), *rest

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.parts


@functools.lru_cache(maxsize=None)
def _bound_type(base: Any) -> type:
    def passing_on(name: str, change: Callable[..., Any]) -> Callable[..., Any]:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            origin = _places.get(id(self))
            if origin is None or (session := origin[0]()) is None or session.closed:
                return getattr(base, name)(self, *args, **kwargs)
            place = _Place(session, *origin[1:])
            if place.is_kept and name == "__setitem__" and args[0] == "autoreset_mode":
                return base.__setitem__(self, *args)  # Gymnasium 1.1's vector envs note theirs in an env's metadata.
            if not place.is_kept and (not place.require_in_place() or isinstance(self, CONTAINERS)):
                require_unchanged(self, place)
            result = change(self, place, *args, **kwargs)
            _watch(self, place)
            return result

        return method

    members: dict[str, Any] = {name: passing_on(name, change) for name, change in changing_methods(base).items()}
    if hasattr(base, "__missing__"):
        members["__missing__"] = _missing
    members.update(
        __del__=_forget,
        __class__=property(lambda _: base),
        __reduce_ex__=lambda self, _: _Reduced(self, type(self), base).parts,
        __copy__=lambda self: copy.copy(_Reduced(self, type(self), base)),
        __module__=base.__module__,
        __qualname__=base.__qualname__,
    )
    return type(base.__name__, (base,), members)


def _missing(held: Any, key: Any) -> Any:
    value = held.__class__.__missing__(held, key)
    return held.get(key, value)  # What a defaultdict has stored is bound.
