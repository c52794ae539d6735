"""The program as it is when it makes an env. simd/worker/building/trainer.py gives a worker the same."""

from __future__ import annotations

import hashlib
import itertools
import logging
import multiprocessing
import os
import pickle
import random
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from simd_client.daemons import trainer
from simd_client.daemons.trainer import own_folders, working_folder

_envs_made = itertools.count()
_TORCH_HEADER_BYTES = 24
_lock = threading.RLock()


class Snapshot:
    """Each part is taken when it is first needed, and then serves every later process of the env."""

    def __init__(self, public: dict[str, Any] | None = None) -> None:
        self._public = public
        """The settings that any host may be sent, and that a pickle holds."""
        self._private: dict[str, Any] | None = None
        self._seeds: tuple[int, list[str]] | None = None

    def __reduce__(self) -> Any:
        return Snapshot, (self._public,)

    def seeds(self, rows: Sequence[int]) -> dict[str, Any]:
        if self._seeds is None or self._seeds[0] != os.getpid():
            with _lock:
                self._seeds = os.getpid(), _seeds()
        return {"seeds": self._seeds[1], "rows": list(rows)}

    def settings(self, is_own_daemon: bool) -> dict[str, Any]:
        """Another's daemon gets no arguments and nothing that was computed here: they may hold secrets, or paths."""
        with _lock:
            if self._public is None or (is_own_daemon and self._private is None):
                public, self._private = _settings()
                self._public = self._public or public
        private = self._private if is_own_daemon and self._private else {"modules": []}
        return {**self._public, **private, "modules": [*private["modules"], *self._public["modules"]]}

    @staticmethod
    def surroundings() -> dict[str, Any]:
        return {"is_owner": True, "cwd": working_folder(), "path": own_folders(), "variables": trainer.variables(None)}


def _seeds() -> list[str]:
    """For NumPy's, Python's and PyTorch's global generators. They follow from this program's, which draw nothing."""
    numpys: Any = np.random.get_state(legacy=False)
    if numpys["bit_generator"] == "MT19937":
        _count_env_in(numpys["state"]["key"])
        np.random.set_state(numpys)
    else:
        numpys["envs"] = next(_envs_made)
    version, (*words,), gaussian = random.getstate()
    _count_env_in(words)
    random.setstate((version, tuple(words), gaussian))
    states = [numpys, (words, gaussian)]
    if torch := sys.modules.get("torch"):
        torchs = torch.get_rng_state()
        _count_env_in(torchs.numpy()[_TORCH_HEADER_BYTES:].view(np.uint32))
        torch.set_rng_state(torchs)
        states.append(torchs.tolist())
    process = multiprocessing.current_process().name
    return [hashlib.sha256(pickle.dumps(state) + process.encode()).hexdigest() for state in states]


def _count_env_in(words: Any) -> None:
    """A Mersenne Twister never again reads the low 31 bits of its first word, so no draw changes.

    The next env finds another state, and so gets other seeds, unless the program has seeded the generator anew.
    """
    first = int(words[0])
    words[0] = first & 2**31 | (first + 1) % 2**31


def _settings() -> tuple[dict[str, Any], dict[str, Any]]:
    from simd_client.making.settings import modules  # It needs cloudpickle, which is slow to import.

    found, torch = [tuple(setting) for setting in modules.settings()], sys.modules.get("torch")
    is_public = {one: one[3] and not str(one[1]).startswith("_") for one in found}
    own = {name for name, module in list(sys.modules.items()) if modules.is_own(module)}
    public = {
        "python": sys.version_info[:2],
        "modules": [one for one in found if is_public[one]],
        "own_modules": sorted(own),
        "numpy_errors": {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        "torch_dtype": torch and str(torch.get_default_dtype()).rpartition(".")[2],
        "loggers": _loggers(own),
    }
    os.umask(umask := os.umask(0o077))  # It can be read only by setting it.
    return public, {
        "modules": [one for one in found if not is_public[one]],
        "argv": list(map(str, sys.argv)),
        "umask": umask,
        "recursion_limit": sys.getrecursionlimit(),
    }


def _loggers(own_modules: set[str]) -> list[dict[str, Any]]:
    """The root's set-up, and that of the program's own loggers. Libraries set theirs up as they are imported."""
    named = [one for one in list(logging.root.manager.loggerDict.values()) if isinstance(one, logging.Logger)]
    found = []
    for logger in (logging.root, *named):
        package = logger.name.partition(".")[0]
        is_of_library = logger is not logging.root and package in sys.modules and package not in own_modules
        handlers = [] if is_of_library else list(filter(None, map(_handler, logger.handlers)))
        if logger.level or handlers:
            name = "" if logger is logging.root else logger.name
            propagates = is_of_library or logger.propagate
            found.append({"name": name, "level": logger.level, "propagates": propagates, "handlers": handlers})
    return found


def _handler(handler: logging.Handler) -> dict[str, Any] | None:
    """Records that any other kind would take go to stderr, and so to the instance's log."""
    formatter = handler.formatter or logging.Formatter()
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(formatter._style), "%")
    common = {"level": handler.level, "format": (formatter._fmt, formatter.datefmt, style)}
    if isinstance(handler, logging.FileHandler):
        return {**common, "file": handler.baseFilename, "encoding": handler.encoding}
    if isinstance(handler, logging.StreamHandler):
        name = next((name for name in ("stderr", "stdout") if handler.stream is getattr(sys, name)), None)
        return {**common, "stream": name} if name else None
    return None if isinstance(handler, logging.NullHandler) else {**common, "stream": "stderr"}
