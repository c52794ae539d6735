"""Which code a worker runs, so that a result can be traced and a change can be told."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import platform
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from simd.worker.layers import layers, unadapted

_ALWAYS = ("numpy", "gymnasium", "gym", "mujoco")
_SIMD = ("simd", "simd_client")
_INSTALLED, _STANDARD_LIBRARY = "-packages/", sysconfig.get_path("stdlib") + os.sep
_MOST_FILES = 500


class Provenance:
    """Made before any env is. Each module counts as it was when it was first seen, which is as it runs."""

    def __init__(self) -> None:
        self.packages: dict[str, str] = {"python": platform.python_version()}
        self.files: dict[str, dict[str, str]] = {}
        """By module: the path and SHA-256 of each that no package installed, and of the envs' own classes."""
        self.record = {"packages": self.packages, "files": self.files}
        self._modules_seen = len(sys.modules)

    def update(self, envs: Sequence[Any] = ()) -> bool:
        """Says whether there is anything new."""
        if not envs and len(sys.modules) == self._modules_seen:
            return False
        known = len(self.packages) + len(self.files)
        # Only the new ones, since looking at a template's modules would unshare their pages.
        new = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - self._modules_seen, 0)))
        self._modules_seen = len(sys.modules)
        cores = [unadapted(layer) for env in envs for layer in layers(env)]
        own = {type(core).__module__ for core in cores}
        for name in dict.fromkeys([*_ALWAYS, *sorted(own), *new]):
            path, package = _file_of(name), name.partition(".")[0]
            if not path or package in _SIMD or origin(name) == "python":
                continue
            is_installed = origin(name) == "library"
            if (is_installed or name in _ALWAYS) and package not in self.packages:
                self._add_package(package, path)
            if name in own or not is_installed:
                self._add_file(name, path)
        for path in {vars(core).get("fullpath") for core in cores if isinstance(vars(core).get("fullpath"), str)}:
            self._add_file(os.path.basename(str(path)), str(path))  # A MuJoCo env's model.
        return len(self.packages) + len(self.files) > known

    def _add_package(self, package: str, path: str) -> None:
        version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
        if not isinstance(version, str):
            above, mark, _ = path.rpartition(_INSTALLED)
            found = (one.stem.partition("-") for one in Path(above + mark).glob("*.dist-info") if mark)
            version = next((number for name, _, number in found if name.lower() == package.lower()), "")
        if version:
            self.packages[package] = version

    def _add_file(self, name: str, path: str) -> None:
        if name not in self.files and len(self.files) < _MOST_FILES:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                self.files[name] = {"path": path, "sha256": hashlib.sha256(file.read()).hexdigest()}


def _file_of(module: str) -> str:
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")  # Not getattr: lazy modules would load.
    return os.path.abspath(path) if isinstance(path, str) else ""


@functools.lru_cache(maxsize=None)
def origin(module: str) -> str:
    """Whether it is part of "python", a "library" that is installed, or the "user"'s own."""
    file, package = _file_of(module), module.partition(".")[0]
    if _INSTALLED in file or package in _SIMD:
        return "library"
    is_built_in = package in (*sys.builtin_module_names, "_frozen_importlib")
    return "python" if is_built_in or file.startswith(_STANDARD_LIBRARY) else "user"
