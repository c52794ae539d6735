"""cloudpickle, with one class staying one class on both ends, and errors that name the culprit."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import io
import marshal
import multiprocessing
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import cloudpickle

from simd_client.wire import internals

_PROTOCOL = 5
_DEEPEST = 50
_FOR_SHARING = (
    "It reaches only the processes that multiprocessing starts. Use a proxy in its place, such as "
    "multiprocessing.Manager().Value(), .dict(), .Queue() or .Lock(), or multiprocessing.shared_memory.SharedMemory."
)
_OF_EVERY_CLASS = ("__dict__", "__weakref__", "_abc_impl")
_references: weakref.WeakKeyDictionary[type, tuple[str, str, str, bytes | None]] = weakref.WeakKeyDictionary()
_loaded: dict[str, type] = {}
"""cloudpickle holds classes only weakly."""

in_worker = False
class_sources: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()
"""Each loads the classes of a callable that another program pickled."""


def dump_code(code: Any, **roots: Any) -> bytes:
    """`roots` are its parts, by the names that an error is to give them."""
    file = io.BytesIO()
    try:
        CodePickler(file, _PROTOCOL).dump(code)
        return file.getvalue()
    except Exception as error:
        path, culprit = _culprit(roots)
        kind = type(culprit)
        advice = _FOR_SHARING if _is_inherited(culprit) else "Create it inside the callable, which runs in the worker."
        raise TypeError(
            f"{path} is a {kind.__module__}.{kind.__qualname__}, which cannot be pickled ({error}). {advice}"
        ) from None


def _is_inherited(value: Any) -> bool:
    """As a Value, an Array, a Lock or a Queue is, which only multiprocessing's own children can have."""
    wrapper = getattr(value, "__dict__", {}).get("_wrapper")  # That of a RawValue.
    return any(type(one).__module__.startswith("multiprocessing.") for one in (value, wrapper))


def _with_key(key: bytes, rebuild: Callable[..., Any], function: Any, token: Any, serializer: Any, options: Any) -> Any:
    """A Manager's proxy. The proxies that it returns look for the key in the process."""
    if in_worker:
        multiprocessing.current_process().authkey = key
    return rebuild(function, token, serializer, {**options, "authkey": key})


class CodePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """cloudpickle drops a function's file name, without which tracebacks and pdb show no source."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        managers = sys.modules.get("multiprocessing.managers")
        if managers and isinstance(value, managers.BaseProxy):
            rebuild, arguments = value.__reduce__()
            return _with_key, (bytes(value._authkey), rebuild, *arguments)
        return super().reducer_override(value)


def dump_value(value: Any) -> bytes:
    file = io.BytesIO()
    _ValuePickler(file, _PROTOCOL).dump(value)
    return file.getvalue()


class _ValuePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Loading a class that cloudpickle sent by value would overwrite the methods of the class that is there."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) or not _goes_by_value(value):
            return super().reducer_override(value)
        if value not in _references:
            _references[value] = _reference(value)
        return _find_class, _references[value]


def _goes_by_value(code: Any) -> bool:
    return code.__module__ != "builtins" and not internals.find("goes_by_reference")(code)


def _reference(kind: type) -> tuple[str, str, str, bytes | None]:
    module, name, ids = kind.__module__, kind.__qualname__, internals.find("ids_by_class")
    if in_worker and kind in ids and not ids[kind].startswith("worker"):
        return ids[kind], module, name, None  # It came from the trainer.
    if in_worker:  # A replay must give the same bytes, so the id is not left to chance.
        digest = hashlib.sha256(repr((module, name, list(vars(kind)))).encode()).hexdigest()
        ids[kind] = f"worker{digest[:26]}"
        internals.find("classes_by_id").setdefault(ids[kind], kind)
    body = bytes(cloudpickle.dumps(kind, _PROTOCOL))
    return ids[kind], module, name, body


def _find_class(tracking_id: str, module: str, name: str, body: bytes | None) -> Any:
    classes = internals.find("classes_by_id")
    found = classes.get(tracking_id)
    # After a checkpoint was loaded, a script's classes have new ids, and their old names.
    if found is None and in_worker and module == "__main__" and "<locals>" not in name:
        found = next((one for one in classes.values() if (one.__module__, one.__qualname__) == (module, name)), None)
    if found is None and body is not None:
        found = _loaded[tracking_id] = pickle.loads(body)
    if found is None:
        found = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
    if found is None:
        for load in list(class_sources):
            load()
        found = classes[tracking_id]
    return found


def _culprit(roots: dict[str, Any]) -> tuple[str, Any]:
    """The innermost object that cannot be pickled, and the way to it."""
    seen: set[int] = set()
    path, culprit = next(iter(roots.items()))
    parts: Iterator[tuple[str, Any]] = iter(roots.items())
    while len(seen) < _DEEPEST and (found := next((p for p in parts if id(p[1]) not in seen and _fails(p[1])), None)):
        path, culprit = found
        seen.add(id(culprit))
        parts = iter(()) if _is_inherited(culprit) else _parts(path, culprit)
    return path, culprit


def _fails(value: Any) -> bool:
    try:
        cloudpickle.dumps(value, _PROTOCOL)
    except Exception:
        return True
    return False


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL"))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        held = {name: value.__globals__[name] for name in _names_in(value.__code__) if name in value.__globals__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is empty.
                held[name] = cell.cell_contents
        names = value.__code__.co_varnames[: value.__code__.co_argcount]
        held.update(zip(reversed(names), reversed(value.__defaults__ or ())), **value.__kwdefaults__ or {})
        yield from ((f"in {value.__qualname__}, the variable {name}", item) for name, item in held.items())
    elif isinstance(value, functools.partial):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield from ((f"{path}.{name}", getattr(value, name)) for name in ("__self__", "__func__"))
    elif isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{path}[{key!r}]", item) for key, item in items)
    else:
        own = getattr(value, "__dict__", {})
        yield from ((f"{path}.{name}", item) for name, item in own.items() if name not in _OF_EVERY_CLASS)
        kinds = value.__bases__ if isinstance(value, type) else (type(value),)
        yield from ((kind.__qualname__, kind) for kind in kinds)
