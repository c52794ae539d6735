"""The files that made this process what it is, so that the daemon can tell when a new one would differ."""

from __future__ import annotations

import glob
import os
import sys


def loaded_files() -> list[str]:
    """Modules, libraries, and the folders in which a new package would appear. simd's own code is left out."""
    modules = [module for name, module in list(sys.modules.items()) if not name.startswith(("simd", "__main__"))]
    paths = {sys.executable, *(getattr(module, "__dict__", {}).get("__file__") for module in modules)}
    for folder in sys.path[1:]:
        paths.update([folder, *glob.glob(os.path.join(glob.escape(folder), "*.pth"))])
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        mappings = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    paths.update(fields[-1] for fields in mappings if "x" in fields[1])
    return sorted(path for path in paths if isinstance(path, str) and path.startswith("/"))
