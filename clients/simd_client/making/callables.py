"""A callable as it crosses to a worker: pickled once, with what a subprocess of this program would inherit."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from simd_client.daemons.trainer import working_folder
from simd_client.wire.encoding import to_base64

NAME = "<callable>"
"""What a daemon calls one until it has made its env. No config can have this name."""


@dataclasses.dataclass(repr=False)
class Context:
    python: str
    path: list[str]
    cwd: str
    specs: list[tuple[str, bytes]]
    """Gymnasium's registry, by id. Other ids' kwargs may hold secrets, so only the used ones are ever stored."""
    used: set[str] | None = dataclasses.field(default=None, init=False)
    """None until a worker has said."""
    is_stored: bool = dataclasses.field(default=False, init=False)

    @classmethod
    def of_this_program(cls, with_specs: bool = True) -> Context:
        return cls("{}.{}".format(*sys.version_info), _path(), working_folder(), _registry() if with_specs else [])

    @classmethod
    def from_stored(cls, fields: dict[str, Any]) -> Context:
        context = cls(**fields)
        context.is_stored = True
        return context

    def note_used(self, ids: list[str]) -> None:
        self.used = {*(self.used or ()), *ids}

    def to_store(self) -> dict[str, Any]:
        used, specs = self.used, dict(self.specs)
        if used and not used <= specs.keys():  # A copy has used one of this program's.
            specs = {**dict(_registry()), **specs}
        kept = [(name, spec) for name, spec in specs.items() if used is None or name in used]
        return {"python": self.python, "path": self.path, "cwd": self.cwd, "specs": kept}

    def __reduce__(self) -> Any:
        return Context.from_stored, (self.to_store(),)

    def request(self, with_specs: bool) -> dict[str, Any]:
        """The part of a spawn request. A copy in another program adds that one's folders and ids."""
        specs = {**dict(_registry() if self.is_stored else ()), **dict(self.specs)} if with_specs else {}
        told = {"path": list(dict.fromkeys([*self.path, *_path()])), "cwd": self.cwd, "specs": list(specs.items())}
        return {"python": self.python, "context": to_base64(told)}


def _registry() -> list[tuple[str, bytes]]:
    import gymnasium

    from simd_client.wire import pickling

    specs = []
    for spec in list(gymnasium.registry.values()):
        if not str(spec.entry_point).startswith("simd_client."):
            with contextlib.suppress(Exception):  # Most ids have nothing to do with this env.
                specs.append((spec.id, pickling.dump_value(vars(spec))))
    return specs


def _path() -> list[str]:
    standard = os.path.dirname(os.__file__)
    folders = (
        os.path.join(working_folder(), folder) if folder else working_folder()
        for folder in sys.path
        if isinstance(folder, str)
    )
    return [folder for folder in folders if "-packages" in folder or not folder.startswith(standard)]


class Code:
    def __init__(self, pickled: bytes, context: Context, original: object = None) -> None:
        self.pickled, self.context = pickled, context
        self._original = original
        """Keeps its classes alive, for results to refer to."""
        if original is None:
            from simd_client.wire import pickling

            self._load = lambda: vars(self).update(_original=self._original or pickle.loads(pickled))
            pickling.class_sources.add(self._load)

    @classmethod
    def of_factory(cls, factory: Any, kwargs: dict[str, Any], context: Context) -> Code:
        from simd_client.wire import pickling

        roots = {"the callable": factory, **{f"the keyword {name}": value for name, value in kwargs.items()}}
        return cls(pickling.dump_code((factory, kwargs), **roots), context, (factory, kwargs))

    @classmethod
    def of_wrappers(cls, wrappers: Sequence[Any], context: Context) -> Code:
        from simd_client.wire import pickling

        return cls(pickling.dump_code(list(wrappers), wrappers=list(wrappers)), context, list(wrappers))

    @property
    def text(self) -> str:
        return base64.b64encode(self.pickled).decode()

    def __repr__(self) -> str:
        return NAME

    def __deepcopy__(self, memo: object) -> Code:
        return self

    def __reduce__(self) -> Any:
        return Code, (self.pickled, self.context)
