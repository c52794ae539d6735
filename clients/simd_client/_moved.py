"""Keeps released import paths, which programs and stored pickles hold, leading to the modules that they named."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NOW_AT = {
    f"simd_client.{released}": f"simd_client.{present}"
    for released, present in {
        **{name: f"core.{name}" for name in ("attributes", "description", "session")},
        **{name: f"daemons.{name}" for name in ("address", "host", "rest", "tokens")},
        **{f"ray{name}": f"placement.ray{name}" for name in ("", ".node", ".placer", ".reservation")},
        **{name: f"making.{name}" for name in ("callables", "options", "ray_options", "recipe")},
        "fleet": "daemons.survey",
        "lease": "placement.lease",
        "ray.options": "making.ray_options",
        "owned": "daemons.private",
        "shares": "placement.division",
        "spread": "placement.host_list",
        "terminal": "daemons.terminal",
        "units": "text.units",
        "wire.mail": "wire.control",
        "wire.packing": "wire.base64_values",
    }.items()
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _NOW_AT else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_NOW_AT[module.__name__])
