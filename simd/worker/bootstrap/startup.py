"""What a process imports: how its start and its exit are kept short, and which files made it what it is."""

from __future__ import annotations

import atexit
import contextlib
import gc
import glob
import os
import sys
from collections.abc import Iterator
from types import ModuleType

_earlier = frozenset(sys.modules)
_frozen: dict[str, ModuleType] = {}
# These hold an env's objects, such as a registered class with an open file, until Python empties them at its exit.
# It empties only a module that is still held then, and no collection will free a frozen one.
_TO_EMPTY = ("gymnasium", "simd")


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """What imports make lives for good, so no collection need visit it: now, later or at exit."""
    gc.disable()
    try:
        yield
    finally:
        _frozen.update((name, module) for name, module in sys.modules.copy().items() if name not in _earlier)
        gc.freeze()
        gc.enable()


@atexit.register  # Before any library's handler, so it runs after them all.
def _spare_libraries() -> None:
    """Emptying them would take longer than a fork's whole start, since it copies each page that they share."""
    gc.collect()  # A finalizer may still import one.
    for name in _frozen:
        if not name.startswith(_TO_EMPTY):
            sys.modules.pop(name, None)
    sys.modules.pop(__name__, None)  # Emptying this one would let go of the others.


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
