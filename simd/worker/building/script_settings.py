"""Gives a worker the settings of the program that sent its callable (simd_client/making/settings)."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import pickle
import sys
from types import ModuleType
from typing import Any

import numpy as np

from simd.worker import notices
from simd.worker.building.import_hooks import after_import

_replaced_modules: list[ModuleType] = []
_uncertain: list[tuple[str, str, bytes]] = []


def apply(settings: dict[str, Any]) -> None:
    """Once for each process, before any callable is loaded."""
    script = settings["script"]
    if script and (not script["source"] or _run(script)):
        return
    np.seterr(**settings["numpy_errors"])
    if dtype := settings["torch_dtype"]:
        after_import("torch", lambda torch: torch.set_default_dtype(getattr(torch, dtype)))
    for logger in settings["loggers"]:
        _set_up(**logger)
    for module, path, pickled, is_certain in settings["modules"]:
        if is_certain:
            after_import(module, functools.partial(_assign, path, pickled))
        else:
            _uncertain.append((module, path, pickled))


def _run(script: dict[str, Any]) -> bool:
    """Under the name that multiprocessing gives it, so that its main guard holds."""
    main = ModuleType("__mp_main__")
    vars(main).update(__file__=script["file"], __package__=script["package"])
    _replaced_modules.append(sys.modules["__main__"])  # Its frames are still running.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = script["argv"]
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # multiprocessing then refuses to start processes, as in its own children.
    try:
        exec(compile(script["source"], script["file"], "exec", dont_inherit=True), vars(main))
    except (Exception, SystemExit) as error:
        notices.warn_trainer(
            f"the top level of {script['file']} raised {error!r} in the env's process, which so has only some of the "
            'settings made there. Move what must run just once under `if __name__ == "__main__":`.'
        )
        return False
    finally:
        del process._inheriting
    return True


def _assign(path: str, pickled: bytes, module: ModuleType) -> None:
    *owners, name = path.split(".")
    try:
        owner, value = functools.reduce(getattr, owners, module), pickle.loads(pickled)
        present = getattr(owner, name, None)
        # In place, since the module may have handed it on.
        if isinstance(present, dict) and isinstance(value, dict) and type(present) is type(value):
            for key in [key for key in present if key not in value]:
                del present[key]
            present.update(value)
        elif type(present) is type(value) is list:
            present[:] = value
        else:
            setattr(owner, name, value)
    except Exception as error:
        notices.warn_trainer(f"the env's process lacks this program's {module.__name__}.{path}: {error!r}")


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


def warn_of_differences() -> None:
    """Once an env is built, since building may set them as it did in the trainer."""
    while _uncertain:
        module, name, pickled = _uncertain.pop()
        theirs = pickle.loads(pickled)
        ours = getattr(sys.modules.get(module), name, theirs)
        if type(ours) is not type(theirs) or ours != theirs:
            notices.warn_trainer(
                f"{module}.{name} is {theirs!r:.60} in this program, and {ours!r:.60} in the env's process. "
                "If it is a setting, make it inside the callable."
            )
