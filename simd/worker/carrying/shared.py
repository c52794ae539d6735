"""The class attributes and module variables that the user's own code names. They are watched, and not carried."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, MutableMapping

from simd.worker.carrying import kinds

_NOT_DATA = (kinds.FUNCTION, kinds.METHOD, kinds.NAMED, kinds.HANDLE)


class Namespace(MutableMapping[str, Any]):
    """Some of a mapping's names."""

    def __init__(self, whole: Any, names: Iterable[str]) -> None:
        self._whole, self._names = whole, list(names)

    def __getitem__(self, name: str) -> Any:
        return self._whole[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._whole[name] = value

    def __delitem__(self, name: str) -> None:
        del self._whole[name]

    def __iter__(self) -> Iterator[str]:
        return filter(self._whole.__contains__, self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def namespaces(code: list[Any]) -> Iterator[tuple[str, Namespace]]:
    """Of these classes and functions, and of those that they use. `code` grows as they are found."""
    used: dict[int, tuple[str, Mapping[str, Any], dict[str, None]]] = {}
    for one in code:
        if isinstance(one, type):
            members = {name: value for name, value in vars(one).items() if not name.startswith(("__", "_abc_"))}
            if data := [name for name, value in members.items() if _is_data(value)]:
                yield f"{one.__module__}.{one.__name__}", Namespace(vars(one), data)
            found = [
                *one.__bases__,
                *(getattr(value, "fget", value) for value in vars(one).values() if _is_code(value)),
            ]
        else:
            if defaults := _defaults(one):
                yield f"{one.__module__}.{one.__qualname__}", Namespace(defaults, defaults)
            variables = one.__globals__
            names = [name for name in _names_in(one.__code__) if name in variables and not name.startswith("__")]
            _, _, data_names = used.setdefault(id(variables), (one.__module__, variables, {}))
            data_names.update((name, None) for name in names if _is_data(variables[name]))
            found = [variables[name] for name in names]
        for other in found:
            # Not isinstance, which asks a proxy for its class.
            other = getattr(other, "__func__", None) if type(other) in (staticmethod, classmethod) else other
            is_code = issubclass(type(other), (type, types.FunctionType))
            if is_code and kinds.origin(str(other.__module__)) == "user" and other not in code:
                code.append(other)
    yield from ((module, Namespace(variables, names)) for module, variables, names in used.values() if names)


def _defaults(function: types.FunctionType) -> dict[str, Any]:
    """Those that a call may change, as in `def draw(rng=default_rng(0))`."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    given = {**dict(zip(names[::-1], (function.__defaults__ or ())[::-1])), **(function.__kwdefaults__ or {})}
    return {name: value for name, value in given.items() if type(value) not in kinds.ATOMS and _is_data(value)}


def mentioned_in(code: list[Any]) -> set[str]:
    return {name for one in code if type(one) is types.FunctionType for name in _names_in(one.__code__)}


def _is_code(value: Any) -> bool:
    return type(value) in (types.FunctionType, property, staticmethod, classmethod)


def _is_data(value: Any) -> bool:
    return kinds.KINDS[type(value)] not in _NOT_DATA and not hasattr(type(value), "__get__")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
