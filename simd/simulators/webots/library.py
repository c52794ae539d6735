"""Imports Webots' controller library, and watches every call into it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from simd.simulators.webots.pauser import Pauser
from simd.worker.faults import Unbuildable

_MODULES = ("controller", "vehicle")
_STEPS = ("step", "stepBegin", "stepEnd")


class ControllerLink:
    def __init__(self, robot_class: type) -> None:
        self.robot: Any = None
        """The process's one Robot, once the env has made it."""
        self.pauser = Pauser()
        self._robot_class = robot_class

    def watch(self, kind: type) -> None:
        """Many calls wait for Webots' answer, not only steps, so each of them wakes it."""
        is_robot = issubclass(kind, self._robot_class)
        for name, member in list(vars(kind).items()):
            if name == "__del__" and is_robot:
                # Dropping any Robot closes the process's one connection, even a Robot whose constructor refused
                # its arguments. The connection ends with the process anyway.
                setattr(kind, name, lambda self: None)
            elif name.startswith("__") and name != "__init__":
                continue
            elif inspect.isfunction(member):
                setattr(kind, name, self._watched(member, name if is_robot else ""))
            elif isinstance(member, staticmethod):
                setattr(kind, name, staticmethod(self._watched(member.__func__, name if is_robot else "")))
            elif isinstance(member, property):
                getter, setter = (part and self._watched(part, "") for part in (member.fget, member.fset))
                setattr(kind, name, property(getter, setter, member.fdel, member.__doc__))

    def _watched(self, function: Any, robot_method: str) -> Any:
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.pauser:
                result = function(*args, **kwargs)
                if robot_method in _STEPS:
                    self.pauser.step_is_open = robot_method == "stepBegin"
                    if result == -1:
                        _end_with_webots()
                elif robot_method == "__init__" and self.robot is None:
                    self.robot = args[0]
                return result

        return watched


@functools.cache
def prepare(library: Path) -> ControllerLink:
    modules = [_import_controller(library)]
    if any(library.glob("python*/vehicle*")):  # Else the name may be one of the user's own modules.
        with contextlib.suppress(ImportError):
            modules.append(importlib.import_module("vehicle"))
    connection = ControllerLink(modules[0].Robot)
    exported = [member for module in modules for member in vars(module).values() if isinstance(member, type)]
    for kind in {base for member in exported for base in member.__mro__}:
        if kind.__module__.partition(".")[0] in _MODULES:
            connection.watch(kind)
    return connection


def _import_controller(library: Path) -> Any:
    """Before R2023a the module is compiled for each Python version."""
    version = f"{sys.version_info.major}{sys.version_info.minor}"
    folder = next(filter(Path.is_dir, (library / "python", library / f"python{version}")), None)
    if folder:
        sys.path.insert(1, str(folder))
    try:
        return importlib.import_module("controller")
    except ModuleNotFoundError as error:
        if folder or error.name != "controller":
            raise
    minors = sorted(int(path.name[7:]) for path in library.glob("python3*") if path.name[7:].isdigit())
    usable = [f"3.{minor}" for minor in minors if minor >= 8]
    remedy = (
        f"Set `python` in the config to an interpreter of version {' or '.join(usable)}."
        if usable
        else "simd's workers need 3.8 or later: build the module for that, and list its folder under `path`."
    )
    raise Unbuildable(
        f"{library} has no controller module for {sys.executable}, which is Python 3.{sys.version_info.minor}. {remedy}"
    )


def _end_with_webots() -> NoReturn:
    """Most envs ignore the -1, and would hand the trainer a step that never happened."""
    print(
        "Webots has dismissed its controller: it is quitting, or its world was reloaded. "
        "To start an episode, call simulationReset(), never worldReload() or worldLoad().",
        file=sys.stderr,
        flush=True,
    )
    os._exit(1)
