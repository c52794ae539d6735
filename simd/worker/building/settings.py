"""Gives a worker the settings of the program that asked for it (simd_client/making/settings)."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import logging
import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from simd.worker.building import import_hooks
from simd.worker.building.import_hooks import after_import

_USES = "getattr call bool eq lt gt iter len getitem setitem contains enter float index array add radd mul rmul"


def seed_generators(seeds: Sequence[str] = (), row: int = 0) -> None:
    """The global ones, with a stream for this row alone. Workers that fork from one template would share its."""
    numbers = [int(hashlib.sha256(f"{seed} {row}".encode()).hexdigest()[:16], 16) for seed in seeds]
    numpys, pythons, torchs = [*numbers, *(random.SystemRandom().getrandbits(64) for _ in range(3))][:3]
    np.random.seed(divmod(numpys, 2**32))
    random.seed(pythons)
    after_import("torch", lambda torch: torch.default_generator.manual_seed(torchs))


def apply(settings: dict[str, Any]) -> None:
    """Once for each process, before any of the env's code is loaded."""
    sys.argv[:] = settings.get("argv", sys.argv)
    np.seterr(**settings["numpy_errors"])
    if dtype := settings["torch_dtype"]:
        after_import("torch", lambda torch: torch.set_default_dtype(getattr(torch, dtype)))
    for logger in settings["loggers"]:
        _set_up(**logger)
    waiting, is_same_python = settings["modules"], settings.get("python", sys.version_info[:2]) == sys.version_info[:2]
    packages = {one[0].rsplit(".", depth)[0] for one in waiting for depth in range(one[0].count(".") + 1)}
    modules = {*packages, *settings.get("own_modules", ())}

    def assign_those_imported(_: object) -> None:
        """Not in the middle of an import that the program too had finished before it changed anything."""
        if modules.isdisjoint(import_hooks.running):
            due = [one for one in waiting if one[0] in sys.modules]
            waiting[:] = [one for one in waiting if one[0] not in sys.modules]
            for module, path, pickled, is_changed in due:
                has_foreign_code = not is_same_python and b"marshal" in (pickled or b"")
                _assign(module, path, None if has_foreign_code else pickled, is_changed)

    for name in modules if waiting else ():
        after_import(name, assign_those_imported)


def _assign(module: str, path: str, pickled: bytes | None, is_changed: bool) -> None:
    *owners, name = path.split(".")
    owner: Any = sys.modules[module]
    for part in owners:
        owner = getattr(owner, part, None)
    try:
        value = pickle.loads(pickled or b"")
    except Exception:
        if not is_changed:
            return
        value = _missing(f"{module}.{path}")
    with contextlib.suppress(Exception) if not is_changed else contextlib.nullcontext():
        present = getattr(owner, name, None)
        if not name:
            owner.update(value)
        elif not _is_same(present, value) and not _change_in_place(present, value):
            setattr(owner, name, value)


def _is_same(present: Any, value: Any) -> bool:
    try:
        return pickle.dumps(present) == pickle.dumps(value)
    except Exception:
        return False


def _change_in_place(present: Any, value: Any) -> bool:
    """The module may have handed it on."""
    if type(present) is not type(value) or callable(value) or isinstance(value, enum.Enum):
        return False
    if isinstance(value, list):
        present[:] = value
    elif isinstance(value, dict):
        for key in [key for key in present if key not in value]:
            del present[key]
        present.update(value)
    elif hasattr(value, "__dict__"):
        vars(present).update(vars(value))
    else:
        return False
    return True


def _missing(name: str) -> Any:
    """Stands for a value that could not travel. An env that never uses it runs as it would."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"the program has set {name} to a value that cannot reach the env's process, since it cannot be pickled "
            "or is over 10 MB. Set it inside the callable or factory, which runs there."
        )

    return type("Missing", (), {"__exit__": refuse, **{f"__{use}__": refuse for use in _USES.split()}})()


def _set_up(name: str, level: int, propagates: bool, handlers: list[dict[str, Any]]) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate = propagates
    for wanted in handlers:
        with contextlib.suppress(OSError):  # Another host may lack the file's folder.
            handler = (
                logging.FileHandler(wanted["file"], "a", wanted["encoding"])
                if "file" in wanted
                else logging.StreamHandler(getattr(sys, wanted["stream"]))
            )
            handler.setLevel(wanted["level"])
            handler.setFormatter(logging.Formatter(*wanted["format"]))
            logger.addHandler(handler)


def track_only_own_shared_memory(module: Any) -> None:
    """Python would remove, as this process ends, even a block that it has only opened."""
    from multiprocessing import resource_tracker

    begin, register = module.SharedMemory.__init__, resource_tracker.register

    @functools.wraps(begin)
    def open_or_create(self: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        vars(resource_tracker)["register"] = register if create else lambda *_: None
        try:
            begin(self, name, create, *args, **kwargs)
        finally:
            vars(resource_tracker)["register"] = register

    module.SharedMemory.__init__ = open_or_create
