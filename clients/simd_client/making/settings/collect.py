"""Gathers the settings as they are now. simd/worker/building/script_settings.py applies them."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

import numpy as np

from simd_client.errors import SimdWarning
from simd_client.making.settings import modules, script

_MOST_BYTES = 10**7


def collect(may_run_script: bool) -> dict[str, Any]:
    """Plain data. A worker that runs the script takes the rest only if that fails."""
    lost: list[str] = []
    torch = sys.modules.get("torch")
    settings = {
        "script": script.for_workers() if may_run_script else None,
        "modules": _pickled(modules.changed(), lost),
        "numpy_errors": {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        "torch_dtype": torch and str(torch.get_default_dtype()).rpartition(".")[2],
        "loggers": _loggers(lost),
    }
    if lost and not settings["script"]:
        warnings.warn(
            f"the env's process will lack these settings of this program: {'; '.join(lost)}. "
            "Make them inside the callable, which runs there.",
            SimdWarning,
            stacklevel=2,
        )
    return settings


def _pickled(settings: list[modules.Setting], lost: list[str]) -> list[tuple[str, str, bytes, bool]]:
    """Each by itself, since a worker loads only those of the modules that its env imports."""
    from simd_client.wire import pickling  # It is slow to import, and only callables need it.

    pickled = []
    for module, path, value, is_certain in settings:
        try:
            data = pickling.dump_code(value, value=value)
        except TypeError:
            lost.append(f"{module}.{path}, which cannot be pickled")
            continue
        if len(data) <= _MOST_BYTES:
            pickled.append((module, path, data, is_certain))
        else:
            lost.append(f"{module}.{path}, which is over {_MOST_BYTES // 10**6} MB")
    return pickled


def _loggers(lost: list[str]) -> list[dict[str, Any]]:
    """The root's set-up, and that of the program's own loggers. Libraries set theirs up as they are imported."""
    named = [one for one in list(logging.root.manager.loggerDict.values()) if isinstance(one, logging.Logger)]
    found = []
    for logger in (logging.root, *named):
        package = sys.modules.get(logger.name.partition(".")[0])
        is_of_library = logger is not logging.root and package is not None and not script.is_own(package)
        handlers = [] if is_of_library else list(filter(None, (_handler(one, lost) for one in logger.handlers)))
        if logger.level or handlers:
            name = "" if logger is logging.root else logger.name
            propagates = is_of_library or logger.propagate
            found.append({"name": name, "level": logger.level, "propagates": propagates, "handlers": handlers})
    return found


def _handler(handler: logging.Handler, lost: list[str]) -> dict[str, Any] | None:
    formatter = handler.formatter or logging.Formatter()
    style = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}.get(type(formatter._style), "%")
    common = {"level": handler.level, "format": (formatter._fmt, formatter.datefmt, style)}
    if isinstance(handler, logging.FileHandler):
        return {**common, "file": handler.baseFilename, "encoding": handler.encoding}
    if isinstance(handler, logging.StreamHandler):
        name = next((name for name in ("stderr", "stdout") if handler.stream is getattr(sys, name)), None)
        return {**common, "stream": name} if name else None
    if not isinstance(handler, logging.NullHandler):
        lost.append(f"the log handler {type(handler).__name__}")
    return None
