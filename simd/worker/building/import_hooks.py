"""Changes a library once other code has imported it, so that simd imports nothing that is not needed."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, ContextManager, cast

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}
_around: dict[str, Callable[[], ContextManager[object]]] = {}
running: set[str] = set()
"""Those of them whose import is under way."""


def after_import(name: str, act: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(act)


def around_import(name: str, context: Callable[[], ContextManager[object]]) -> None:
    _around[name] = context
    after_import(name, id)


def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the place of that function, and gets it as a first argument."""
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # A class may hold a built-in function, which must not become a method there.
    patched = method if isinstance(owner, type) else functools.partial(wrapper, original)
    setattr(owner, name, functools.update_wrapper(patched, original))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        acts = _waiting.pop(name)  # So that the other finders are asked.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = acts  # A library may only be asking whether it is installed.
        if spec and spec.loader:
            spec.loader = cast(Any, _Loader(spec.loader))
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        running.add(name)
        try:
            with _around.get(name, contextlib.nullcontext)():
                self._loader.exec_module(module)
        finally:
            running.discard(name)
        for act in _waiting.pop(name, ()):
            act(sys.modules.get(name, module))
